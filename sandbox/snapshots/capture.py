"""Reading what a command changed, once all its processes are dead. No link is followed."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..store import EMPTY, Entry, file_id, file_mode, object_id
from ..trees import FOLDER, Trees, removed_files
from .spares import Spares

Skip = Callable[[str, bool], bool]
"""Given a new path and whether it is a folder, says whether to leave it out."""

MAX_DEPTH = 128

_BACKUPS = (".bak", ".orig", "~")


class CaptureError(Exception):
    """The command left something that can't be part of a tree."""


@dataclass(slots=True)
class Capture:
    tree: str
    dropped: list[str] = field(default_factory=list)
    """New paths that were left out: what `skip` refused, and pipes and sockets."""


def capture(trees: Trees, tree: str, folder: str, touched: Iterable[str], skip: Skip, spares: Spares) -> Capture:
    """`tree`, with all at and below each touched path taken from `folder`."""
    edits: dict[str, Entry | None] = {}
    dropped: list[str] = []

    def compare(path: str, old: Entry | None) -> None:
        full = f"{folder}/{path}"
        st = kept(full, path, old, skip, dropped)
        old_tree = old.id if old and old.is_folder else None
        if st and stat.S_ISDIR(st.st_mode):
            if path.count("/") >= MAX_DEPTH:
                raise CaptureError(f"{path[:60]}... nests folders more than {MAX_DEPTH} deep")
            if not old_tree:
                edits[path] = FOLDER
            known = trees.listing(old_tree or EMPTY)
            for name in sorted(known.keys() | set(os.listdir(full))):
                compare(f"{path}/{name}", known.get(name))
            return
        new = trees.store.put_path(full, st.st_mode, st.st_size) if st else None
        if new and st:
            spares.keep(full, new, st)
        if new != old:
            edits[path] = new
            edits.update((inner, None) for inner, _ in trees.walk(old_tree or EMPTY, path + "/"))

    for path in touched:
        compare(path, trees.entry(tree, path))
    return Capture(trees.edit(tree, edits) if edits else tree, dropped)


def with_moved(trees: Trees, tree: str, found: Capture, folder: str, stamp: int, refuse: Skip) -> Capture:
    """A capture of `tree`, with the files that it lacks only because they were moved to a dropped path.

    Such a file has the content of one that is gone, and still has a time from around the base's `stamp`. So may a
    backup or a build's copy. Where it could be either, it is kept.
    """
    changes = [change for change in trees.diff(tree, found.tree) if not change.is_folder]
    removed = removed_files(changes)
    came = Counter(new.id for _, _, new in changes if new and not new.is_folder)
    gone = Counter(oid for _, oid in removed) - came
    if not gone:
        return found
    names, moved = {os.path.basename(path) for path, _ in removed}, {}
    displaced = {old.id for _, old, _ in changes if old}

    def is_moved(path: str, entry: Entry) -> bool:
        # One empty file is like any other, and a file that was edited and then renamed leaves only its backup.
        doubtful = not trees.store.size(entry.id) or (came and path.endswith(_BACKUPS))
        return not doubtful or os.path.basename(path) in names

    def rest(paths: list[str], *, is_listing: bool) -> list[str]:
        """The topmost paths that stay dropped."""
        left, aged = [], {}
        for path in paths:
            full, before = f"{folder}/{path}", len(moved)
            if not (st := kept(full, path, None, refuse, [])) or path.count("/") >= MAX_DEPTH:
                left.append(path)
            elif stat.S_ISDIR(st.st_mode):
                inner = rest([f"{path}/{name}" for name in sorted(os.listdir(full))], is_listing=True)
                left += inner if len(moved) > before else [path]
            elif abs(st.st_mtime - stamp) <= 2:
                aged[path] = _entry_of(full, st)
            else:
                left.append(path)
        # A folder in which most are copies of files that are still in place was filled by a build.
        if not is_listing or 2 * sum(entry.id in displaced for entry in aged.values()) >= len(aged):
            moved.update((path, entry) for path, entry in aged.items() if entry.id in gone and is_moved(path, entry))
        return left + [path for path in aged if path not in moved]

    dropped = rest(found.dropped, is_listing=False)
    return Capture(trees.edit(found.tree, moved), dropped)


def _entry_of(path: str, st: os.stat_result) -> Entry:
    """Without storing it."""
    if stat.S_ISLNK(st.st_mode):
        return Entry(stat.S_IFLNK, object_id(b"blob", os.fsencode(os.readlink(path))))
    with open(path, "rb", buffering=0) as file:
        return Entry(file_mode(st.st_mode), file_id(file.fileno(), st.st_size))


def kept(full: str, path: str, old: Entry | None, skip: Skip, dropped: list[str]) -> os.stat_result | None:
    """The status of what is at a path, made readable, or None if the tree gets nothing there."""
    try:
        st = os.lstat(full)
    except FileNotFoundError:
        return None
    kind = stat.S_IFMT(st.st_mode)
    if kind == stat.S_IFCHR or path.rpartition("/")[2].lower() == ".git":
        return None
    if kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK) or (not old and skip(path, kind == stat.S_IFDIR)):
        dropped.append(path)
        return None
    open_up(full, st)
    return st


def open_up(path: str, st: os.stat_result) -> None:
    """Give the owner what it takes to read a file or empty a folder."""
    needed = stat.S_IRWXU if stat.S_ISDIR(st.st_mode) else stat.S_IRUSR
    if st.st_mode & needed != needed:
        os.chmod(path, stat.S_IMODE(st.st_mode) | needed)
