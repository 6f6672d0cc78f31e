"""Linux's notices of where a command has been, so that only those folders of a large copy need a look.

Each file has a watch of its own: a folder's watch misses a write through a hard link in another folder.
"""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

_MODIFY, _ATTRIB, _OPEN, _MOVED, _CREATE, _DELETE = 0x2, 0x4, 0x20, 0xC0, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW, _IS_FOLDER = 0x4000, 0x8000, 0x2000000, 0x40000000
_OF_FOLDER = _ATTRIB | _MOVED | _CREATE | _DELETE | _DONT_FOLLOW
_OF_FILE = _MODIFY | _ATTRIB | _OPEN | _DONT_FOLLOW
"""A write through a memory map gives no notice, but the opening before it does."""
_EVENT = struct.Struct("iI4xI")

_LIBC = ctypes.PyDLL(None, use_errno=True)
_LOCK = threading.Lock()
_HELD: dict["Notices", int] = {}


class Notices:
    """Once it has missed anything it closes, and knows nothing from then on."""

    def __init__(self, root: str, size: int) -> None:
        """`size` is about the number of paths to come."""
        self._root, self._handle = root, -1
        self._folders: dict[int, str] = {}
        with _LOCK, contextlib.suppress(OSError):
            # The user's other programs draw on the same allowance.
            if sum(_HELD.values()) + size <= int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 3:
                self._handle, _HELD[self] = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), size
        self.add("", is_folder=True)

    def add(self, path: str, *, is_folder: bool) -> None:
        if self._handle >= 0:
            name = os.fsencode(f"{self._root}/{path}")
            if (watch := _LIBC.inotify_add_watch(self._handle, name, _OF_FOLDER if is_folder else _OF_FILE)) < 0:
                self.close()
            else:
                self._folders[watch] = path if is_folder else path.rpartition("/")[0]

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

    def take(self) -> tuple[set[str], set[str]] | None:
        """Since `clear`: the folders in which anything may have changed, and the folders that were moved or removed."""
        visited, replaced, seen = set(), set(), 0
        for folder, kinds, name in self._events():
            visited.add(folder)
            seen |= kinds
            if kinds & _IS_FOLDER and kinds & (_MOVED | _DELETE):
                replaced.add(os.path.join(folder, os.fsdecode(name.rstrip(b"\0"))))
        if seen & _OVERFLOW:
            self.close()
        # What another machine writes to a shared disk gives no notice, so silence proves nothing.
        return (visited, replaced) if self._handle >= 0 and seen & ~_OPEN else None

    def close(self) -> None:
        with _LOCK:
            _HELD.pop(self, None)
        if self._handle >= 0:
            os.close(self._handle)
            self._handle = -1
