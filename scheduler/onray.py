"""Ray decides where a job runs, and one process on each node runs all of that node's jobs in threads.

A job's resources are held by a placement group of one bundle, which Ray schedules, shares between drivers and shows to
its autoscaler as it would a task, but which needs no process. Ray retries and restarts nothing.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .placement import WorkerLostError

T = TypeVar("T")
Demand = Mapping[str, float]
"""Amounts of Ray's resources, such as `CPU`, `memory` and `GPU`."""

_CALLS = 10_000
"""The most calls that a node serves at once. Threads are made only as they are needed."""
_TICK = 0.5
"""Seconds between looks at the nodes, and at resources that no job is using."""
_TURN = 5
"""Seconds after which a lease is not passed on to the next job, so that other drivers get their turn."""
_CLOSING = 10


class NodeError(Exception):
    """A node is alive but can't do what it was asked."""


class Service(Protocol):
    """What lives on a node. Its methods are called from many threads at once."""

    def close(self) -> None: ...


class _Actor:
    def __init__(self, make: Callable[[], Service]) -> None:
        self._service = make()
        # Ray's own threaded actors start all of their threads at once.
        self._threads = ThreadPoolExecutor(_CALLS)

    async def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, getattr(self._service, method), *arguments
        )


class Host:
    """The driver's handle on a node's process. Once lost, it stays lost."""

    def __init__(self, node: str, actor_class: Any, make: Callable[[], Service]) -> None:
        self.node = node
        self.lost = ""
        """Why, if it is."""
        self.has_answered = False
        self._calls: set[asyncio.Future[Any]] = set()
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor = actor_class.options(scheduling_strategy=there, max_concurrency=_CALLS).remote(make)

    def __str__(self) -> str:
        return f"Ray node {self.node[:12]}"

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the node's service, once."""
        if self.lost:
            raise WorkerLostError(self.lost)
        answer = asyncio.wrap_future(self._actor.call.remote(method, arguments).future())
        self._calls.add(answer)
        try:
            result = await answer
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise WorkerLostError(self.lost) from None
        except RayTaskError as error:
            raise NodeError(f"{self}: {error.cause}") from error
        except RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().rpartition("\n")[2]
                raise NodeError(f"{self} could not start a worker: {cause}") from error
            self.abandon(f"the worker on {self} died")
            raise WorkerLostError(self.lost) from error
        finally:
            self._calls.discard(answer)
        self.has_answered = True
        return result

    def abandon(self, reason: str) -> None:
        """Fail the calls under way, so that no late answer is believed, and kill the process if it still lives."""
        if not self.lost:
            self.lost = reason
            ray.kill(self._actor)
            for answer in self._calls:
                answer.cancel()

    def ask_to_close(self) -> Any:
        return self._actor.call.remote("close", ())


@dataclass(frozen=True, slots=True)
class _Lease:
    group: PlacementGroup
    node: str
    since: float


