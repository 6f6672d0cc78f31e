"""`mea batch`."""

import math
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import MeaError
from ..wording import count
from . import flags, output

if TYPE_CHECKING:
    from ..batch.results import JobResult
    from ..batch.running import Batch, Budget
    from ..grants import Grants

_ROWS = 50


def batch(
    file: Annotated[str, Argument(metavar="FILE", help="JSON Lines, one job a line.")],
    results: Annotated[
        str | None, Option("--results", metavar="PATH", help="Default: NAME.results.jsonl beside the file.")
    ] = None,
    work: Annotated[
        str | None, Option("--work", metavar="DIR", help="Where clones go. Default: NAME.work beside the file.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Give the jobs that failed another turn.")] = False,
    max_cost: Annotated[float | None, Option("--max-cost", metavar="DOLLARS", min=0, help="For all jobs.")] = None,
    max_tokens: Annotated[int | None, Option("--max-tokens", metavar="N", min=0, help="For all jobs.")] = None,
    max_time: Annotated[str | None, Option("--max-time", metavar="TIME", help="Such as 90m or 8h.")] = None,
    *,
    running: flags.Running,
    accept_grants: flags.AcceptGrants = False,
    everything: flags.Everything = False,
    as_json: flags.Json = False,
) -> int:
    """Run many jobs from one pool. Start it again to go on: finished jobs are not repeated.

    \b
      {"id": "api", "project": "repos/api", "plan": "upgrade.toml"}
      {"id": "web", "git": "https://example.com/web.git", "task": "Drop Python 3.9.", "agent": "codex"}
    """
    import asyncio

    from .. import quantities
    from ..batch.jobs import read_jobs
    from ..batch.results import Results
    from ..batch.running import Batch, Budget

    if max_cost is not None and math.isnan(max_cost):
        raise MeaError("--max-cost is an amount of dollars, such as 25.")
    budget = Budget(max_cost, max_tokens, None if max_time is None else quantities.seconds(max_time))
    options = running.options()
    entries, source = read_jobs(file), Path(os.path.abspath(file))
    clones = Path(work or source.with_suffix(".work")).resolve()
    kept = Results(Path(results or source.with_suffix(".results.jsonl")).resolve())
    whole = Batch(kept, options, source.parent, clones, lambda result: output.tell([_row(_cells(result))]))
    try:
        left = whole.admit(entries, _acceptor(accept_grants), failed)
        cloning = f" Clones are in {clones}." if any(getattr(entry, "git", None) for entry in entries) else ""
        output.tell([[f"{count(len(entries), 'job')}, {left:,} to run.{cloning}"]])
        cancelled = asyncio.run(_run(whole, budget))
    finally:
        kept.close(whole.now.values())
    found = list(whole.now.values())
    if as_json:
        output.show_json({"results": str(kept.path), "jobs": [result.model_dump() for result in found]})
    output.tell([[]])
    (output.tell if as_json else output.show)(_summary(found, kept.path, everything))
    return 130 if cancelled else _exit_status(found) or int(bool(whole.unapplied))


def _acceptor(accept_all: bool) -> "Callable[[str, Grants], bool]":
    """A person is asked once for each set of grants."""
    answers: dict[Grants, bool] = {}

    def accepts(job: str, grants: "Grants") -> bool:
        if grants not in answers and not accept_all:
            question = "Accept these for each job that asks for the same?"
            answers[grants] = output.confirm(question, f"Job {job} asks for:", grants.lines())
        return answers.get(grants, accept_all)

    return accepts


async def _run(whole: "Batch", budget: "Budget") -> bool:
    """Returns whether it was cancelled."""
    import asyncio

    task = asyncio.ensure_future(whole.run(budget))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    await asyncio.wait([task])
    return task.cancelled() or bool(task.result())


def _exit_status(results: "list[JobResult]") -> int:
    statuses = {result.status for result in results} - {"completed"}
    if all(result.status == "error" and not result.verified for result in results):
        return 2
    return 3 if statuses == {"waiting"} else 1 if statuses else 0


def _cells(result: "JobResult") -> list[str]:
    tally, took = f"{result.verified:,}/{result.contracts:,}", output.duration(result.seconds)
    reason = " ".join((result.reason or "").split())[:300]
    return [result.id, result.status, *((tally, took) if result.contracts else "--"), result.run_id or "-", reason]


def _row(cells: list[str], widths: Sequence[int] = (0,) * 6) -> output.Row:
    name, status, *rest = map(output.padded, cells, widths)
    return [name, (status, output.style_of(cells[1])), "".join(rest).rstrip()]


def _summary(results: "list[JobResult]", path: Path, everything: bool) -> Iterator[output.Row]:
    shown = results
    if len(results) > _ROWS and not everything:
        shown = [result for result in results if result.status != "completed" or result.reason][:_ROWS]
    heading, table = ["JOB", "STATUS", "LANDED", "TOOK", "RUN", "REASON"], list(map(_cells, shown))
    widths = [output.column(cells) for cells in zip(heading, *table, strict=True)]
    yield [("".join(map(output.padded, heading, widths)).rstrip(), "faint")]
    yield from (_row(cells, widths) for cells in table)
    if len(shown) < len(results):
        yield [(f"... and {len(results) - len(shown):,} more; --all shows them", "faint")]
    statuses = Counter(result.status for result in results)
    totals = ", ".join(f"{number:,} {status}" for status, number in statuses.most_common())
    if tokens := sum(result.tokens for result in results):
        costs = [result.cost for result in results]
        totals += f"; {tokens:,} tokens" + ("" if None in costs else f", ${sum(filter(None, costs)):,.2f}")
    yield []
    yield [(totals, "strong"), f". The results are in {path}."]
    if statuses.keys() - {"completed"}:
        yield ["The same command goes on, and with --failed tries failed jobs again. `mea report RUN` explains one."]
