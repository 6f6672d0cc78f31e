"""Snapshots as plain copies, kept warm and reset by difference."""

import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import checkout
from ..files import remove, strip_attributes
from ..filling import Filling
from ..protocol import Bind, Mount
from ..store import EMPTY
from ..trees import Trees
from .base import Base
from .repository import Repository
from .spares import Spares

if TYPE_CHECKING:
    from .notices import Notices

_FOLDER, _REPLACED = (0, 0), (-1, -1)
LARGE = 2000
"""From this many files on, it pays to fill a copy with helpers and to ask the kernel where a command has been."""
_ONE_AT_A_TIME = threading.Lock()
"""Two threads that walk large folders at once spend most of their time passing the interpreter's lock."""


class Watch:
    """Finds what a command touched in a folder, by inode and change time, which no command can set."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._known: dict[str, dict[str, tuple[int, int]]] = {"": {}}
        self._latest = 0
        self.notices: Notices | None = None

    def note(self, path: str) -> bool:
        """Record what mea just put at a path, after its parent. Returns whether it is a folder."""
        parent, _, name = path.rpartition("/")
        st = os.lstat(f"{self._folder}/{path}")
        if self.notices:
            self.notices.add(path, is_folder=stat.S_ISDIR(st.st_mode))
        if stat.S_ISDIR(st.st_mode):
            self._known[parent][name], self._known[path] = _FOLDER, {}
        else:
            self._known[parent][name] = (st.st_ino, st.st_ctime_ns)
            self._latest = max(self._latest, st.st_ctime_ns)
        return stat.S_ISDIR(st.st_mode)

    def forget(self, path: str) -> None:
        parent, _, name = path.rpartition("/")
        self._known.get(parent, {}).pop(name, None)

    def settle(self) -> None:
        """Wait for the file system's clock to pass every noted time, so that any later write changes one."""
        if self.notices:
            self.notices.clear()
        parent = os.path.dirname(self._folder)
        for _ in range(3000):
            os.utime(parent)
            if os.stat(parent).st_ctime_ns > self._latest:
                return
            time.sleep(0.001)

    def touched(self) -> Iterator[str]:
        """The topmost paths that are new, changed or gone."""
        if not (found := self.notices and self.notices.take()):
            return self._scan("", deep=True)
        visited, replaced = found
        for parent, _, name in (path.rpartition("/") for path in replaced):
            if name in self._known.get(parent, ()):
                self._known[parent][name] = _REPLACED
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
            elif not noted or noted != ((st := item.stat(follow_symlinks=False)).st_ino, st.st_ctime_ns):
                yield prefix + item.name
        yield from (prefix + name for name in missing)


def _tidy(folder: str) -> None:
    """Folders outlive a command, so undo whatever it set on them."""
    os.chmod(folder, checkout.FOLDER_MODE)
    strip_attributes(folder)


class CopySlot:
    def __init__(self, trees: Trees, base: Base, folder: Path) -> None:
        self.tree: str | None = None
        self.left: str | None = None
        """What the last command made of it."""
        self.written = str(folder / "files")
        self._trees, self._base = trees, base
        self._holds = EMPTY
        self._watch = Watch(self.written)
        self._touched: list[str] | None = None
        os.makedirs(self.written, checkout.FOLDER_MODE)
        self.spares = Spares(trees.store, str(folder / "spares"))
        self.repository = Repository(trees, base, folder / "objects")

    def fill(self, lock: int) -> None:
        """Begin with the base. Helpers hold `lock`, which keeps the folder from being reclaimed under them."""
        if sys.platform == "linux":
            from .notices import Notices

            self._watch.notices = Notices(self.written, self._base.size)
        with Filling(self._trees, self.written, self._base.stamp, lock).finishing(self._base.tree):
            paths = [path for path, _ in self._trees.walk(self._base.tree)]
        for path in paths:
            self._watch.note(path)
        self._holds = self._base.tree

    def close(self) -> None:
        if self._watch.notices:
            self._watch.notices.close()

    def move(self, tree: str) -> None:
        for path, old, new in self._trees.diff(self._holds, tree):
            if old:
                remove(f"{self.written}/{path}")
            if new:
                self.spares.write(f"{self.written}/{path}", new, self._base.mtime(path, new))
                self._watch.note(path)
            else:
                self._watch.forget(path)
        if self.tree is None:
            self.repository.create(f"{self.written}/.git")
        self.repository.move(f"{self.written}/.git", tree)
        self.tree = self._holds = tree

    def mount(self, target: str, writable: bool, movable: Sequence[str]) -> Mount:
        if writable:
            self._watch.settle()
        return Bind(self.written, target, writable)

    def touched(self) -> list[str]:
        if self._touched is None:
            self._touched = list(self._watch.touched())
        return self._touched

    def reset(self) -> None:
        """Remove all that was touched, `.git` included; the next move restores it from the store."""
        gone: list[str] = []
        for path in self.touched():
            remove(f"{self.written}/{path}")
            self._watch.forget(path)
            if entry := self._trees.entry(self._holds, path):
                gone.append(path)
                gone.extend(inner for inner, _ in self._trees.walk(entry.id if entry.is_folder else EMPTY, path + "/"))
        self._holds = self._trees.edit(self._holds, dict.fromkeys(gone))
        self.tree = self._touched = None


class Mirror:
    """A throwaway copy of a dependency folder, where no overlay can give one."""

    def __init__(self, source: str, folder: str) -> None:
        self.folder = folder
        self._source = source
        self._watch = Watch(folder)
        os.makedirs(folder, checkout.FOLDER_MODE)
        # cp is several times faster, but as root it would keep another user's ownership.
        copied = os.geteuid() != 0 or os.stat(source).st_uid == 0
        if copied and subprocess.run(["cp", "-RPp", f"{source}/.", folder], capture_output=True).returncode:
            copied = False
            remove(folder)
            os.mkdir(folder, checkout.FOLDER_MODE)
        with _ONE_AT_A_TIME:
            for name in os.listdir(folder if copied else source):
                self._note(name) if copied else self._restore(name)
        self._watch.settle()

    def _note(self, path: str) -> None:
        for name in os.listdir(f"{self.folder}/{path}") if self._watch.note(path) else ():
            self._note(f"{path}/{name}")

    def _restore(self, path: str) -> None:
        source, target = f"{self._source}/{path}", f"{self.folder}/{path}"
        try:
            mode = os.lstat(source).st_mode
            if stat.S_ISDIR(mode):
                names = os.listdir(source)
                os.mkdir(target, checkout.FOLDER_MODE)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                names = []
                shutil.copy2(source, target, follow_symlinks=False)
            else:
                return
        except (FileNotFoundError, PermissionError):
            return
        self._watch.note(path)
        for name in names:
            self._restore(f"{path}/{name}")

    def reset(self) -> list[str]:
        """Undo the command's writes, and return where they were."""
        with _ONE_AT_A_TIME:
            touched = list(self._watch.touched())
        for path in touched:
            remove(f"{self.folder}/{path}")
            self._watch.forget(path)
            self._restore(path)
        self._watch.settle()
        return touched
