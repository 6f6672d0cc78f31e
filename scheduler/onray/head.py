"""Calls to Ray's head. They block for as long as it is away, so none is made in the event loop's thread."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from ..demands import Demand, Machine
from ..placement import HeadLostError

T = TypeVar("T")

_PATIENCE = 15
"""Seconds. After 60, Ray ends a driver's whole process."""


class Head:
    def __init__(self) -> None:
        self.is_lost = False
        self._under_way: set[threading.Event] = set()

    def tell(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        answer: Future[T] = Future()
        over = threading.Event()

        def call() -> None:
            try:
                answer.set_result(function(*arguments))
            except Exception as error:
                answer.set_exception(error)
            finally:
                self._under_way.discard(over)
                over.set()

        answer.set_running_or_notify_cancel()
        if not self.is_lost:
            self._under_way.add(over)
            # Not a pool's thread, which the interpreter would wait for as it exits.
            threading.Thread(target=call, name="mea-ray", daemon=True).start()
        return answer

    async def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self.answer(self.tell(function, *arguments))

    async def answer(self, told: "Future[T]") -> T:
        answer = asyncio.wrap_future(told)
        try:
            # In steps, so that a time for which this process stood still does not count.
            for _ in range(_PATIENCE):
                if self.is_lost or (await asyncio.wait([answer], timeout=1))[0]:
                    break
            if answer.done():
                return answer.result()
        finally:
            answer.cancel()
        self.is_lost = True
        raise HeadLostError

    async def machines(self) -> dict[str, Machine]:
        """Every node that the cluster has or had."""
        try:
            found = await self.ask(ray.nodes)
        except RayError as error:
            self.is_lost = True
            raise HeadLostError from error
        return {
            node["NodeID"]: Machine(node["NodeID"], node["NodeManagerAddress"], node["Alive"], node["Resources"])
            for node in found
        }

    async def on_offer(self) -> list[Demand]:
        """The kinds of node that an autoscaler may add."""
        from ray._private.state import state

        with contextlib.suppress(RayError):
            if config := await self.ask(state.get_cluster_config):
                return [dict(group.resources) for group in config.node_group_configs if group.max_count]
        return []

    def close(self) -> None:
        """Let what it was told be done. Ray would answer a call after its shutdown by starting a cluster."""
        deadline = time.monotonic() + _PATIENCE
        while not self.is_lost and time.monotonic() < deadline and (calls := list(self._under_way)):
            calls[0].wait(1)
