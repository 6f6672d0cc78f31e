"""The part of a stored tree that a path set covers."""

import functools
import stat
from collections.abc import Iterable, Iterator

from ..sandbox.store import EMPTY, Entry
from ..sandbox.trees import FOLDER, Edits, Trees
from ..scheduler.paths import PathSet, literal_start
from .folder.ignore import IgnoreRules

_Memo = dict[str, tuple[str, str]]
"""For each folder that a wildcard reaches: the tree last seen there, and what was selected from it."""


def files(trees: Trees, tree: str, paths: PathSet) -> Iterator[str]:
    """The covered files and links, in git's order."""
    return (path for path, entry in trees.walk(select(trees, tree, paths)) if not entry.is_folder)


def select(trees: Trees, tree: str, paths: PathSet) -> str:
    """`tree` cut down to what `paths` covers, with the folders that lead there."""
    return _select(trees, tree, paths, "")


def outright(trees: Trees, tree: str, rules: IgnoreRules, patterns: Iterable[str]) -> PathSet:
    """Those of the patterns that must mean ignored files, given what `tree` holds."""

    def means_ignored(pattern: str) -> bool:
        entry = trees.entry(tree, literal_start(pattern))
        return (
            rules.names_outright(pattern) if entry is None else entry.is_folder and rules.names_outright(pattern, True)
        )

    return PathSet(filter(means_ignored, dict.fromkeys(patterns)) if rules.texts or rules.folders else ())


def differs(trees: Trees, before: str, after: str, paths: PathSet, folder: str = "") -> bool:
    """Whether two trees have different selections."""
    if before == after:
        return False
    names = paths.names(folder)
    for name in (name for name, _, _ in trees.differing(before, after)) if names is None else names:
        old, new = trees.child(before, name), trees.child(after, name)
        if old == new:
            continue
        path = f"{folder}/{name}" if folder else name
        if old and new and old.is_folder and new.is_folder:
            if paths.reaches(path) and differs(trees, old.id, new.id, paths, path):
                return True
        elif _kept(trees, old, paths, path) != _kept(trees, new, paths, path):
            return True
    return False


def whole_folders(trees: Trees, tree: str, paths: PathSet, folder: str = "") -> Iterator[str]:
    """The topmost folders in which `paths` covers everything."""
    names = paths.names(folder)
    for name in trees.listing(_select(trees, tree, paths, folder)) if names is None else names:
        if (entry := trees.child(tree, name)) and entry.is_folder:
            path = f"{folder}/{name}" if folder else name
            named = paths.names(path)
            if (named is None or len(named) >= trees.width(entry.id)) and _kept(trees, entry, paths, path) == entry:
                yield path
            else:
                yield from whole_folders(trees, entry.id, paths, path)


@functools.lru_cache(maxsize=256)
def _memo(trees: Trees, paths: PathSet) -> _Memo:
    return {}


def _select(trees: Trees, tree: str, paths: PathSet, folder: str) -> str:
    if tree == EMPTY or paths.covers_all(folder):
        return tree
    prefix = f"{folder}/" if folder else ""
    if (names := paths.names(folder)) is not None:
        kept = {name: _kept(trees, trees.child(tree, name), paths, prefix + name) for name in names}
        return trees.edit(EMPTY, kept)
    memo = _memo(trees, paths)
    seen, selected = memo.get(folder, (EMPTY, EMPTY))
    if seen != tree:
        kept = {name: _kept(trees, new, paths, prefix + name) for name, _, new in trees.differing(seen, tree)}
        selected = replace(trees, selected, kept)
        memo[folder] = tree, selected
    return selected


def _kept(trees: Trees, entry: Entry | None, paths: PathSet, path: str) -> Entry | None:
    if entry is None:
        return None
    if not entry.is_folder:
        return entry if paths.covers(path) else None
    held = _select(trees, entry.id, paths, path) if paths.reaches(path) else EMPTY
    return Entry(stat.S_IFDIR, held) if held != EMPTY or paths.covers(path) else None


def replace(trees: Trees, tree: str, entries: Edits) -> str:
    """`tree` with exactly these entries under these names. Unlike `Trees.edit`, it drops what a folder held."""
    for name, new in entries.items() if tree != EMPTY else ():
        old = trees.child(tree, name)
        if old and old.is_folder and old != FOLDER and not (new and new.is_folder and new != FOLDER):
            return trees.edit(EMPTY, {**trees.listing(tree), **entries})
    return trees.edit(tree, entries) if entries else tree
