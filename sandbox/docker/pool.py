"""The warm containers that are between launches, and which launches may share one."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence

from ..protocol import Bind, Launch
from .mounts import Shown
from .warm import Warm

_MOST = 32
_LEAST_PROCESSES = 1024
"""A warm container's dead orphans count until the driver has them reaped, which must not break a tight limit."""


def is_plain(launch: Launch) -> bool:
    """One that is connected to nothing but its files. Any other has a container to itself."""
    streams = launch.terminal or launch.stdin is not None or launch.stdout is not None
    roomy = (launch.limits.processes or 0) >= _LEAST_PROCESSES
    return roomy and bool(launch.mounts) and not (launch.alone or streams or launch.ports or launch.gpus)


def kind(launch: Launch, image: str, shown: Sequence[Shown]) -> Hashable:
    """Launches share a container only if they have the same image, mounts, limits and names of variables.

    An Auditor's snapshot is read-only, or it has variables that an Executor lacks.
    """
    sources = [os.stat(mount.source) for mount in shown if isinstance(mount, Bind)]
    limits = (launch.limits.memory, launch.limits.processes, launch.limits.cpus)
    return image, tuple(shown), tuple((s.st_dev, s.st_ino) for s in sources), limits, frozenset(launch.env)


class Pool:
    def __init__(self, discard: Callable[[Warm], None]) -> None:
        self._discard = discard
        self._idle: list[tuple[Hashable, Warm]] = []
        self._lock = threading.Lock()

    def take(self, wanted: Hashable) -> Warm | None:
        with self._lock:
            found = next((n for n, (kind, _) in enumerate(self._idle) if kind == wanted), None)
            return None if found is None else self._idle.pop(found)[1]

    def put(self, kind: Hashable, warm: Warm) -> None:
        with self._lock:
            self._idle.append((kind, warm))
        self.trim(_MOST)

    def trim(self, most: int) -> None:
        with self._lock:
            while len(self._idle) > most:
                self._discard(self._idle.pop(0)[1])
