"""Where jobs run. A placement runs each job once; whether to try again is for its caller to decide."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

J = TypeVar("J", contravariant=True)
R = TypeVar("R", covariant=True)


class WorkerLostError(Exception):
    """The worker died or was cut off. The job may or may not have run, and its result will never come."""


class Placement(Protocol[J, R]):
    async def submit(self, job: J) -> R: ...


class Embedded(Generic[J, R]):
    """Threads of this process. They spend their time waiting for sandboxes, so there may be many more than cores."""

    def __init__(self, work: Callable[[J], R], size: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="mea-worker")

    async def submit(self, job: J) -> R:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._work, job)

    def close(self) -> None:
        """Waits for the jobs that have begun."""
        self._threads.shutdown(cancel_futures=True)