class _Leases:
    """The reservations for one demand. Each passes from job to job, since making one costs more than a short job."""

    def __init__(self, demand: Demand) -> None:
        self._demand = dict(demand)
        self._waiting: deque[asyncio.Future[_Lease]] = deque()
        self._asked: dict[PlacementGroup, asyncio.Future[Any]] = {}
        self._held: set[PlacementGroup] = set()
        self._idle: list[tuple[_Lease, float]] = []

    async def take(self) -> _Lease:
        if self._idle:
            return self._idle.pop()[0]
        waiter: asyncio.Future[_Lease] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        try:
            self._ask()
            return await waiter
        except BaseException:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                self.give(waiter.result())
            raise

    def give(self, lease: _Lease) -> None:
        if time.monotonic() - lease.since > _TURN:
            self.drop(lease)
        elif waiter := self._next_waiter():
            waiter.set_result(lease)
        else:
            self._idle.append((lease, time.monotonic()))

    def drop(self, lease: _Lease) -> None:
        if lease.group in self._held:
            self._held.remove(lease.group)
            remove_placement_group(lease.group)

    def _next_waiter(self) -> "asyncio.Future[_Lease] | None":
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                return waiter
        return None

    def _ask(self) -> None:
        while len(self._asked) < len(self._waiting):
            group = placement_group([self._demand])
            self._asked[group] = asyncio.wrap_future(group.ready().future())
            self._asked[group].add_done_callback(lambda ready, group=group: self._granted(group, ready))

    def _granted(self, group: PlacementGroup, ready: "asyncio.Future[Any]") -> None:
        if self._asked.pop(group, None) is None:
            return
        self._held.add(group)
        try:
            ready.result()
            node = placement_group_table(group)["bundles_to_node_id"][0]
        except Exception as error:  # A callback has no caller, so the error goes to a job.
            if waiter := self._next_waiter():
                waiter.set_exception(WorkerLostError(f"Ray could not reserve {self._demand}: {error}"))
            return
        lease = _Lease(group, node, time.monotonic())
        if node:
            self.give(lease)
        else:  # Its node has died already.
            self.drop(lease)
            self._ask()

    def trim(self) -> None:
        """Hand back what no job is waiting for."""
        while self._idle and time.monotonic() - self._idle[0][1] > _TICK:
            self.drop(self._idle.pop(0)[0])
        while len(self._asked) > len(self._waiting):
            group, ready = self._asked.popitem()
            ready.cancel()
            remove_placement_group(group)

    def close(self) -> None:
        self._waiting.clear()
        self._idle.clear()
        self.trim()
        while self._held:
            remove_placement_group(self._held.pop())


class Nodes(Generic[T]):
    """Starts a service on each node that is given work. Use it from one event loop's thread.

    `make` is called on the node. `prepare` is called here, once for each new process, and its result is what jobs get.
    """

    def __init__(self, make: Callable[[], Service], prepare: Callable[[Host], Awaitable[T]]) -> None:
        self._make, self._prepare = make, prepare
        self._actor_class = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(_Actor)
        self._leases: dict[frozenset[tuple[str, float]], _Leases] = {}
        self._hosts: dict[str, Host] = {}
        self._prepared: dict[str, asyncio.Future[T]] = {}
        self._dead: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def place(self, demand: Demand) -> AsyncIterator[T]:
        """Wait until Ray grants `demand` on some node, and hold it."""
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        if (key := frozenset(demand.items())) not in self._leases:
            self._leases[key] = _Leases(demand)
        leases = self._leases[key]
        while (lease := await leases.take()).node in self._dead:
            leases.drop(lease)
        try:
            yield await asyncio.shield(self._on(lease.node))
        except BaseException:
            leases.drop(lease)
            raise
        leases.give(lease)

    def _on(self, node: str) -> "asyncio.Future[T]":
        if node not in self._hosts or self._hosts[node].lost:
            self._hosts[node] = Host(node, self._actor_class, self._make)
            self._prepared[node] = asyncio.ensure_future(self._prepare(self._hosts[node]))
        return self._prepared[node]

    async def _watch(self) -> None:
        """Ray knows that a node is cut off minutes before it fails the calls to that node."""
        while True:
            await asyncio.sleep(_TICK)
            for leases in self._leases.values():
                leases.trim()
            with contextlib.suppress(RayError):
                self._dead.update(node["NodeID"] for node in await asyncio.to_thread(ray.nodes) if not node["Alive"])
            for node in self._dead & self._hosts.keys():
                self._hosts[node].abandon(f"{self._hosts[node]} died or was cut off")

    def close(self) -> None:
        """Close each service, end its process, and hand back all resources."""
        for task in filter(None, (self._watcher, *self._prepared.values())):
            task.cancel()
        if closing := [host.ask_to_close() for host in self._hosts.values() if host.has_answered and not host.lost]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING)
        for host in self._hosts.values():
            host.abandon("the run has ended")
        for leases in self._leases.values():
            leases.close()
