"""Linux's notices of where a command has been, so that only those folders of a large copy need a look.

A folder's watch misses a write through a hard link in another folder. So either each file has a watch of its own, or
any new name calls for a look everywhere. The first suits a project, and the second a dependency folder, which is
larger and seldom written.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_MODIFY, _ATTRIB, _OPEN, _MOVED, _CREATE, _DELETE = 0x2, 0x4, 0x20, 0xC0, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW, _IS_FOLDER = 0x4000, 0x8000, 0x2000000, 0x40000000
_OF_FOLDER = _ATTRIB | _MOVED | _CREATE | _DELETE | _DONT_FOLLOW
_OF_FILE = _MODIFY | _ATTRIB | _OPEN | _DONT_FOLLOW
"""A write through a memory map gives no notice, but the opening before it does."""
_EVENT = struct.Struct("iI4xI")
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630)
"""ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlay. What another machine writes to a shared disk gives no notice."""

_MOST_OPEN = 40
"""A third of what Linux allows a user by default."""

_LIBC = ctypes.PyDLL(None, use_errno=True)
_OPEN_NOTICES: list["Notices"] = []


def _is_local(folder: str) -> bool:
    found = (ctypes.c_long * 32)()
    return _LIBC.statfs(os.fsencode(folder), found) == 0 and found[0] & 0xFFFFFFFF in _LOCAL


class Notices:
    """Once it has missed anything it closes, and knows nothing from then on."""

    def __init__(self, root: str, *, each_file: bool) -> None:
        self._root, self._each_file, self._handle = root, each_file, -1
        self._folders: dict[int, str] = {}
        with contextlib.suppress(OSError):
            # The user's other programs draw on the same allowance.
            self._allowance = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 3
            if len(_OPEN_NOTICES) < _MOST_OPEN and _is_local(root):
                self._handle = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._handle >= 0:
            _OPEN_NOTICES.append(self)
        self.add("", is_folder=True)

    def add(self, path: str, *, is_folder: bool) -> None:
        if self._handle < 0 or not (is_folder or self._each_file):
            return
        kinds = (_OF_FOLDER if is_folder else _OF_FILE) if self._each_file else _OF_FOLDER | _OF_FILE
        watch = _LIBC.inotify_add_watch(self._handle, os.fsencode(f"{self._root}/{path}"), kinds)
        self._folders[watch] = path if is_folder else path.rpartition("/")[0]
        if watch < 0 or (watch % 256 == 0 and sum(len(one._folders) for one in _OPEN_NOTICES) > self._allowance):
            self.close()

    def _events(self) -> Iterator[tuple[str, int, bytes]]:
        with contextlib.suppress(BlockingIOError):
            while self._handle >= 0:
                data, at = os.read(self._handle, 65536), 0
                while at < len(data):
                    watch, kinds, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    yield self._folders.get(watch, ""), kinds, data[at - size : at]
                    if kinds & _IGNORED:
                        self._folders.pop(watch, None)

    def clear(self) -> None:
        for _ in self._events():
            pass

    def take(self) -> tuple[set[str] | None, set[str]]:
        """Since `clear`: the folders with a change in them (None if any may be), and those moved or removed."""
        visited, replaced, seen = set(), set(), 0
        for folder, kinds, name in self._events():
            visited.add(folder)
            seen |= kinds
            if kinds & _IS_FOLDER and kinds & (_MOVED | _DELETE):
                replaced.add(os.path.join(folder, os.fsdecode(name.rstrip(b"\0"))))
        if seen & _OVERFLOW:
            self.close()
        return visited if self._handle >= 0 and (self._each_file or not seen & _CREATE) else None, replaced

    def close(self) -> None:
        if self._handle >= 0:
            _OPEN_NOTICES.remove(self)
            os.close(self._handle)
            self._handle = -1
        self._folders.clear()
