"""Tells a person what landed, what didn't and why, and what to type next."""

import contextlib
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from ..events import Evidence, Status
from ..home import RunFolder, runs
from ..ledger import read_log
from ..reports.models import ContractReport, Report
from ..state import Record, State
from ..wording import UNDONE, count, quoted, some, tail
from .output import Row, column, duration, padded, style_of

_MOST = 10
_OUTPUT_LINES = 8
_OUTPUT_WIDTH = 300
_HEADINGS: dict[Status, str] = {
    "failed": "Failed",
    "inconclusive": "Inconclusive",
    "blocked": "Blocked",
    "cancelled": "Cancelled",
    "running": "Running",
    "observed": "Run, but not landed yet",
    "stale": "To run again",
    "pending": "Still to run",
}


def summarise(folder: RunFolder, state: State, report: Report, *, everything: bool = False) -> list[Row]:
    most = sys.maxsize if everything else _MOST
    fault = evidence_at_fault(state)
    fault_output = tail(read_log(folder.ledger, fault.execution.log)) if fault else ""
    sections = [
        _landed(report, most),
        *(_unlanded(report, state, status, most) for status in _HEADINGS),
        _dropped(report, state, most),
        _flaky(report, most),
        _effects(report, most),
        _task(report),
        _tallies(report),
        _ending(report, fault_output),
    ]
    if report.reason == UNDONE and not everything:
        sections = [_effects(report, most), _ending(report, fault_output)]
    sections.append(_next_steps(report, state, _address(folder)))
    return [row for section in sections if (rows := list(section)) for row in (*rows, [])][:-1]


def evidence_at_fault(state: State) -> Evidence | None:
    """The failure that held back the whole run, and is no one contract's."""
    if state.status not in ("failed", "blocked") or state.applied:
        return None
    for repeats in reversed(state.evidence.values()):
        last = repeats[-1]
        of_the_run = last.stage in ("start", "apply") or (last.stage == "gate" and last.tree == state.head)
        if of_the_run and not state.holds(last.check, last.tree):
            return last
    return None


def _address(folder: RunFolder) -> list[str]:
    """What a command typed here needs to find the run: nothing, if it is this project's latest."""
    with contextlib.suppress(OSError):
        if runs(Path.cwd())[:1] == [folder]:
            return []
    return [folder.id]


def _more(hidden: int) -> Iterator[Row]:
    if hidden > 0:
        yield [(f"  and {hidden:,} more", "faint")]


def _quote(text: str | None, indent: str) -> Iterator[Row]:
    for line in (text or "").splitlines()[-_OUTPUT_LINES:]:
        yield [(f"{indent}| ", "faint"), line if len(line) <= _OUTPUT_WIDTH else line[:_OUTPUT_WIDTH] + "..."]


def _landed(report: Report, most: int) -> Iterator[Row]:
    landed = [contract for contract in report.contracts if contract.status == "verified"]
    if not landed:
        return
    groups: dict[str, list[ContractReport]] = {}
    for contract in landed:
        groups.setdefault(contract.group if contract.group and len(landed) > most else contract.id, []).append(contract)
    yield [(f"Landed ({len(landed):,})", "good")]
    shown = list(groups.items())[:most]
    width = column(name for name, _ in shown)
    for name, members in shown:
        changed = list(dict.fromkeys(path for contract in members for path in contract.changed))
        what = some(changed, 3) or "no change"
        if members[0].id != name:
            what = count(len(members), "contract") + (f", {count(len(changed), 'file')}: " if changed else ", ") + what
        yield ["  ", padded(name, width), (what, "faint")]
    yield from _more(len(landed) - sum(len(members) for _, members in shown))


def _likeness(contract: ContractReport) -> object:
    if not (contract.group and contract.attempts and contract.reason):
        return contract.reason, contract.output
    from ..retry import likeness

    item = contract.id.removeprefix(f"{contract.group}:")
    return contract.group, likeness(contract.reason, (contract.output or "").encode(), item)


def _advice(record: Record | None) -> Iterator[str]:
    """What the reason and the output leave unsaid about the last attempt."""
    last = record.attempts[-1] if record and record.attempts else None
    if not (last and last.execution and last.failure):
        return
    if last.failure.cause != "executor":
        if refused := last.execution.refused:
            yield f"It was refused {some(refused)}, which its `network` does not allow."
    elif last.execution.exit_code == 1 and last.captured and last.captured[0] != last.captured[1]:
        yield "It also changed files. If that is all that the 1 means, add `|| true` and let the checks decide."


