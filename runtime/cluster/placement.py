"""Which node may take which job, and what a failure of a node or of the head means for the run."""

import asyncio
import difflib
import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from ...sandbox.transfer import Depot
from ...sandbox.trees import Trees
from ...scheduler import demands
from ...scheduler.demands import Demand, Machine, Patience, ShortageError
from ...scheduler.onray.host import Host
from ...scheduler.onray.nodes import Nodes, NotBegunError
from ...scheduler.placement import HeadLostError, NodeError, Running, UnplaceableError, WorkerLostError
from ..cli.output import inert
from ..errors import MeaError
from ..home import home
from ..quantities import seconds
from ..worker import Job, Result, Site
from .digests import path_digest, version
from .node import NodeService
from .remote import Remote

_FALSE_STARTS = 3
"""How often a node's process may die before it has finished any job."""
_EVERY_JOB = None
_OWN_NODE = {"memory": 1.0}
"""Next to nothing: on `local` only `-j` bounds the jobs, as it does without Ray."""


def demand_of(job: Job) -> Demand:
    named = {"GPU" if name.lower() == "gpu" else name: float(amount) for name, amount in job.resources.items()}
    asked = {"CPU": job.limits.cpus or 1.0, "memory": float(job.limits.memory or 0), **named}
    return {name: amount for name, amount in asked.items() if amount}


def patience() -> Patience:
    if chosen := os.environ.get("MEA_RAY_WAIT"):
        return Patience(seconds(chosen), seconds(chosen))
    return Patience(usual=10, with_hope=900)


