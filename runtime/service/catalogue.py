"""The runs that the service shows: those with a ledger, whoever started them, and those that have only an order."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import MeaError
from ..home import RunFolder, home, project_of
from ..reports.summaries import Summary, summary
from ..state import State
from .errors import NotFoundError
from .orders import Order
from .policy import Policy
from .queue import Queue
from .reading import Readings
from .shapes import Run

_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{5}")


class Catalogue:
    def __init__(self, policy: Policy, queue: Queue) -> None:
        self._policy, self._queue = policy, queue
        self.readings = Readings()
        self._projects = home() / "projects"

    def _states(self) -> Iterator[tuple[Path, Path]]:
        for state in self._projects.glob("*"):
            with contextlib.suppress(OSError):
                if self._policy.shows(project := project_of(state)):
                    yield state, project

    def _is_run(self, state: Path, run_id: str) -> bool:
        path = f"{state}/runs/{run_id}"
        return os.path.exists(path if run_id in self._queue.latest else f"{path}/ledger.db")

    def find(self, run_id: str) -> RunFolder:
        if _RUN_ID.fullmatch(run_id):
            for state, _ in self._states():
                if self._is_run(state, run_id):
                    return _folder(state, run_id)
        raise NotFoundError(f"There is no run {run_id[:80]!r}.")

    def runs(self, before: str | None = None, project: str | None = None) -> Iterator[Run]:
        """The latest first."""
        found = []
        for state, root in self._states():
            if project in (None, os.fspath(root)):
                with contextlib.suppress(FileNotFoundError):
                    found += [(name, state) for name in os.listdir(state / "runs") if not before or name < before]
        found.sort(key=lambda pair: pair[0], reverse=True)
        return (self.describe(_folder(state, name)) for name, state in found if self._is_run(state, name))

    def _state(self, folder: RunFolder) -> State:
        return self.readings.of(folder).state

    def order(self, folder: RunFolder) -> Order | None:
        return self._queue.latest.get(folder.id)

    def is_active(self, folder: RunFolder) -> bool:
        order = self.order(folder)
        return bool(order and not order.ended) or folder.has_driver()

    def describe(self, folder: RunFolder) -> Run:
        # Asked first, so that an order which ends in between is not taken for a run that never started.
        order = self.order(folder)
        is_open = bool(order and not order.ended)
        try:
            found = _unstarted(order) if order and not folder.ledger.exists() else summary(folder, self._state)
        except MeaError as error:
            found = _unstarted(Order(folder, placed=folder.path.stat().st_mtime))
            return {**found, "queued": False, "error": str(error)}
        if order and is_open:
            return {**found, "status": "running", "finished": None, "queued": not order.launches, "error": None}
        is_news = order and order.ended and (found["finished"] or 0) <= order.ended
        return {**found, "queued": False, "error": order.error if order and is_news else None}


@functools.lru_cache(50_000)
def _folder(state: Path, run_id: str) -> RunFolder:
    """Making a path costs more than looking a run up."""
    return RunFolder(state / "runs" / run_id)


def _unstarted(order: Order) -> Summary:
    return Summary(
        run_id=order.folder.id,
        status="cancelled" if order.cancelled else "failed",
        applied=False,
        contracts=0,
        verified=0,
        failed=0,
        started=order.placed,
        finished=order.ended,
        project=str(order.folder.project),
        title=order.title,
    )
