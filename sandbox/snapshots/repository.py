"""The disposable `.git` of a snapshot: one commit that holds the snapshot, and nothing else."""

import bisect
import contextlib
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..checkout import overwrite
from ..files import remove
from ..store import EMPTY, Entry, object_id
from ..trees import Trees
from . import gitfiles
from .base import Base, link_large

OBJECTS = "/mea/git"
"""Where a sandbox sees the objects. They are read-only there, since some are hard links into the store."""

_CONFIG = b"""[core]
repositoryformatversion = 0
checkStat = minimal
trustctime = false
splitIndex = false
logAllRefUpdates = true
[user]
name = mea
email = mea@localhost
[gc]
auto = 0
[maintenance]
auto = false
"""
_FIXED = {
    "HEAD": b"ref: refs/heads/main\n",
    "config": _CONFIG,
    "objects/info/alternates": OBJECTS.encode() + b"\n",
    # The commit holds working bytes, so no attribute may convert them again.
    "info/attributes": b"* -text -filter -ident -working-tree-encoding\n",
    "info/exclude": b"__pycache__/\n",
}
_COMMIT = "/"
_YOUNG_BYTES, _YOUNG_OBJECTS = 128 << 10, 96


class _Young(NamedTuple):
    kind: bytes
    data: bytes
    packed: bytes


class Repository:
    """Follows a slot from tree to tree, holding only what the tree adds to the base."""

    def __init__(self, trees: Trees, base: Base, objects: Path) -> None:
        self.objects = str(objects)
        self._trees, self._base = trees, base
        self._tree = base.tree
        self._names: list[bytes] = [] if base.is_split else base.paths.copy()
        self._entries: list[bytes] = [] if base.is_split else base.index_entries.copy()
        self._deleted = 0
        self._held: dict[str, str] = {}
        self._users: Counter[str] = Counter()
        self._touched: dict[str, bytes] = {}
        self._loose: set[str] = set()
        self._young: dict[str, _Young] = {}
        self._young_bytes = 0
        self._pack: str | None = None
        shutil.copytree(base.objects, objects, copy_function=os.link)
        for path in base.ages.apart:  # The base's index has the stamp for them, which git would take for a change.
            self._stage(path, entry := base.entry(path), entry)

    def create(self, git: str) -> None:
        """Make the `.git` folder, less what `move` writes."""
        for name in ("objects/info", "refs/heads", "info"):
            os.makedirs(f"{git}/{name}")
        for name, data in _FIXED.items():
            overwrite(f"{git}/{name}", data)
        os.symlink(f"{OBJECTS}/sharedindex", f"{git}/sharedindex.{self._base.shared_index}")

    def move(self, git: str, tree: str) -> None:
        self._follow(self._tree, tree, self._base.tree, "")
        self._tree = tree
        commit = gitfiles.commit(tree, self._base.stamp)
        head = object_id(b"commit", commit)
        self._hold(_COMMIT, head, b"commit")
        self._write_objects(commit)
        overwrite(f"{git}/refs/heads/main", head.encode() + b"\n")
        link = gitfiles.link(self._base.shared_index, self._deleted) if self._base.is_split else b""
        overwrite(f"{git}/index", gitfiles.index(self._entries, link))

    def _follow(self, before: str, after: str, base: str, prefix: str) -> None:
        if before == after:
            return
        self._hold(prefix, None if after in (base, EMPTY) else after, b"tree")
        for name, old, new in self._trees.differing(before, after):
            original = self._trees.child(base, name)
            self._follow(_tree_of(old), _tree_of(new), _tree_of(original), f"{prefix}{name}/")
            if _file_of(old) != _file_of(new):
                self._stage(prefix + name, _file_of(new), _file_of(original))

    def _stage(self, path: str, new: Entry | None, original: Entry | None) -> None:
        name = os.fsencode(path)
        is_shared = self._base.is_split and new == original and path not in self._base.ages.apart
        if original and self._base.is_split:
            bit = 1 << bisect.bisect_left(self._base.paths, name)
            self._deleted = self._deleted & ~bit if is_shared else self._deleted | bit
        place = slice(bisect.bisect_left(self._names, name), bisect.bisect_right(self._names, name))
        if new and not is_shared:
            entry = gitfiles.index_entry(name, new, self._trees.store.size(new.id), self._base.mtime(path, new))
            self._names[place], self._entries[place] = [name], [entry]
        else:
            del self._names[place], self._entries[place]
        self._hold(path, new.id if new and new != original else None, b"blob")

    def _hold(self, key: str, oid: str | None, kind: bytes) -> None:
        """Keep `oid` for `key`, in place of what was kept for it."""
        if previous := self._held.pop(key, None):
            self._users[previous] -= 1
            self._touched.setdefault(previous, kind)
        if oid:
            self._held[key] = oid
            self._users[oid] += 1
            self._touched[oid] = kind

    def _write_objects(self, commit: bytes) -> None:
        """What nothing holds is removed, so no other contract's branch stays readable.

        Making and deleting files is most of the cost of a move, and most objects are soon replaced. So the newest share
        one pack that is written over, and only those that outlast it get a file each.
        """
        touched, self._touched = self._touched, {}
        for oid, kind in touched.items():
            if not self._users[oid]:
                del self._users[oid]
                self._drop(oid)
            elif oid not in self._young and oid not in self._loose:
                self._add(oid, kind, commit if kind == b"commit" else self._trees.store.small(oid))
        pack, index = gitfiles.pack({oid: young.packed for oid, young in self._young.items()})
        # Named as git would, since other readers of repositories go by that.
        previous, self._pack = self._pack, f"{self.objects}/pack/pack-{pack[-20:].hex()}"
        for suffix, data in (".pack", pack), (".idx", index):
            if previous:
                os.rename(previous + suffix, self._pack + suffix)
            overwrite(self._pack + suffix, data)

    def _drop(self, oid: str) -> None:
        if young := self._young.pop(oid, None):
            self._young_bytes -= len(young.packed)
        elif oid in self._loose or not os.path.exists(f"{self._base.objects}/{oid[:2]}/{oid[2:]}"):
            self._loose.discard(oid)
            remove(self._path(oid))

    def _add(self, oid: str, kind: bytes, data: bytes | None) -> None:
        if data is None:
            link_large(self._trees, Path(self.objects), oid)
            return
        self._young[oid] = _Young(kind, data, packed := gitfiles.packed(kind, data))
        self._young_bytes += len(packed)
        while self._young_bytes > _YOUNG_BYTES or len(self._young) > _YOUNG_OBJECTS:
            oldest = self._young[oid := next(iter(self._young))]
            self._drop(oid)
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(self._path(oid)))
            overwrite(self._path(oid), gitfiles.loose(oldest.kind, oldest.data))
            self._loose.add(oid)

    def _path(self, oid: str) -> str:
        return f"{self.objects}/{oid[:2]}/{oid[2:]}"


def _tree_of(entry: Entry | None) -> str:
    return entry.id if entry and entry.is_folder else EMPTY


def _file_of(entry: Entry | None) -> Entry | None:
    return None if entry and entry.is_folder else entry
