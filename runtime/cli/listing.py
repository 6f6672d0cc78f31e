"""The command that lists runs."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import MeaError
from . import flags, output
from .output import Row, column, duration, padded, style_of

if TYPE_CHECKING:
    from ..home import RunFolder


def list_runs(
    project: flags.Project = ".",
    everywhere: Annotated[bool, Option("--all", help="The runs of every project.")] = False,
    limit: Annotated[int, Option("-n", "--limit", metavar="N", min=1, help="How many runs to show.")] = 20,
    as_json: flags.Json = False,
) -> None:
    """List the project's runs, the latest first."""
    from ..home import project_root, runs

    root = None if everywhere else project_root(project)
    folders = runs(root)
    entries = [entry for folder in folders[:limit] if (entry := _entry(folder))]
    if as_json:
        output.show_json({"runs": entries})
    elif entries:
        output.show(_table(entries, everywhere))
    elif not folders:
        output.tell([[f"There are no runs{f' of {root}' if root else ''} yet. Start one with `mea run PLAN`."]])
    if len(folders) > limit:
        output.tell([[(f"and {len(folders) - limit:,} more; `-n {len(folders)}` shows them", "faint")]])


def _entry(folder: "RunFolder") -> dict[str, Any] | None:
    from ..reports.summaries import summary

    try:
        return dict(summary(folder))
    except MeaError as error:
        output.tell([[("mea: ", "warn"), str(error)]])
        return None


def _table(entries: list[dict[str, Any]], everywhere: bool) -> Iterator[Row]:
    heading = ["RUN", "STATUS", "LANDED", "APPLIED", "STARTED", "TOOK", "PROJECT" if everywhere else ""]
    table = [
        [
            entry["run_id"],
            entry["status"],
            f"{entry['verified']:,}/{entry['contracts']:,}",
            "yes" if entry["applied"] else "no",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["started"])),
            duration(entry["finished"] - entry["started"]) if entry["finished"] else "-",
            entry["project"] if everywhere else "",
        ]
        for entry in entries
    ]
    widths = [column(cells) for cells in zip(heading, *table, strict=True)]
    yield [("".join(map(padded, heading, widths)).rstrip(), "faint")]
    for cells in table:
        run, status, *rest = map(padded, cells, widths)
        yield [run, (status, style_of(cells[1])), "".join(rest).rstrip()]
