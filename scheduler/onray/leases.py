"""Reservations of a node's resources. Each passes from job to job, since making one costs more than a short job."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..demands import Demand, described
from ..placement import HeadLostError, UnplaceableError
from .head import Head

WINDOW = 128
"""The most requests for one demand that wait in Ray. The other jobs wait here."""
_IDLE = 0.5
_TURN = 5
"""Seconds after which a lease is not passed on to the next job, so that other drivers get their turn."""


@dataclass(slots=True)
class Lease:
    group: PlacementGroup
    node: str
    since: float
    gpus: tuple[str, ...] | None = None

    def find_gpus(self, amount: float) -> Any:
        """Ray tells which GPUs a group holds only to a task in it."""
        inside = PlacementGroupSchedulingStrategy(self.group)
        task = ray.remote(num_cpus=0, num_gpus=amount, max_retries=0, scheduling_strategy=inside)
        return task(lambda: tuple(sorted(map(str, ray.get_gpu_ids())))).remote()


class Leases:
    """Those for one demand, on any node but the avoided."""

    def __init__(self, head: Head, demand: Demand, avoided: Collection[str]) -> None:
        self.demand, self.avoided = demand, avoided
        self.unmet_since: float | None = None
        self.refusal: Exception | None = None
        """While there is one, no job waits."""
        self._head = head
        self._selector = [{"ray.io/node-id": f"!in({','.join(sorted(avoided))})"}] if avoided else None
        self._waiting: deque[asyncio.Future[Lease]] = deque()
        self._asking: list[asyncio.Task[None]] = []
        self._groups: set[PlacementGroup] = set()
        self._idle: list[tuple[Lease, float]] = []
        self._closed = False

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting or self.refusal)

    async def take(self) -> Lease:
        if self.refusal:
            raise self.refusal.with_traceback(None)
        if self._idle:
            return self._idle.pop()[0]
        waiter: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._ask()
        try:
            return await waiter
        except BaseException:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self.give(waiter.result())
            raise

    def give(self, lease: Lease) -> None:
        if time.monotonic() - lease.since > _TURN:
            self.drop(lease.group)
        elif waiter := self._next_waiter():
            waiter.set_result(lease)
        else:
            self._idle.append((lease, time.monotonic()))

    def drop(self, group: PlacementGroup) -> None:
        with contextlib.suppress(KeyError):  # The thread that made it may drop it too.
            self._groups.remove(group)
            self._head.tell(remove_placement_group, group)

    def refuse(self, error: Exception) -> None:
        self.refusal = error
        while waiter := self._next_waiter():
            waiter.set_exception(error)

    def _next_waiter(self) -> "asyncio.Future[Lease] | None":
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                return waiter
        return None

    def _ask(self) -> None:
        self._asking = [task for task in self._asking if not task.done()]
        while len(self._asking) < min(len(self._waiting), WINDOW):
            self._asking.append(asyncio.create_task(self._reserve()))

    async def _reserve(self) -> None:
        making, node = self._head.tell(self._make), ""
        try:
            group = await self._head.answer(making)
            await asyncio.wrap_future(group.ready().future())
            # There is no node if it has died already.
            if node := (await self._head.ask(placement_group_table, group))["bundles_to_node_id"][0]:
                self.give(Lease(group, node, time.monotonic()))
            asyncio.get_running_loop().call_soon(self._ask)
        except ValueError as error:
            self.refuse(UnplaceableError(f"Ray can't reserve {described(self.demand)}: {error}"))
        except (RayError, HeadLostError):
            pass  # The next look at the cluster asks again, or finds that the head is gone.
        finally:
            if not node:
                making.add_done_callback(lambda made: made.exception() or self.drop(made.result()))

    def _make(self) -> PlacementGroup:
        group = placement_group([dict(self.demand)], bundle_label_selector=self._selector)  # pyright: ignore
        self._groups.add(group)
        if self._closed:
            self.drop(group)
        return group

    def trim(self) -> None:
        """Hand back what no job is waiting for."""
        while self._idle and time.monotonic() - self._idle[0][1] > _IDLE:
            self.drop(self._idle.pop(0)[0].group)
        self._ask()
        while len(self._asking) > len(self._waiting):
            self._asking.pop().cancel()

    def close(self) -> None:
        self._closed = True
        self._waiting.clear()
        self._idle.clear()
        self.trim()
        for group in list(self._groups):
            self.drop(group)
