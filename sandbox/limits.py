"""The default limits, and the watch on what a launch adds to the disk. Every back end shares them."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator

from .protocol import Bind, Limits, Mount

GIB = 1 << 30
_BLOCK = 4096
"""The least that a file counts for, since a disk can run out of inodes too."""
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
"""The clock that stamps files. On Linux it is CLOCK_REALTIME_COARSE, which Python has no name for."""


def _least(ceiling: int, *paths: str) -> int:
    for path in paths:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            ceiling = min(ceiling, int(file.read()))
    return ceiling


@functools.cache
def machine() -> tuple[int, int]:
    """The bytes of memory and the number of processes that this machine, or the container around mea, can hold."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        _least(memory, "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"),
        _least(1 << 22, "/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max", "/sys/fs/cgroup/pids.max"),
    )


def _free(folder: str | os.PathLike[str]) -> int:
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize


def resolve(limits: Limits, folder: str | os.PathLike[str]) -> Limits:
    """`limits` with no None left. `folder` is on the disk that the launch writes to."""
    memory, processes = machine()
    cpus = os.cpu_count() or 1
    return Limits(
        memory=memory * 3 // 4 if limits.memory is None else limits.memory,
        processes=min(processes // 4, max(4096, 256 * cpus)) if limits.processes is None else limits.processes,
        disk=_free(folder) * 3 // 4 if limits.disk is None else limits.disk,
        output=8 * GIB if limits.output is None else limits.output,
        cpus=limits.cpus or cpus,
    )


class DiskWatch:
    """Made just before a launch starts; ask `exceeded` while it runs, and once more with `final` when it is dead.

    Asking is cheap: the folders are walked only when the disk has filled enough to matter, or now and then, since
    what another process frees can hide that.
    """

    def __init__(self, mounts: Iterable[Mount], limit: int) -> None:
        self._limit = limit
        self._folders = [folder for mount in mounts if (folder := _written(mount))]
        self._began = time.clock_gettime_ns(_FILE_CLOCK)
        self._blind = False
        self._added = 0
        self._free_at_start = self._free_at_walk = self._free()
        self._next_walk = time.monotonic() + 1
        # Beside a large limit, the old size of a changed file is not worth a walk before every launch.
        self._exact = limit < 4 * GIB
        self._before = {found.st_ino: _size(found) for found in self._walk()} if self._exact else {}

    def exceeded(self, unlinked: int = 0, *, final: bool = False) -> bool:
        """`unlinked` is the size of the deleted files that the launch holds open, if the back end can tell."""
        if not self._folders:
            return False
        free, now = self._free(), time.monotonic()
        filling = self._free_at_walk - free > (self._limit - self._added) // 2
        if filling or now > self._next_walk or (final and self._exact):
            self._blind = False
            changed = {found.st_ino: _size(found) for found in self._walk() if found.st_ctime_ns >= self._began}
            self._added = sum(size - self._before.get(inode, 0) for inode, size in changed.items())
            if self._blind:  # A folder that cannot be read may hold all that the disk has gained.
                self._added = max(self._added, self._free_at_start - free)
            self._free_at_walk = free
            self._next_walk = now + max(1, 50 * (time.monotonic() - now))
        return self._added + unlinked > self._limit

    def _free(self) -> int:
        with contextlib.suppress(OSError):  # A missing folder is for the mount to report.
            return sum(map(_free, self._folders[:1]))
        return 0

    def _walk(self) -> Iterator[os.stat_result]:
        pending = list(map(os.path.realpath, self._folders))
        while pending:
            path = pending.pop()
            try:
                yield (found := os.lstat(path))
                if found.st_mode & 0o170000 == 0o040000:
                    pending += [f"{path}/{name}" for name in os.listdir(path)]
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                self._blind = True


def _written(mount: Mount) -> str | None:
    if isinstance(mount, Bind):
        return mount.source if mount.writable else None
    return mount.scratch and mount.scratch + "/upper"


def _size(found: os.stat_result) -> int:
    return max(found.st_blocks * 512, _BLOCK)
