"""Reading, comparing and editing stored trees, at a cost that follows the paths involved.

Paths are relative, separated by `/`, and decoded with `os.fsdecode`. Folders are entries in their own right: an empty
one is kept until an edit removes it.
"""

import functools
import itertools
import operator
import os
import re
import stat
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .store import EMPTY, Entry, Store

FOLDER = Entry(stat.S_IFDIR, EMPTY)
"""Stands for any folder in a `Change` or an edit; what the folder holds is named separately."""

Edits = Mapping[str, Entry | None]

_RECORD = re.compile(rb"([0-7]+ ([^\0]+)\0.{20})", re.DOTALL)
_CACHED_RECORDS = 300_000
_TREE_WEIGHT = 16
"""What a cached tree costs beside its records, counted in records."""


class Change(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None

    @property
    def is_folder(self) -> bool:
        """Only a folder came or went."""
        return {self.old, self.new} == {FOLDER, None}


class ShapeError(Exception):
    """An edit needs `path` to be a file and a folder at once."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


@functools.lru_cache(maxsize=4096)
def _entry(record: bytes) -> Entry:
    return Entry(int(record[: record.index(b" ")], 8), record[-20:].hex())


def _git_order(item: tuple[str, bytes]) -> bytes:
    record = item[1]
    return record[6:-21] + b"/" if record.startswith(b"4") else record[7:-21]


def removed_files(changes: Iterable[Change]) -> list[tuple[str, str]]:
    """The path and id of each file that is deleted, or gives way to a folder."""
    return [(path, old.id) for path, old, new in changes if old and not old.is_folder and new in (None, FOLDER)]


class Trees:
    """The trees of one store. Safe to share between threads."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._cache: OrderedDict[str, dict[str, bytes]] = OrderedDict()
        self._cached = 0
        self._lock = threading.Lock()
        # Each stage of an attempt asks about the same few pairs.
        self._names_differing = functools.lru_cache(64)(self._find_differing)

    def _records(self, tree: str) -> dict[str, bytes]:
        """Name to git's own encoding of the entry, so that saving and comparing a wide folder stay in C."""
        try:
            self._cache.move_to_end(tree)
            return self._cache[tree]
        except KeyError:
            pass
        found = _RECORD.findall(self.store.read(tree))
        names = os.fsdecode(b"\0".join([name for _, name in found])).split("\0")
        self._remember(tree, records := dict(zip(names, [record for record, _ in found], strict=False)))
        return records

    def _remember(self, tree: str, records: dict[str, bytes]) -> None:
        with self._lock:
            if tree not in self._cache:
                self._cache[tree] = records
                self._cached += len(records) + _TREE_WEIGHT
            while self._cached > _CACHED_RECORDS and len(self._cache) > 16:
                self._cached -= len(self._cache.popitem(last=False)[1]) + _TREE_WEIGHT

    def listing(self, tree: str) -> dict[str, Entry]:
        return {name: _entry(record) for name, record in self._records(tree).items()}

    def width(self, tree: str) -> int:
        return len(self._records(tree))

    def child(self, tree: str, name: str) -> Entry | None:
        record = self._records(tree).get(name)
        return _entry(record) if record else None

    def entry(self, tree: str, path: str) -> Entry | None:
        """What is at `path`. A folder's entry has the id of its real tree."""
        found: Entry | None = Entry(stat.S_IFDIR, tree)
        for name in path.split("/"):
            if found is None or not found.is_folder:
                return None
            found = self.child(found.id, name)
        return found

    def walk(self, tree: str, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Every entry in git's order, each folder before what it holds."""
        for name, entry in self.listing(tree).items():
            yield prefix + name, entry
            if entry.is_folder:
                yield from self.walk(entry.id, f"{prefix}{name}/")

    def reachable(self, roots: Iterable[str]) -> set[str]:
        """The ids of the trees that are stored among `roots`, and of all that they hold."""
        found: set[str] = set()
        seen: set[bytes] = set()
        todo = [root for root in set(roots) if root in self.store]
        while todo:
            found.add(tree := todo.pop())
            new = set(self._records(tree).values()) - seen
            seen |= new
            for entry in map(_entry, new):
                todo.append(entry.id) if entry.is_folder else found.add(entry.id)
        return found

    def differing(self, before: str, after: str) -> list[tuple[str, Entry | None, Entry | None]]:
        """The names that differ between two folders, with both entries."""
        if before == after:
            return []
        names = self._names_differing(before, after)
        return [(name, self.child(before, name), self.child(after, name)) for name in names]

    def _find_differing(self, before: str, after: str) -> list[str]:
        old, new = self._records(before), self._records(after)
        if len(old) == len(new):
            # Usually the names are the same, and comparing side by side is several times faster.
            names = list(itertools.compress(old, map(operator.ne, old.values(), new.values())))
            if all(name in new for name in names):
                return sorted(name for name in names if old[name] != new[name])
        return sorted({name for name, _ in old.items() ^ new.items()})

    def diff(self, before: str, after: str, prefix: str = "") -> Iterator[Change]:
        """Changes in an order that a disk can follow: a folder comes before its contents, and goes after them."""
        for name, old, new in self.differing(before, after):
            path = prefix + name
            old_tree = old.id if old and old.is_folder else None
            new_tree = new.id if new and new.is_folder else None
            if new_tree and not old_tree:
                yield Change(path, old, FOLDER)
            if old_tree or new_tree:
                yield from self.diff(old_tree or EMPTY, new_tree or EMPTY, path + "/")
            if not new_tree:
                yield Change(path, FOLDER if old_tree else old, new)

    def edit(self, tree: str, edits: Edits, prefix: str = "") -> str:
        """The tree with `edits` made. Missing parents are created.

        `None` removes a file, or a folder that is empty once the other edits are made. `FOLDER` makes sure of a folder
        and keeps what it holds. Any other folder entry puts that whole tree there.
        """
        here: dict[str, Entry | None] = {}
        below: dict[str, dict[str, Entry | None]] = {}
        for path, entry in edits.items():
            name, slash, rest = path.partition("/")
            if slash:
                below.setdefault(name, {})[rest] = entry
            else:
                here[name] = entry
        records, reorder = self._records(tree).copy(), False
        for name in here.keys() | below.keys():
            old = self.child(tree, name)
            new = here.get(name, old)
            held = old.id if old and old.is_folder else EMPTY
            if new and new.is_folder and new.id != EMPTY:
                held = new.id
            if name in below:
                held = self.edit(held, below[name], f"{prefix}{name}/")
            if held != EMPTY:
                if new and not new.is_folder:
                    raise ShapeError(prefix + name)
                new = Entry(stat.S_IFDIR, held)
            elif new and new.is_folder:
                new = FOLDER
            if new is None:
                records.pop(name, None)
            else:
                reorder = reorder or old is None or old.is_folder != new.is_folder
                records[name] = b"%o %s\0%s" % (new.mode, os.fsencode(name), bytes.fromhex(new.id))
        if reorder:
            records = dict(sorted(records.items(), key=_git_order))
        result = self.store.put(b"".join(records.values()), b"tree")
        self._remember(result, records)
        return result