def _unlanded(report: Report, state: State, status: Status, most: int) -> Iterator[Row]:
    contracts = [contract for contract in report.contracts if contract.status == status]
    if not contracts:
        return
    kinds: dict[object, list[ContractReport]] = {}
    for contract in contracts:
        kinds.setdefault(_likeness(contract), []).append(contract)
    yield [(f"{_HEADINGS[status]} ({len(contracts):,})", style_of(status))]
    shown = list(kinds.values())[:most]
    for first, *others in shown:
        names, listed = [contract.id for contract in others], 3 if most == _MOST else most
        if not first.reason:
            yield ["  ", some([first.id, *names], listed)]
            continue
        tries = f" (attempt {len(first.attempts)})" if len(first.attempts) > 1 else ""
        yield ["  ", (first.id, "strong"), (tries, "faint"), ": ", first.reason]
        yield from _quote(first.output, "    ")
        yield from (["    ", line] for line in _advice(state.contracts.get(first.id)))
        if names:
            yield [(f"    {len(names):,} more like it: {some(names, listed)}", "faint")]
    yield from _more(len(contracts) - sum(map(len, shown)))


def _dropped(report: Report, state: State, most: int) -> Iterator[Row]:
    writers: dict[tuple[str, ...], list[str]] = {}
    installers = []
    for contract in report.contracts:
        if contract.attempts and (dropped := contract.attempts[-1].dropped):
            from ..folder.ignore import DEPENDENCIES

            others = tuple(path for path in dropped if set(path.split("/")).isdisjoint(DEPENDENCIES))
            if others:
                writers.setdefault(others, []).append(contract.id)
            if len(others) < len(dropped) and not state.opened.plan.get("setup"):
                installers.append(contract.id)
    if writers:
        yield [("Dropped", "warn"), (" (ignored paths; to keep one, name it in `writes`)", "faint")]
        for paths, names in list(writers.items())[:most]:
            yield ["  ", some(names, 3), ": ", some(paths, most)]
        yield from _more(len(writers) - most)
    if installers:
        yield [("Not installed", "warn"), (" (dependency folders are thrown away; a [setup] builds them)", "faint")]
        yield ["  ", some(installers, most)]


def _flaky(report: Report, most: int) -> Iterator[Row]:
    if report.flaky:
        yield [("Flaky", "warn"), (" (both passed and failed on the same tree)", "faint")]
        yield from (["  ", quoted(command)] for command in report.flaky[:most])
        yield from _more(len(report.flaky) - most)


def _effects(report: Report, most: int) -> Iterator[Row]:
    """Only what a person may have to act on, or would not expect."""
    statuses = {contract.id: contract.status for contract in report.contracts} if report.effects else {}
    notable = [
        effect for effect in report.effects if statuses[effect.contract] != "verified" and effect.outcome != "absent"
    ]
    if notable:
        yield [("Outside effects of work that did not land", "warn")]
        yield from (["  ", effect.contract, ": ", effect.outcome] for effect in notable[:most])
        yield from _more(len(notable) - most)


def _task(report: Report) -> Iterator[Row]:
    if report.reply:
        yield [(f"Task, after {count(report.rounds, 'round')}", "strong")]
        for status, _, text in (line.partition(": ") for line in report.reply.splitlines()):
            yield ["  ", (status, "note" if status == "found" else style_of(status)), f": {text}" if text else ""]


def _tallies(report: Report) -> Iterator[Row]:
    for role, used in report.cost.items():
        tokens = f", {used.input_tokens:,} tokens in and {used.output_tokens:,} out" if used.input_tokens else ""
        price = f", ${used.cost:,.2f}" if used.cost is not None else ""
        yield [
            (f"{role.capitalize()}: {count(used.calls, 'session')}, {duration(used.seconds)}{tokens}{price}", "faint")
        ]
    if reused := sum(bool(one.attempts and one.attempts[-1].reused) for one in report.contracts):
        yield [
            (f"{count(reused, 'hermetic contract')} had the same inputs as in an earlier run, and did not run", "faint")
        ]
    if report.reruns:
        yield [
            ("Reruns by cause: " + ", ".join(f"{cause} {number:,}" for cause, number in report.reruns.items()), "faint")
        ]
    if lost := [recovery for recovery in report.recoveries if recovery.contracts]:
        attempts = count(sum(len(recovery.contracts) for recovery in lost), "attempt")
        yield [
            (
                f"Lost to {count(len(lost), 'interruption')}: {attempts}, {duration(sum(one.seconds for one in lost))}",
                "faint",
            )
        ]


