"""A project's first base, written while the project is still being read, when other processors have nothing to do."""

import sys
from pathlib import Path

from ..filling import Filling
from ..trees import Trees
from .base import Ages, Base, is_missing, new_stamp
from .scratch import Scratch


class Draft:
    def __init__(self, trees: Trees, snapshots: Path) -> None:
        self._trees, self._bases = trees, snapshots / "bases"
        self._scratch = Scratch(snapshots)
        self._filling = Filling(trees, str(self._scratch.path / "files"), new_stamp(), self._scratch.lock)
        self.offer = self._filling.offer

    @staticmethod
    def is_of_use(snapshots: Path) -> bool:
        return sys.platform == "linux" and is_missing(snapshots / "bases")

    def finish(self, tree: str) -> None:
        """Make it the base for `tree`, which may hold more than was offered."""
        Base(self._trees, self._bases, tree, Ages(), with_files=True, draft=self._filling).close()

    def close(self) -> None:
        self._filling.close()
        self._scratch.close()
