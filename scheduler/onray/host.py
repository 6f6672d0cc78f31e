"""A driver's process on one node, from both ends."""

import asyncio
import gc
import os
import pickle
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..demands import Machine
from ..placement import NodeError, WorkerLostError
from .head import Head

SILENCE = 8
"""Seconds without a pulse from the driver after which a node's process ends itself, with all its jobs."""
_CALLS = 10_000
"""The most calls that a node serves at once. Threads are made only as they are needed."""
_CLOSING = 5


class Service(Protocol):
    """What lives on a node. Its methods are called from many threads at once."""

    def close(self) -> None: ...


class _Actor:
    def __init__(self, make: Callable[[], Service], watchful: bool) -> None:
        self._service = make()
        # Or each collection would scan all that Ray's imports made.
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)
        # Ray's own threaded actors start all of their threads at once.
        self._threads = ThreadPoolExecutor(_CALLS)
        self._silence, self._deserted = 0, False
        if watchful:
            threading.Thread(target=self._watch, daemon=True).start()

    async def call(self, method: str, arguments: bytes) -> bytes:
        """Ray passes bytes as they are, which is quicker than its own pickling."""
        self._silence = 0
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, self._call, method, arguments)
        finally:
            if self._deserted:
                await loop.create_future()  # A job that was stopped for that has no result to give.

    def _call(self, method: str, arguments: bytes) -> bytes:
        return pickle.dumps(getattr(self._service, method)(*pickle.loads(arguments)))

    async def pulse(self) -> None:
        self._silence = 0

    def _watch(self) -> None:
        """Nobody can tell a node that is cut off to stop, and its jobs are about to run elsewhere."""
        while self._silence < SILENCE:
            time.sleep(1)
            self._silence += 1
        self._deserted = True
        try:
            self._threads.submit(self._service.close).result(_CLOSING)
        finally:
            os._exit(1)


def actor_class() -> Any:
    return ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(_Actor)


class Host:
    """The driver's handle on a node's process. Once lost, it stays lost."""

    def __init__(self, machine: Machine, head: Head) -> None:
        self.machine, self._head = machine, head
        self.lost = ""
        """Why, if it is."""
        self._has_answered = False
        self._calls: set[asyncio.Future[Any]] = set()
        self._actor: Any = None

    async def start(self, actors: Any, make: Callable[[], Service], *, watchful: bool) -> None:
        there = NodeAffinitySchedulingStrategy(self.machine.id, soft=False)
        start = actors.options(scheduling_strategy=there, max_concurrency=_CALLS).remote
        self._actor = await self._head.ask(start, make, watchful)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the node's service, once."""
        if self.lost:
            raise WorkerLostError(self.lost)
        result = await self.answer(self._actor.call.remote(method, pickle.dumps(arguments)))
        self._has_answered = True
        return pickle.loads(result)

    async def answer(self, reference: Any) -> Any:
        """Wait for something that runs on this node."""
        answer = asyncio.wrap_future(reference.future())
        self._calls.add(answer)
        if self.lost:
            answer.cancel()
        try:
            return await answer
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise WorkerLostError(self.lost) from None
        except RayTaskError as error:
            raise NodeError(_last_words(error.cause)) from error
        except RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = re.sub(r"^[\w.]+Error: ", "", str(error).strip().rpartition("\n")[2])
                raise NodeError(f"it could not start a worker: {cause}") from error
            self.abandon(f"the worker on {self.machine} died")
            raise WorkerLostError(self.lost) from error
        finally:
            self._calls.discard(answer)

    def pulse(self) -> None:
        if not self.lost and (self._has_answered or self._calls):
            self._actor.pulse.remote()

    def abandon(self, reason: str) -> None:
        """Fail the calls under way, so that no late answer is believed, and kill the process if it still lives."""
        if not self.lost:
            self.lost = reason
            if self._actor is not None:
                self._head.tell(ray.kill, self._actor)
            for answer in self._calls:
                answer.cancel()

    def ask_to_close(self) -> Any:
        """What to wait for, if anything."""
        if self.lost or not self._has_answered:
            return None
        return self._actor.call.remote("close", pickle.dumps(())).future()


def _last_words(error: BaseException) -> str:
    """Where mea is missing, Ray's message is a whole traceback."""
    text = str(error).strip() or type(error).__name__
    return text.rpartition("\n")[2] if "Traceback (most recent call last)" in text else text
