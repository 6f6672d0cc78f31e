"""A project's first base, written while the project is still being read, when other processors have nothing to do."""

import sys
from pathlib import Path

from ..filling import Filling
from ..trees import Trees
from .base import Base, is_missing, new_stamp
from .scratch import Scratch


class Draft:
    def __init__(self, trees: Trees, snapshots: Path) -> None:
        self._trees, self._bases = trees, snapshots / "bases"
        self._scratch = Scratch(snapshots)
        self._filling = Filling(trees, str(self._scratch.path / "files"), new_stamp(), self._scratch.lock)
        self._root: str | None = None

    @staticmethod
    def is_of_use(snapshots: Path) -> bool:
        return sys.platform == "linux" and is_missing(snapshots / "bases")

    def offer(self, prefix: str, tree: str) -> None:
        """Take each folder as it is stored, the root last."""
        if self._root:
            return
        if prefix:
            self._filling.offer(prefix, tree)
        else:
            self._root = tree

    def finish(self, tree: str) -> None:
        """Make it the base for `tree`, which may hold more than was offered."""
        assert self._root
        Base(self._trees, self._bases, tree, with_files=True, begun=(self._filling, self._root)).close()

    def close(self) -> None:
        self._filling.close()
        self._scratch.close()
