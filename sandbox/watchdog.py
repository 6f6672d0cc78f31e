"""Measures a running sandbox from the driver: for the report, for the disk, and for limits that no cgroup enforces."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .processes import listed

_TICKS = os.sysconf("SC_CLK_TCK")
_INODE = 1024
"""About what the kernel spends on a file in memory, beside its contents."""
_SIZES = re.compile(rb"^(RssAnon|RssShmem|VmSwap|Pss_Anon|Pss_Shmem|SwapPss):\s*(\d+)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Sample:
    memory: int
    processes: int
    """With their threads, as cgroups count."""
    cpu_seconds: float
    unlinked: int
    """Bytes on disk of files that are deleted but open."""


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def _sizes(path: str) -> tuple[int, int] | None:
    """A process's private and shared memory. Mapped files are left out, since the kernel can drop them."""
    found = [(b"Shmem" in name, int(size) * 1024) for name, size in _SIZES.findall(_read(path))]
    if not found:
        return None
    return sum(size for shared, size in found if not shared), sum(size for shared, size in found if shared)


def _share(folder: str) -> tuple[int, int]:
    """A process that has gone has no status either; one that hides its maps still has."""
    return _sizes(f"{folder}/smaps_rollup") or _sizes(f"{folder}/status") or (0, 0)


def _total(shares: list[tuple[int, int]], files: int) -> int:
    return sum(own for own, _ in shares) + max(files, sum(shared for _, shared in shares))


def _deleted(folders: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for folder in folders:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{folder}/fd"):
                with contextlib.suppress(OSError):
                    text = os.readlink(link := f"{folder}/fd/{name}")
                    if text.endswith(" (deleted)") and stat.S_ISREG((found := os.stat(link)).st_mode):
                        yield text, found


def _living(folder: str) -> str:
    """A process whose first thread has ended shows its memory and files only through another."""
    with contextlib.suppress(OSError, IndexError):  # The last thread may have just been reaped.
        return f"{folder}/task/{os.listdir(f'{folder}/task')[-1]}"
    return folder


class Watchdog:
    def __init__(self, view: int, private: Iterable[str], memory: int) -> None:
        """`view` comes from `processes.view`, and `private` names the sandbox's folders that are in memory."""
        self._view, self._limit = view, memory
        self._private = [f"/proc/self/fd/{view}/root{path}" for path in private]
        self._rough = self._mapped = 0

    def sample(self) -> Sample:
        folders, threads, ticks = [], 0, 0
        for folder in listed(self._view):
            if fields := _read(f"{folder}/stat").rpartition(b")")[2].split():
                folders.append(_living(folder) if fields[0] == b"Z" else folder)
                threads += int(fields[17])
                ticks += sum(map(int, fields[11:15]))
        stored, unlinked = self._stored(), 0
        in_memory = sum(stored.values())
        for text, found in {(f.st_dev, f.st_ino): (text, f) for text, f in _deleted(folders)}.values():
            if text.startswith("/memfd:"):
                in_memory += found.st_blocks * 512
            elif found.st_dev not in stored and found.st_nlink == 0:
                unlinked += found.st_blocks * 512
        return Sample(self._memory(folders, in_memory), max(0, threads - 1), ticks / _TICKS, unlinked)

    def _stored(self) -> dict[int, int]:
        """Bytes in each private file system."""
        stored = {}
        for path in self._private:
            with contextlib.suppress(OSError):
                found = os.statvfs(path)
                files = (found.f_files - found.f_ffree) * _INODE
                stored[os.stat(path).st_dev] = (found.f_blocks - found.f_bfree) * found.f_frsize + files
        return stored

    def _memory(self, folders: list[str], files: int) -> int:
        """The quick figure counts a page once for each process that shares it. The true one is slow to read."""
        quick = {folder: _sizes(f"{folder}/status") or (0, 0) for folder in folders}
        rough = files + sum(map(sum, quick.values()))
        if rough <= min(self._limit, self._rough * 1.1):
            return min(rough, self._mapped)
        self._rough, self._mapped = rough, _total(shares := list(map(_share, folders)), files)
        if self._mapped > self._limit:  # A process that ended once it was read has left its share to later ones.
            self._mapped = _total(list(map(min, shares, map(_share, folders))), files)
        return self._mapped