class Cluster:
    def __init__(self, site: Site, trees: Trees, local_node: str | None) -> None:
        self._site, self._depot, self._local_node = site, Depot(trees), local_node
        # A node that finds this object in its own store is using the driver's.
        self._mark = trees.store.put(os.urandom(16))
        trees.store.flush()
        self._unfit: defaultdict[Hashable, dict[str, str]] = defaultdict(dict)
        """For each thing that jobs need, the nodes that lack it, and why."""
        self._named: set[tuple[str, bool]] = set()
        self._digests: dict[str, str] = {}
        self._starts: Counter[str] = Counter()
        self._running, self._least_cpus = Running(), 1.0
        make = functools.partial(NodeService, None if local_node else version())
        self._nodes = Nodes(make, self._prepare, Patience(0, 0) if local_node else patience(), not local_node)

    async def submit(self, job: Job) -> Result:
        demand = demand_of(job)
        self._least_cpus = min(self._least_cpus, demand.get("CPU", 1))
        if self._local_node:
            demand = _OWN_NODE | {name: amount for name, amount in demand.items() if name == "GPU"}
        try:
            with self._running.during(job):
                while not (result := await self._try(job, demand)):
                    pass
            return result
        except HeadLostError:
            raise MeaError(
                "Ray's head is gone. What has landed is safe: `mea resume` goes on, with `--ray ADDRESS` "
                "if that is to be on another cluster."
            ) from None

    async def _try(self, job: Job, demand: Demand) -> Result | None:
        """None if the job has not begun, and another node may do."""
        avoid = self._avoided(job)
        try:
            async with self._nodes.place(demand, avoid) as (node, gpus):
                job = replace(job, gpus=gpus) if gpus else job
                return await self._run(node, job) if await self._ready(node, job) else None
        except NotBegunError as error:
            machine, died = error.machine, isinstance(error.cause, WorkerLostError)
            await self._nodes.look()
            if self._nodes.machines[machine.id].is_alive and (not died or self._starts[machine.id] > _FALSE_STARTS):
                self._avoid(machine, _EVERY_JOB, str(error.cause))
            return None
        except ShortageError as error:
            raise self._explained(error, demand, avoid) from None
        except WorkerLostError:
            await self._nodes.look()  # If it is the head that is gone, no contract should pay for it.
            raise

    async def _ready(self, node: Remote, job: Job) -> bool:
        try:
            if not self._local_node and node.machine.id not in self._avoided(job):
                await self._compare(node, job)
        except (NodeError, WorkerLostError) as error:
            raise NotBegunError(node.machine, error) from error
        return node.machine.id not in self._avoided(job)

    async def _run(self, node: Remote, job: Job) -> Result:
        try:
            result = await node.work(job)
            self._starts.pop(node.machine.id, None)
            if result.outcome is None:
                await self._examine(node, job)
        except NodeError as error:
            self._avoid(node.machine, _EVERY_JOB, str(error))
            raise WorkerLostError(f"{node.machine}: {error}") from error
        return result

    async def _examine(self, node: Remote, job: Job) -> None:
        """A node whose sandbox fails at once would take job after job, and use up their reruns."""
        if fault := await node.host.call("probe", None, ()):
            self._avoid(node.machine, _EVERY_JOB, fault)
        elif (job.image or job.gpus) and (fault := await node.host.call("probe", job.image, job.gpus)):
            self._avoid(node.machine, _equipment(job), fault)

    async def _compare(self, node: Remote, job: Job) -> None:
        """Host paths don't travel, and a verdict that was reached without them would be wrong."""
        built = self._site.setup.outputs if self._site.setup else ()
        dependencies = {source: path for path, source in job.view.dependencies.items() if path not in built}
        for path in (*dependencies, *job.mounts):
            if path not in node.has:
                theirs = await node.host.call("path_digest", path)
                if theirs != self._digests.get(path):
                    self._digests[path] = await asyncio.to_thread(path_digest, path)
                # It may have changed between the two looks.
                if self._digests[path] == theirs or self._digests[path] == await node.host.call("path_digest", path):
                    node.has.add(path)
                elif path in dependencies:
                    remedy = f"list {dependencies[path]} in the `outputs` of a `[setup]`, which builds it on each node"
                    return self._avoid(node.machine, _EVERY_JOB, f"{_lack(path, theirs)}; {remedy}")
                else:
                    return self._avoid(node.machine, path, f"{_lack(path, theirs)}, and `mounts` are never copied")
        return None

    def _avoided(self, job: Job) -> dict[str, str]:
        needs = (*job.mounts, _equipment(job), _EVERY_JOB)
        return {node: why for need in needs for node, why in self._unfit.get(need, {}).items()}

    def _avoid(self, machine: Machine, need: Hashable, why: str) -> None:
        # A plan may have thousands of mounts, so a node is named for the first that it lacks.
        if (machine.id, need is _EVERY_JOB) not in self._named:
            self._named.add((machine.id, need is _EVERY_JOB))
            scope = "" if need is _EVERY_JOB else " for some contracts"
            logging.getLogger("mea").warning("mea: %s is avoided%s: %s", machine, scope, inert(" ".join(why.split())))
        self._unfit[need].setdefault(machine.id, why)

    def _explained(self, short: ShortageError, demand: Demand, avoid: Mapping[str, str]) -> Exception:
        """Where no job at all can run, the session ends instead of failing every contract."""
        reasons = [f"{machine}: {avoid[machine.id]}" for machine in short.avoided[:5]]
        least = _OWN_NODE if self._local_node else {"CPU": self._least_cpus}
        if demands.shortage(least, self._nodes.machines.values(), self._unfit[_EVERY_JOB], []):
            return MeaError(
                "\n".join(["No node of the cluster can take work.", *(reasons or [f"{short}."])])
                + "\n`mea doctor --ray ADDRESS` checks the nodes, and `mea resume` goes on."
            )
        return UnplaceableError("; ".join([str(short), *reasons, *self._unknown_resources(demand)]))

    def _unknown_resources(self, demand: Demand) -> Iterator[str]:
        offered = {name for machine in self._nodes.machines.values() for name in machine.resources}
        for name in sorted(demand.keys() - offered - {"CPU", "GPU", "memory"}):
            near = difflib.get_close_matches(name, offered, 1, 0.7)
            yield f"did you mean {near[0]}?" if near else f"`mea node --resource {name}=N` offers it"

    async def _prepare(self, host: Host) -> Remote:
        self._starts[host.machine.id] += 1
        environ = None
        if host.machine.id == self._local_node:
            # Ray may have been started earlier, under another PATH or MEA_HOME.
            environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            environ["MEA_HOME"] = str(home())
        node = Remote(host, self._depot, self._site)
        await node.open(self._mark, environ)
        return node

    async def live(self) -> Mapping[str, bytes | None]:
        printed: dict[str, bytes] = {}
        for node in self._nodes.ready():
            printed |= node.printed()
        return self._running.among(printed)

    def width(self) -> int:
        return demands.width(self._nodes.machines.values(), self._least_cpus)

    def close(self) -> None:
        self._nodes.close()
        self._depot.close()


def _equipment(job: Job) -> tuple[str | None, bool]:
    return job.image, "GPU" in demand_of(job)


def _lack(path: str, theirs: str) -> str:
    return f"its {path} differs from the driver's" if theirs else f"it has no {path}"
