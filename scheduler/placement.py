"""Where jobs run. A placement runs each job once; whether to try again is for its caller to decide."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

J = TypeVar("J", contravariant=True)
R = TypeVar("R", covariant=True)


class WorkerLostError(Exception):
    """The worker died or was cut off. The job may or may not have run, and its result will never come."""


class UnplaceableError(WorkerLostError):
    """No worker can take the job, so it has not run. Other jobs are not affected."""


class NodeError(Exception):
    """A node is alive but can't do what it was asked."""


class HeadLostError(Exception):
    """The cluster's head does not answer, so nothing more can be placed."""


class Placement(Protocol[J, R]):
    async def submit(self, job: J) -> R: ...

    async def live(self) -> Mapping[str, bytes | None]:
        """Each running job that has a `live` name, with its output so far, or None if it has printed nothing new."""
        ...

    def width(self) -> int:
        """How many jobs it is worth offering at once, now."""
        ...


class Running:
    """The `live` names of the jobs under way."""

    def __init__(self) -> None:
        self._names: list[str] = []

    @contextlib.contextmanager
    def during(self, job: object) -> Iterator[None]:
        if name := getattr(job, "live", None):
            self._names.append(name)
        try:
            yield
        finally:
            if name:
                self._names.remove(name)

    def among(self, printed: Mapping[str, bytes]) -> dict[str, bytes | None]:
        return {name: printed.get(name) for name in self._names}


class Embedded(Generic[J, R]):
    """Threads of this process. They spend their time waiting for sandboxes, so there may be many more than cores."""

    def __init__(self, work: Callable[[J], R], size: int, printed: Callable[[], Mapping[str, bytes]] = dict) -> None:
        self._work, self._size, self._printed = work, size, printed
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="mea-worker")
        self._running = Running()

    async def submit(self, job: J) -> R:
        with self._running.during(job):
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._work, job)

    async def live(self) -> Mapping[str, bytes | None]:
        return self._running.among(self._printed())

    def width(self) -> int:
        return self._size

    def close(self) -> None:
        """Waits for the jobs that have begun."""
        self._threads.shutdown(cancel_futures=True)
