"""Structured concurrency that raises the first error as it is, so that callers need not unpack a group."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def gather(awaitables: Iterable[Awaitable[T]], limit: int = 64) -> list[T]:
    """The results in order. Only `limit` are under way at once, so a generator of thousands costs little memory."""
    queue = enumerate(awaitables)
    results: dict[int, T] = {}

    async def drain(number: int, awaitable: Awaitable[T]) -> None:
        results[number] = await awaitable
        for number, awaitable in queue:
            results[number] = await awaitable

    async with task_group() as group:
        for _, (number, awaitable) in zip(range(limit), queue, strict=False):
            group.create_task(drain(number, awaitable))
    return [results[number] for number in range(len(results))]


async def to_completion(function: Callable[[], T]) -> T:
    """Run a blocking function in a thread. A cancellation waits for it, since what it uses may then be closed."""
    future = asyncio.get_running_loop().run_in_executor(None, function)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also where a loop is running already, as in a notebook."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
