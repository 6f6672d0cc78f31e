"""The process that keeps a Ray node of mea's own: with a token, no dashboard and no call to the outside.

It prints the head's address, and ends all of the node when its input closes. Whoever started it holds the other end of
that pipe, so nothing is left however that process dies.
"""

import contextlib
import json
import os
import select
import sys
import tempfile
from typing import Any

import psutil

from ...sandbox import kernel
from ...sandbox.files import remove

_SHORT_PATH = 20
"""Ray puts sockets some 85 characters below its folder's parent, and a socket's path may have 107."""
_OBJECT_STORE_BYTES = 256 << 20


def _start(folder: str, given: dict[str, Any]) -> Any:
    """Ray's own commands can't do this: even with no dashboard, a process of theirs asks clouds' metadata addresses."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class Quiet(Node):
        def start_api_server(self, *_: Any, **__: Any) -> None:
            pass

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError("mea does not know how to start this version of Ray without its outside calls")
    is_head = "gcs_address" not in given
    # Ray asks a metadata address about any TPU that it finds.
    given["resources"] = {**given.get("resources", {}), "TPU": 0}
    params = RayParams(
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,  # pyright: ignore[reportArgumentType]
        no_monitor=True,
        object_store_memory=_OBJECT_STORE_BYTES,
        resource_isolation_config=ResourceIsolationConfig(),
        **given,
    )
    return Quiet(params, head=is_head, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=is_head)


def _kill_descendants() -> None:
    """Orphans pass to this process, so none is missed."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> None:
    # Ray's processes inherit the standard streams, and must hold neither pipe.
    orders, answers = os.dup(0), os.dup(1)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    kernel.adopt_orphans()
    usual = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="mea-ray-", dir=usual if len(os.fsencode(usual)) <= _SHORT_PATH else "/tmp")
    try:
        node = _start(folder, json.loads(sys.argv[1]))
        os.write(answers, f"{node.gcs_address} {node.node_id}\n".encode())
        while not select.select([orders], [], [], 0.5)[0]:
            if {"raylet", "gcs_server"} & {name for name, _ in node.dead_processes()}:
                break
    finally:
        _kill_descendants()
        remove(folder)
    os._exit(0)  # Ray's client would try to take leave of a head that is gone.


if __name__ == "__main__":
    main()
