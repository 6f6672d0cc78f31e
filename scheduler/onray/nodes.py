"""Gives each job a node, and watches the cluster meanwhile."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from ..demands import Demand, Machine, Patience, shortage
from ..placement import HeadLostError, NodeError, WorkerLostError
from .head import Head
from .host import Host, Service, actor_class
from .leases import Lease, Leases

T = TypeVar("T")

_TICK = 0.5
"""Seconds between looks at the nodes, and at resources that no job is using."""
_CLOSING = 10


class NotBegunError(Exception):
    """The node that a job was given failed before the job began."""

    def __init__(self, machine: Machine, cause: NodeError | WorkerLostError) -> None:
        self.machine, self.cause = machine, cause


class Nodes(Generic[T]):
    """Starts a service on each node that is given work. Use it from one event loop's thread.

    `make` is called on the node. `prepare` is called here, once for each new process, and its result is what jobs get.
    With `watchful`, a process that stops hearing from this one closes its service.
    """

    def __init__(
        self, make: Callable[[], Service], prepare: Callable[[Host], Awaitable[T]], patience: Patience, watchful: bool
    ) -> None:
        self.machines: dict[str, Machine] = {}
        self._make, self._prepare, self._patience, self._watchful = make, prepare, patience, watchful
        self._head, self._actors = Head(), actor_class()
        self._leases: dict[tuple[frozenset[tuple[str, float]], frozenset[str]], Leases] = {}
        self._hosts: dict[str, Host] = {}
        self._prepared: dict[str, asyncio.Future[T]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._closed = threading.Event()
        # A thread, since the event loop may be busy for longer than a node waits.
        self._pulse = threading.Thread(target=self._beat, name="mea-pulse", daemon=True)
        if watchful:
            self._pulse.start()

    @contextlib.asynccontextmanager
    async def place(self, demand: Demand, avoid: Mapping[str, str]) -> AsyncIterator[tuple[T, tuple[str, ...]]]:
        """Wait until Ray grants `demand` on a node that is not in `avoid`, and hold it. With the node come its GPUs."""
        self._keep_watch()
        if self._head.is_lost:
            raise HeadLostError
        if (key := (frozenset(demand.items()), frozenset(avoid))) not in self._leases:
            self._leases[key] = Leases(self._head, demand, key[1])
        leases = self._leases[key]
        lease = await leases.take()
        try:
            yield await self._enter(lease, demand)
        except BaseException:
            leases.drop(lease.group)
            raise
        leases.give(lease)

    async def _enter(self, lease: Lease, demand: Demand) -> tuple[T, tuple[str, ...]]:
        if lease.node not in self.machines:
            await self.look()
        machine = self.machines[lease.node]
        try:
            prepared = await self.on(machine)
            if lease.gpus is None and "GPU" in demand:
                finding = await self._head.ask(lease.find_gpus, demand["GPU"])
                lease.gpus = await self._hosts[lease.node].answer(finding)
        except (NodeError, WorkerLostError) as error:
            raise NotBegunError(machine, error) from error
        return prepared, lease.gpus or ()

    async def on(self, machine: Machine) -> T:
        """What `prepare` gave for a node, whose process is started if there is none."""
        self._keep_watch()
        if not machine.is_alive:
            raise WorkerLostError(f"{machine} died or was cut off")
        if machine.id not in self._hosts or self._hosts[machine.id].lost:
            self._hosts[machine.id] = host = Host(machine, self._head)
            self._prepared[machine.id] = asyncio.ensure_future(self._start(host))
        prepared = self._prepared[machine.id]
        return prepared.result() if prepared.done() else await asyncio.shield(prepared)

    async def _start(self, host: Host) -> T:
        await host.start(self._actors, self._make, watchful=self._watchful)
        return await self._prepare(host)

    def ready(self) -> list[T]:
        started = (self._prepared[node] for node, host in self._hosts.items() if not host.lost)
        return [one.result() for one in started if one.done() and not one.cancelled() and not one.exception()]

    async def look(self) -> None:
        """Ray knows that a node is cut off minutes before it fails the calls to that node."""
        for node, machine in (await self._head.machines()).items():
            # Ray forgets what a dead node had.
            self.machines[node] = (
                machine if machine.is_alive else replace(self.machines.get(node, machine), is_alive=False)
            )
        for node, host in self._hosts.items():
            if not self.machines[node].is_alive:
                host.abandon(f"{host.machine} died or was cut off")

    def _keep_watch(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            while True:
                await self.look()
                for leases in list(self._leases.values()):
                    await self._judge(leases)
                    leases.trim()
                await asyncio.sleep(_TICK)
        except HeadLostError as error:
            for host in self._hosts.values():
                host.ask_to_close()
                host.abandon("Ray's head is gone")
            for leases in self._leases.values():
                leases.refuse(error)

    async def _judge(self, leases: Leases) -> None:
        """Ray would let a demand that no node can meet wait for ever."""
        if not leases.is_wanted:
            return
        if not shortage(leases.demand, self.machines.values(), leases.avoided, []):
            leases.unmet_since = leases.refusal = None
            return
        leases.unmet_since = leases.unmet_since or time.monotonic()
        on_offer = [] if leases.refusal else await self._head.on_offer()
        short = shortage(leases.demand, self.machines.values(), leases.avoided, on_offer)
        if short and time.monotonic() - leases.unmet_since >= self._patience.seconds(short):
            leases.refuse(leases.refusal or short)

    def _beat(self) -> None:
        while not self._closed.wait(1):
            for host in list(self._hosts.values()):
                host.pulse()

    def close(self) -> None:
        """Close each service, end its process, and hand back all resources."""
        for task in filter(None, (self._watcher, *self._prepared.values())):
            task.cancel()
        concurrent.futures.wait(list(filter(None, map(Host.ask_to_close, self._hosts.values()))), _CLOSING)
        self._closed.set()
        if self._watchful:
            self._pulse.join()
        for host in self._hosts.values():
            host.abandon("the run has ended")
        for leases in self._leases.values():
            leases.close()
        self._head.close()
