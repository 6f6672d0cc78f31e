"""Which files of a snapshot are newer than which, so that a build tool never takes a stale product for a fresh one."""

import functools
from collections.abc import Callable

from ..sandbox.snapshots import Ages
from ..sandbox.store import Entry
from ..sandbox.trees import Trees
from ..scheduler.paths import PathSet
from .selection import files

_FOUND, _UNCHANGED, _MADE, _CHANGED = -1, 0, 1, 2
"""An ignored file that the run did not make, any other file of the base, an output of the run, any other change."""


def ages(
    trees: Trees, base: str, outputs: PathSet, built: frozenset[str], ignored: Callable[[str, bool], bool]
) -> Ages:
    @functools.lru_cache(4096)
    def seconds(path: str, entry: Entry) -> int:
        if path in built:
            return _FOUND
        original = trees.entry(base, path)
        if outputs and outputs.covers(path):
            return _FOUND if entry == original else _MADE
        if entry == original or entry.is_folder:
            return _UNCHANGED
        return _FOUND if original is None and ignored(path, False) else _CHANGED

    return Ages(seconds, built.union(files(trees, base, outputs) if outputs else ()))
