"""The process that keeps mea's own Ray instance. It prints the address, and ends all of Ray when its input closes.

The driver holds the other end of that pipe, so nothing is left however the driver dies.
"""

import contextlib
import os
import tempfile
from typing import Any

import psutil

from ..sandbox import kernel
from ..sandbox.files import remove

_SHORT_PATH = 20
"""Ray puts sockets some 85 characters below its folder's parent, and a socket's path may have 107."""
_OBJECT_STORE_BYTES = 256 << 20


def _start(folder: str) -> Any:
    """`ray.init` can't do this: even with no dashboard, it starts a process that asks clouds' metadata addresses."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class Head(Node):
        def start_api_server(self, *_: Any, **__: Any) -> None:
            pass

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError("mea does not know how to start this version of Ray without its outside calls")
    params = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,  # pyright: ignore[reportArgumentType]
        no_monitor=True,
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # Ray asks a metadata address about any TPU that it finds.
        resource_isolation_config=ResourceIsolationConfig(),
    )
    return Head(params, head=True, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=True)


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
        head = _start(folder)
        os.write(answers, f"{head.gcs_address}\n".encode())
        os.read(orders, 1)
    finally:
        _kill_descendants()
        remove(folder)
    os._exit(0)  # Ray's client would try to take leave of a head that is gone.


if __name__ == "__main__":
    main()
