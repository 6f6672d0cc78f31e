"""The driver's end of one node: sends a job with what the node lacks of its tree, and fetches what it made."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from ...sandbox.transfer import Depot, Object, copy, difference, one_parcel, send
from ...scheduler.onray.host import Host
from ...scheduler.onray.nodes import NotBegunError
from ...scheduler.placement import NodeError, WorkerLostError
from ..worker import Job, Result, Site
from . import sealed

_LAST_QUESTION = 5
"""Seconds to wait for what a cancelled agent has spent."""


class Remote:
    def __init__(self, host: Host, depot: Depot, site: Site) -> None:
        self.host, self.machine = host, host.machine
        self.has: set[str] = set()
        """Host paths that are there as they are here."""
        self._depot, self._trees, self._site = depot, depot.trees, site
        self._shares_store = False
        self._held: set[str] = set()
        """Objects beyond the base that it is known to have."""
        self._latest = site.base
        """A whole tree that it has, and that the next is likely to be near."""
        self._confided: set[str] = set()
        self._copying, self._door = asyncio.Lock(), asyncio.Condition()
        self._users, self._is_full = 0, False
        self._asking: asyncio.Task[dict[str, bytes]] | None = None

    async def open(self, mark: str, environ: Mapping[str, str] | None) -> None:
        if environ is not None:
            await self._confide(secret := sealed.Secret.of(environ))
            await self.host.call("adopt_environment", secret.name)
        self._shares_store = await self.host.call("open", self._site, self.machine.id, mark)
        if not self._shares_store:
            await copy(self._site.base, self._here, self.host.call)
        await self.host.call("start")

    async def work(self, job: Job) -> Result:
        try:
            return await self._work(job)
        except asyncio.CancelledError:
            if tally := job.agent and job.agent.tally:
                with contextlib.suppress(NodeError, WorkerLostError, TimeoutError):
                    usage = await asyncio.wait_for(self.host.call("usage", tally.name), _LAST_QUESTION)
                    tally.usage = usage or tally.usage
            raise

    async def _work(self, job: Job) -> Result:
        packed, secrets = sealed.pack(job)
        async with self._in_use():
            with self._not_begun():
                for secret in secrets:
                    await self._confide(secret)
            if not self._shares_store:
                return await self._work_apart(job, packed)
            self._trees.store.flush()
            return await self.host.call("work_beside", packed)

    async def _work_apart(self, job: Job, packed: bytes) -> Result:
        """A small change goes with the job and comes back with the result, so most jobs take one round trip."""
        tree, hermetic = job.view.tree, job.view.hermetic
        objects = difference(self._trees, tree, self._site.base if hermetic else self._latest, self._held)
        if (parcel := one_parcel(self._trees, objects)) is None:
            with self._not_begun():
                async with self._copying:
                    await send(await self.host.call("lacking", objects), self._here, self.host.call)
                self._held.update(sent.id for sent in objects)
        made: list[Object]
        result, made, change, is_full = await self.host.call("work_apart", packed, parcel or [])
        if change is None:
            await send(self._depot.lacking(made), self.host.call, self._here)
        else:
            self._depot.unpack(change)
        self._held.update(one.id for one in (*objects, *made))
        self._latest = self._latest if hermetic else tree
        self._is_full |= is_full
        return result

    @contextlib.asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """A node whose cache is full finishes the jobs that it has, and makes room before it takes the next."""
        async with self._door:
            await self._door.wait_for(lambda: not (self._is_full and self._users))
            if self._is_full:
                self._held.clear()
                with self._not_begun():
                    await self.host.call("make_room", self._latest)
                self._is_full = False
            self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._is_full:
                async with self._door:
                    self._door.notify_all()

    @contextlib.contextmanager
    def _not_begun(self) -> Iterator[None]:
        try:
            yield
        except (NodeError, WorkerLostError) as error:
            raise NotBegunError(self.machine, error) from error

    async def _confide(self, secret: sealed.Secret) -> None:
        if secret.name not in self._confided:
            for number, part in enumerate(secret.parts()):
                await self.host.call("confide", secret.name, number, part)
            self._confided.add(secret.name)

    def printed(self) -> dict[str, bytes]:
        """What came of the last question, so that a node which is slow to answer holds up no other."""
        found: dict[str, bytes] = {}
        if self._asking and self._asking.done():
            found, self._asking = {} if self._asking.cancelled() else self._asking.result(), None
        if self._users and not self._asking:
            self._asking = asyncio.create_task(self._ask())
        return found

    async def _ask(self) -> dict[str, bytes]:
        with contextlib.suppress(NodeError, WorkerLostError):
            return await self.host.call("live")
        return {}

    async def _here(self, method: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(getattr(self._depot, method), *arguments)
