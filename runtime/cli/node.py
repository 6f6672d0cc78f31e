"""`mea node`: makes this machine the head of a Ray cluster, or one of its workers."""

import math
import os
import signal
import time
from typing import Annotated, Any

from typer import Option

from ..errors import MeaError
from . import output

_SHORTEST_TOKEN = 16
_RETRY_SECONDS = 2


def node(
    join: Annotated[
        str | None, Option("--join", metavar="HOST:PORT", help="The head to join. Without it, this is the head.")
    ] = None,
    ip: Annotated[
        str | None, Option("--ip", metavar="ADDRESS", help="This machine's address, as the other nodes reach it.")
    ] = None,
    port: Annotated[int, Option("--port", min=1, max=65535, help="The head's port.")] = 6379,
    cpus: Annotated[int | None, Option("--cpus", min=0, help="Cores to offer. Default: all.")] = None,
    gpus: Annotated[int | None, Option("--gpus", min=0, help="GPUs to offer. Default: all.")] = None,
    resources: Annotated[
        list[str] | None, Option("--resource", metavar="NAME=N", help="Something else to offer. Repeatable.")
    ] = None,
) -> int:
    """Be a node of a Ray cluster until stopped. Every node needs the same RAY_AUTH_TOKEN."""
    from ..cluster import startup
    from ..cluster.addresses import free_port, own_address

    if len(os.environ.get("RAY_AUTH_TOKEN", "")) < _SHORTEST_TOKEN:
        raise MeaError(
            f"Set RAY_AUTH_TOKEN to a secret of at least {_SHORTEST_TOKEN} characters, the same on every node. "
            "`openssl rand -hex 32` makes one."
        )
    params: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus, "resources": dict(map(_resource, resources or ()))}
    environ = startup.SETTINGS | startup.HEALTH | dict(os.environ) | {"RAY_AUTH_MODE": "token"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    while True:
        if join:
            params["gcs_address"] = _head(join)
        else:
            params["gcs_server_port"] = free_port(port)
        params["node_ip_address"] = own_address(ip, params.get("gcs_address"))
        with startup.started(params, environ) as keeper:
            address, name = keeper.ready()
            output.show([[f"Ray node {name} is up. Use the cluster with `--ray {address}`."]])
            keeper.process.wait()
        if not join:
            raise MeaError("Ray's head has ended.")
        output.tell([["The cluster has dropped this node, or has ended. It joins again when the head answers."]])


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    try:
        if name and name not in ("CPU", "GPU", "memory") and 0 < float(amount) < math.inf:
            return name, float(amount)
    except ValueError:
        pass
    raise MeaError(f"{text!r} is not a resource. Write it like `--resource licence=2`; cores and GPUs have own flags.")


def _head(address: str) -> str:
    """Waits for it, since nodes are started in any order."""
    from ..cluster.addresses import UnreachableError, reach

    told = False
    while True:
        try:
            return reach(address)
        except UnreachableError as error:
            if not told:
                output.tell([[f"Waiting for the head at {address}: {error.reason}"]])
            told = True
            time.sleep(_RETRY_SECONDS)
