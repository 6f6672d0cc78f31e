"""Markdown for a pull request. Users' text is always code, where it can't become markup, a link or a mention."""

import re
from collections.abc import Iterator

from ..cli.output import duration, inert
from ..wording import count, some
from .models import ContractReport, Report

_ROOM = 60_000
"""A comment on GitHub holds 65,536 characters."""
_ROWS, _FAULTS, _CELL, _OUTPUT = 100, 20, 200, 2000


def markdown(report: Report) -> str:
    text = ""
    for block in _blocks(report):
        if len(text) + len(block) > _ROOM:
            return f"{text}The rest is left out. `mea report {report.run_id}` shows it.\n"
        text += f"{block}\n\n"
    return text[:-1]


def _blocks(report: Report) -> Iterator[str]:
    faults = [contract for contract in report.contracts if contract.status != "verified"]
    verified = [contract for contract in report.contracts if contract.status == "verified"]
    yield f"## mea: {report.status}, {len(verified):,} of {count(len(report.contracts), 'contract')} verified"
    took = f" in {duration(report.finished - report.started)}" if report.finished else ""
    applied = "applied" if report.applied else "not applied"
    yield f"Run `{report.run_id}`{took}, {applied}." + (f" {_code(report.reason)}" if report.reason else "")
    rows = [[_code(one.text), one.status, _code(some(one.contracts))] for one in report.requirements]
    yield from _table(["Requirement", "Status", "Contracts"], rows)
    rows = [[_code(one.id), one.status, _code(one.reason or some(one.changed, 3))] for one in (*faults, *verified)]
    yield from _table(["Contract", "Status", "Reason, or what changed"], rows)
    yield from map(_fault, [contract for contract in faults if contract.output][:_FAULTS])


def _table(heading: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        lines = (heading, ["---"] * len(heading), *rows[:_ROWS])
        yield "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)
    if len(rows) > _ROWS:
        yield f"And {len(rows) - _ROWS:,} more."


def _cell(text: str) -> str:
    # Parsers differ on a backslash before an escaped bar, so none is left next to one.
    return text.replace("\\|", "\\ |").replace("|", "\\|")


def _fault(contract: ContractReport) -> str:
    output = "\n".join(map(inert, (contract.output or "").split("\n")))[-_OUTPUT:]
    fence = _ticks(output, 3)
    return f"### {_code(contract.id)}\n\n{fence}text\n{output}\n{fence}"


def _code(text: str) -> str:
    text = inert(text if len(text) <= _CELL else f"{text[:_CELL]}...")
    ticks, space = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{space}{text}{space}{ticks}" if text.strip() else ""


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
