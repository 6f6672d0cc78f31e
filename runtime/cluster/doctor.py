"""Runs the sandbox's conformance suite on every node that takes work."""

import asyncio
import contextlib
import functools
from typing import Any

from ...scheduler.demands import Machine, Patience
from ...scheduler.placement import HeadLostError, NodeError, WorkerLostError
from ..errors import MeaError
from ..tasks import gather
from .connection import connected
from .digests import version
from .node import NodeService


def examine_nodes(address: str, sandbox: str, image: str | None) -> list[tuple[Machine, Any]]:
    """Each node with its `Examination`, or with why it gave none."""
    with connected(address):
        try:
            return asyncio.run(_examine(sandbox, image))
        except HeadLostError:
            raise MeaError(f"Ray's head at {address} has stopped answering.") from None


async def _examine(sandbox: str, image: str | None) -> list[tuple[Machine, Any]]:
    from ...scheduler.onray.nodes import Nodes

    make = functools.partial(NodeService, version())
    nodes = Nodes(make, lambda host: host.call("examine", sandbox, image), Patience(0, 0), watchful=True)

    async def one(machine: Machine) -> tuple[Machine, Any]:
        try:
            return machine, await nodes.on(machine)
        except (NodeError, WorkerLostError) as error:
            return machine, str(error)

    with contextlib.closing(nodes):
        await nodes.look()
        working = [machine for machine in nodes.machines.values() if machine.is_alive and "CPU" in machine.resources]
        return await gather(map(one, sorted(working, key=lambda machine: machine.address)))
