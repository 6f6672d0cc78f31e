"""Snapshots as plain copies, kept warm and reset by difference."""

import os
from collections.abc import Sequence
from pathlib import Path

from .. import checkout
from ..files import remove
from ..filling import Filling
from ..protocol import Bind, Mount
from ..store import EMPTY
from ..trees import Trees
from .base import Base
from .repository import Repository
from .spares import Spares
from .watch import Watch

LARGE = 2000
"""From this many files on, it pays to fill a copy with helpers and to ask the kernel where a command has been."""


class CopySlot:
    def __init__(self, trees: Trees, base: Base, folder: Path) -> None:
        self.tree: str | None = None
        self.left: str | None = None
        """What the last command made of it."""
        self.written = str(folder / "files")
        self._trees, self._base = trees, base
        self._holds = EMPTY
        os.makedirs(self.written, checkout.FOLDER_MODE)
        self._watch = Watch(self.written)
        self._touched: list[str] | None = None
        self.spares = Spares(trees.store, str(folder / "spares"))
        self.repository = Repository(trees, base, folder / "objects")

    def fill(self, lock: int) -> None:
        """Begin with the base. Helpers hold `lock`, which keeps the folder from being reclaimed under them."""
        self._watch.listen(each_file=True)
        with Filling(self._trees, self.written, self._base.stamp, lock).finishing(self._base.tree):
            paths = [path for path, _ in self._trees.walk(self._base.tree)]
        self._base.set_times(self.written)
        for path in paths:
            self._watch.note(path)
        self._holds = self._base.tree

    def close(self) -> None:
        self._watch.close()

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
