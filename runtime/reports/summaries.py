"""A line's worth about each run. It is a cache beside the ledger, so that listing runs folds none that is at rest."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

from typing_extensions import TypedDict

from ..events import RunStatus
from ..home import RunFolder
from ..ledger import read_state
from ..state import State
from ..wording import some

Stamp = tuple[int, ...]


class Summary(TypedDict):
    run_id: str
    status: RunStatus
    applied: bool
    contracts: int
    verified: int
    failed: int
    started: float
    finished: float | None
    project: str
    title: str
    """The start of its task, or its first contracts."""


def summary(folder: RunFolder, live: Callable[[RunFolder], State] | None = None) -> Summary:
    """Raises `MeaError` if the ledger is damaged. `live` gives a driven run's state, for a caller that keeps it."""
    path = os.fspath(folder.path)
    before = _stamp(path)
    try:
        found = _kept(path, before)
    except (OSError, ValueError, TypeError):
        # Asked first, so that a driver which ends in between is not taken for a dead one.
        driven = folder.has_driver()
        found = summary_of(live(folder) if driven and live else read_state(folder.ledger))
        if driven:
            return found
        if _stamp(path) == before:
            _keep(folder.path, before, found)
    is_interrupted = found["status"] == "running" and not folder.has_driver()
    return {**found, "status": "interrupted"} if is_interrupted else found.copy()


def summary_of(state: State) -> Summary:
    return Summary(
        run_id=state.opened.run_id,
        status=state.status,
        applied=state.applied,
        contracts=len(state.contracts),
        verified=len(state.with_status("verified")),
        failed=len(state.with_status("failed", "inconclusive", "blocked")),
        started=state.began,
        finished=state.ended,
        project=state.opened.project,
        title=title_of(state.opened.plan, [record.terms.group or name for name, record in state.contracts.items()]),
    )


def title_of(plan: dict, contracts: list[str]) -> str:
    text = (plan.get("task") or {}).get("text") or some(list(dict.fromkeys(contracts)), 3)
    return " ".join(text[:1000].split())[:160]


def _stamp(run: str) -> Stamp:
    """Changes whenever the ledger does. A reader leaves at most an empty write-ahead log."""
    stamp: Stamp = ()
    for name in ("ledger.db", "ledger.db-wal"):
        with contextlib.suppress(FileNotFoundError):
            if (st := os.stat(f"{run}/{name}")).st_size:
                stamp += (st.st_ino, st.st_size, st.st_mtime_ns)
    return stamp


@functools.lru_cache(50_000)
def _kept(run: str, stamp: Stamp) -> Summary:
    with open(f"{run}/summary.json", "rb") as file:
        kept, fields = json.load(file)
    if tuple(kept) != stamp or set(fields) != Summary.__required_keys__:
        raise ValueError("it is out of date")
    return fields


def _keep(run: Path, stamp: Stamp, found: Summary) -> None:
    # Half a file is not valid JSON, so a reader only folds the ledger again.
    with contextlib.suppress(OSError):
        (run / "summary.json").write_text(json.dumps([stamp, found]))