def _ending(report: Report, fault_output: str) -> Iterator[Row]:
    if report.reason == UNDONE:
        yield [f"Run {report.run_id} was ", ("undone", "good"), f": its changes are out of {report.project} again."]
        return
    landed = [contract for contract in report.contracts if contract.status == "verified"]
    ended = report.finished or (time.time() if report.status == "running" else None)
    took = f" in {duration(ended - report.started)}" if ended else ""
    score = f"{len(landed):,} of {count(len(report.contracts), 'contract')} landed{took}"
    yield [f"Run {report.run_id} ", (report.status, style_of(report.status)), f": {score}."]
    # The plain shortfall has been said, and a question comes with the command that answers it.
    shortfall = f"{count(len(report.contracts) - len(landed), 'contract')} did not land"
    if report.reason and report.reason not in (shortfall, *(question.text for question in report.questions)):
        yield [(report.reason[0].upper() + report.reason[1:].rstrip(".") + ".", "strong")]
        yield from _quote(fault_output, "  ")
    if report.branch and not report.applied:
        yield [("On the branch ", "good"), f"{report.branch}; {report.project} is as you left it."]
    elif report.tree == report.start_tree:
        yield [f"Nothing was changed in {report.project}."]
    elif report.applied:
        files = count(len({path for contract in landed for path in contract.changed}), "file")
        yield [("Applied", "good"), f" to {report.project}: {files} changed."]
    else:
        yield [("Not applied", "warn"), f": the result is kept, and {report.project} is as you left it."]


def _command(verb: str, address: Sequence[str], *rest: str) -> str:
    return shlex.join(["mea", verb, *address, *rest])


def _rebuild(report: Report, state: State) -> Iterator[tuple[str, str]]:
    """What the setup builds is never applied, so the user's own copy falls behind when an input changes."""
    setup = state.opened.plan.get("setup")
    if setup and (report.applied or report.reason == UNDONE) and setup["run"].strip().isprintable():
        from ...scheduler.paths import PathSet

        inputs = PathSet(setup.get("inputs", ()))
        if any(inputs.covers(path) for contract in report.contracts for path in contract.changed):
            yield setup["run"].strip(), f"bring your own {some(setup['outputs'])} up to date"


def _next_steps(report: Report, state: State, address: Sequence[str]) -> Iterator[Row]:
    failed = [
        contract
        for contract in report.contracts
        if contract.status in ("failed", "inconclusive") and report.status != "completed" and report.reason != UNDONE
    ]
    changed, gated = report.tree != report.start_tree, state.gated == state.head
    steps = list(_rebuild(report, state))
    typable = (one.id for one in failed if one.id.isprintable() and not one.id.startswith("-"))
    if name := next(typable, None):
        steps.append((_command("logs", address, name), "all of its output"))
    elif failed or report.status in ("failed", "blocked"):
        steps.append((_command("logs", address, "--failed"), "all of the output at fault"))
    if changed:
        steps.append((_command("diff", address), "what landed"))
    for question in [question for question in report.questions if question.open][:_MOST]:
        steps.append(
            (_command("answer", address, "--to", question.id, *question.choices[:1] or ["..."]), question.text)
        )
    partial = report.status in ("cancelled", "interrupted", "stopped")
    if changed and (gated or partial) and not (report.applied or report.branch) and report.status != "running":
        if state.options.atomic and (report.status in ("failed", "stopped") or state.with_status(*_HEADINGS)):
            steps.append((_command("apply", address, "--partial"), "write what landed to the project all the same"))
        else:
            steps.append((_command("apply", address), "write it to the project"))
    if (partial and report.reason != UNDONE) or (report.status == "blocked" and not gated):
        raising = re.findall(r"mea resume (--[\w-]+) (N)", report.reason or "") if report.status == "stopped" else []
        steps.append((_command("resume", address, *chain(*raising)), "go on from here"))
    elif (failed or report.status == "blocked") and report.status != "running":
        steps.append((_command("resume", address, "--failed"), "try again what did not land"))
    if steps:
        yield [("Next", "strong")]
        width = column((command for command, _ in steps), 60)
        yield from (["  ", (padded(command, width), "note"), (f"# {why}", "faint")] for command, why in steps)
