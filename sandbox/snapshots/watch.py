"""Finding what a command touched in a plain copy."""

import hashlib
import mmap
import os
import stat
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import checkout
from ..files import strip_attributes

if TYPE_CHECKING:
    from .notices import Notices

_FOLDER, _REPLACED = (0, 0, b""), (-1, -1, b"")


class Watch:
    """Goes by inode and change time, which no command can set, and by content where a write may change neither."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._known: dict[str, dict[str, tuple[int, int, bytes]]] = {"": {}}
        self._latest = 0
        self._notices: Notices | None = None
        self._by_content = sys.platform == "linux" and not _dates_mapped_writes(os.path.dirname(folder))

    def listen(self, *, each_file: bool) -> None:
        """Have the kernel say where to look, where it can. Call it before the first `note`."""
        if sys.platform == "linux":
            from .notices import Notices

            self._notices = Notices(self._folder, each_file=each_file)

    def close(self) -> None:
        if self._notices:
            self._notices.close()

    def note(self, path: str) -> bool:
        """Record what mea just put at a path, after its parent. Returns whether it is a folder."""
        parent, _, name = path.rpartition("/")
        st = os.lstat(f"{self._folder}/{path}")
        if self._notices:
            self._notices.add(path, is_folder=stat.S_ISDIR(st.st_mode))
        if stat.S_ISDIR(st.st_mode):
            self._known[parent][name], self._known[path] = _FOLDER, {}
        else:
            self._known[parent][name] = (st.st_ino, st.st_ctime_ns, self._digest(f"{self._folder}/{path}", st))
            self._latest = max(self._latest, st.st_ctime_ns)
        return stat.S_ISDIR(st.st_mode)

    def forget(self, path: str) -> None:
        parent, _, name = path.rpartition("/")
        self._known.get(parent, {}).pop(name, None)

    def settle(self) -> None:
        """Wait for the file system's clock to pass every noted time, so that any later write changes one."""
        if self._notices:
            self._notices.clear()
        parent = os.path.dirname(self._folder)
        for _ in range(3000):
            os.utime(parent)
            if os.stat(parent).st_ctime_ns > self._latest:
                return
            time.sleep(0.001)

    def touched(self) -> Iterator[str]:
        """The topmost paths that are new, changed or gone."""
        visited, replaced = self._notices.take() if self._notices else (None, ())
        for parent, _, name in (path.rpartition("/") for path in replaced):
            if name in self._known.get(parent, ()):
                self._known[parent][name] = _REPLACED
        if visited is None:
            return self._scan("", deep=True)
        return self._scan_only(visited | {""})  # `.git` is there, and has no watch.

    def _scan_only(self, folders: set[str]) -> Iterator[str]:
        """Outer folders go first, since one that is reported stands for all that was below it."""
        reported: set[str] = set()
        for folder in sorted(folders):
            parts = folder.split("/")
            above = ["/".join(parts[: n + 1]) for n in range(len(parts) if folder else 0)]
            known = all(self._known.get(os.path.dirname(at), {}).get(os.path.basename(at)) == _FOLDER for at in above)
            if known and reported.isdisjoint(above):
                reported.update(self._scan(folder, deep=False))
        return iter(reported)

    def _scan(self, path: str, *, deep: bool) -> Iterator[str]:
        folder, prefix = f"{self._folder}/{path}", path + "/" if path else ""
        _tidy(folder)
        missing = self._known[path].copy()
        for item in list(os.scandir(folder)):
            noted = missing.pop(item.name, None)
            if noted == _FOLDER and item.is_dir(follow_symlinks=False):
                yield from self._scan(prefix + item.name, deep=True) if deep else ()
            elif (
                not noted
                or noted[:2] != ((st := item.stat(follow_symlinks=False)).st_ino, st.st_ctime_ns)
                or noted[2] != self._digest(item.path, st)
            ):
                yield prefix + item.name
        yield from (prefix + name for name in missing)

    def _digest(self, path: str, st: os.stat_result) -> bytes:
        if not (self._by_content and stat.S_ISREG(st.st_mode)):
            return b""
        with open(path, "rb", buffering=0) as file:
            return hashlib.file_digest(file, "sha256").digest()


def _dates_mapped_writes(folder: str) -> bool:
    """On tmpfs, a mapped page that has been read can be written without a fault, so no time changes."""
    with open(path := f"{folder}/probe", "x+b", buffering=0) as file:
        os.unlink(path)
        file.write(b".")
        os.utime(file.fileno(), (0, 0))
        with mmap.mmap(file.fileno(), 0) as mapped:
            mapped[0] = mapped[0]
        return os.fstat(file.fileno()).st_mtime != 0


def _tidy(folder: str) -> None:
    """Folders outlive a command, so undo whatever it set on them."""
    os.chmod(folder, checkout.FOLDER_MODE)
    strip_attributes(folder)
