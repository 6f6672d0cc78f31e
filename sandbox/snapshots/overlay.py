"""Snapshots as overlays: the base, under a layer that is moved from tree to tree by difference.

There are always these two layers, however many contracts have landed.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import checkout
from ..files import remove
from ..filling import make_folder
from ..protocol import Mount, Overlay
from ..store import EMPTY
from ..trees import Trees
from .base import Base
from .capture import open_up
from .repository import Repository
from .spares import Spares

_OPAQUE = "user.overlay.opaque"


class OverlaySlot:
    def __init__(self, trees: Trees, base: Base, folder: Path) -> None:
        self.tree: str | None = None
        self.left: str | None = None
        """What the last command made of it."""
        self._trees, self._base = trees, base
        self._layer, self._scratch = str(folder / "layer"), str(folder / "scratch")
        self.written = f"{self._scratch}/upper"
        os.makedirs(self._layer, checkout.FOLDER_MODE)
        os.mkdir(self._scratch)
        self.spares = Spares(trees.store, str(folder / "spares"))
        self.repository = Repository(trees, base, folder / "objects")
        self.repository.create(f"{self._layer}/.git")

    def move(self, tree: str) -> None:
        for path, _, new in self._trees.diff(self.tree or self._base.tree, tree):
            full, original = f"{self._layer}/{path}", self._base.entry(path)
            remove(full)
            if new == original and not (new and new.is_folder):
                continue
            make_folder(os.path.dirname(full))
            if new is None:
                _whiteout(full)
                continue
            self.spares.write(full, new, self._base.mtime(path, new))
            if new.is_folder and original and original.is_folder:
                # A folder starts empty; the changes that follow bring back what it keeps.
                for name in self._trees.listing(original.id):
                    _whiteout(f"{full}/{name}")
        self.repository.move(f"{self._layer}/.git", tree)
        self.tree = tree

    def mount(self, target: str, writable: bool, movable: Sequence[str]) -> Mount:
        layers = (self._layer, self._base.files)
        if not writable:
            return Overlay(layers, target)
        make_scratch(self._scratch)
        # The kernel refuses to rename a folder of a lower layer, so those that may move start in the upper one.
        for path in movable:
            folder, entry = f"{self.written}/{path}", self._trees.entry(self.tree or EMPTY, path)
            assert entry
            make_folder(folder)
            os.setxattr(folder, _OPAQUE, b"y")
            for inner, held in self._trees.walk(entry.id, path + "/"):
                checkout.write(self._trees.store, f"{self.written}/{inner}", held, self._base.mtime(inner, held))
        return Overlay(layers, target, self._scratch)

    def touched(self) -> Iterator[str]:
        open_up(self.written, os.lstat(self.written))
        return self._touched(self.written, self.tree or EMPTY, "")

    def _touched(self, folder: str, tree: str, prefix: str) -> Iterator[str]:
        for item in list(os.scandir(folder)):
            old = self._trees.child(tree, item.name)
            if old and old.is_folder and item.is_dir(follow_symlinks=False):
                open_up(item.path, item.stat(follow_symlinks=False))
                if _OPAQUE not in os.listxattr(item.path) or os.getxattr(item.path, _OPAQUE) != b"y":
                    yield from self._touched(item.path, old.id, f"{prefix}{item.name}/")
                    continue
            yield prefix + item.name

    def reset(self) -> None:
        clear_scratch(self._scratch)


def make_scratch(scratch: str) -> None:
    os.mkdir(f"{scratch}/upper", checkout.FOLDER_MODE)
    os.makedirs(f"{scratch}/work", exist_ok=True)


def clear_scratch(scratch: str) -> None:
    """A volatile mount leaves a marker in a mode-000 folder, and can't be repeated until it is gone."""
    remove(f"{scratch}/upper")
    if os.path.isdir(work := f"{scratch}/work/work"):
        os.chmod(work, stat.S_IRWXU)
        remove(work)


def _whiteout(path: str) -> None:
    os.mknod(path, stat.S_IFCHR, 0)
