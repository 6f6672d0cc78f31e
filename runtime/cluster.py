"""Runs the worker function on Ray's nodes. They share no files with the driver, so trees travel with the jobs."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..sandbox.transfer import Depot, copy, difference, one_parcel
from ..sandbox.trees import Trees
from ..scheduler.placement import Placement
from .clusterlink import LOCAL, connected
from .clusternode import NodeService
from .errors import MeaError
from .home import home
from .worker import Job, Result, Site

if TYPE_CHECKING:
    from ..scheduler.onray import Host

_ONE_CORE = {"CPU": 1.0}
_NEXT_TO_NOTHING = {"memory": 1.0}
"""On `local` only `-j` bounds the jobs, as it does without Ray."""


@contextlib.contextmanager
def connect(address: str, site: Site, trees: Trees) -> Iterator[Placement[Job, Result]]:
    """Enter it in any thread; use it and leave it in the event loop's. Leaving kills the sandboxes that still run."""
    with connected(address) as own_node:
        cluster = _Cluster(site, trees, own_node if address == LOCAL else None)
        with contextlib.closing(cluster):
            yield cluster


@dataclass(slots=True)
class _Node:
    host: "Host"
    shares_store: bool
    held: set[str] = field(default_factory=set)
    """Objects beyond the base that it is known to have."""
    copying: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Cluster:
    def __init__(self, site: Site, trees: Trees, local_node: str | None) -> None:
        from ..scheduler.onray import Nodes  # Ray takes a second to import, and does so while its head starts.

        self._site, self._trees, self._local_node = site, trees, local_node
        self._depot = Depot(trees)
        self._nodes = Nodes(NodeService, self._prepare)
        # A node that finds this object in its own store is using the driver's.
        self._mark = trees.store.put(os.urandom(16))
        trees.store.flush()

    async def submit(self, job: Job) -> Result:
        from ..scheduler.onray import NodeError

        try:
            async with self._nodes.place(_NEXT_TO_NOTHING if self._local_node else _ONE_CORE) as node:
                return await (self._run_beside(node, job) if node.shares_store else self._run_apart(node, job))
        except NodeError as error:
            remedy = "Every node needs the driver's version of mea, a writable MEA_HOME and a working sandbox."
            raise MeaError(f"{error}\n{remedy}") from error

    async def _prepare(self, host: "Host") -> _Node:
        environ = None
        if host.node == self._local_node:
            # Ray may have been started earlier, under another PATH or MEA_HOME.
            environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            environ["MEA_HOME"] = str(home())
        shares_store = await host.call("open", self._site, host.node, self._mark, environ)
        if not shares_store:
            await copy(self._site.base, self._here, host.call)
        await host.call("start")
        return _Node(host, shares_store)

    async def _run_beside(self, node: _Node, job: Job) -> Result:
        self._trees.store.flush()
        return await node.host.call("work_beside", job)

    async def _run_apart(self, node: _Node, job: Job) -> Result:
        """A small change goes with the job and comes back with the result, so most jobs take one round trip."""
        trees, tree = self._trees, job.view.tree
        objects = difference(trees, tree, self._site.base, node.held)
        if (parcel := one_parcel(trees.store, objects)) is None:
            async with node.copying:
                await copy(tree, self._here, node.host.call)
        result, change = await node.host.call("work_apart", job, parcel or [])
        if result.capture:
            if change is None:
                await copy(result.capture.tree, node.host.call, self._here)
            else:
                self._depot.unpack(change)
            objects += difference(trees, result.capture.tree, tree)
        node.held.update(sent.id for sent in objects)
        return result

    async def _here(self, method: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(getattr(self._depot, method), *arguments)

    def close(self) -> None:
        self._nodes.close()
        self._depot.close()
