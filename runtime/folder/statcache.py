"""Turning a folder's files into a stored tree, reading only those whose `lstat` changed since the last scan."""

import contextlib
import errno
import marshal
import os
import stat
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...sandbox.store import EMPTY, LARGE, Entry, ResizedError
from ...sandbox.trees import Trees
from ..errors import MeaError
from ..selection import replace

Stamp = tuple[int, int, int, int, int]
"""A file's mode, size, mtime, ctime and inode."""
_Folder = tuple[dict[str, Stamp | None], dict[str, str], str]
"""A folder's stamps (None where one can't be trusted), the trees of its subfolders, and its own tree."""

_HEADER = b"mea stat cache 1\n"
_SECOND = 1_000_000_000
_TRIES = 5
_REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)


def stamp(st: os.stat_result) -> Stamp:
    return st.st_mode, st.st_size, st.st_mtime_ns, st.st_ctime_ns, st.st_ino


def is_storable(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def is_racy(ctime: int, started: int) -> bool:
    """Whether the file could change again within the same tick of its file system's clock."""
    return ctime > started - (_SECOND // 20 if ctime % _SECOND else 3 * _SECOND)


class StatCache:
    def __init__(self, file: Path, trees: Trees) -> None:
        self._file = file
        self._trees = trees
        self._known: dict[str, _Folder] = {}
        self._seen: dict[str, _Folder] = {}
        self._changed = False
        self._started = 0

    def begin(self) -> None:
        """Call before the first `lstat` of a scan."""
        self._known = self._known or self._load()
        self._seen, self._changed, self._started = {}, False, time.time_ns()

    def folders(self) -> Iterator[str]:
        """The keys of the last scan that are plain paths."""
        return (key for key in self._known if "\0" not in key)

    def tree(self, key: str, folder: str, files: Mapping[str, Stamp], subtrees: dict[str, str]) -> str:
        """The tree of `files`, which lie in `folder` (ending in `/`), and `subtrees`. `key` names it across scans."""
        known = self._known.get(key)
        if known is None or not self._is_stored(known):
            known = ({}, {}, EMPTY)
        if known[0] != files or known[1] != subtrees:
            known = self._rebuild(known, folder, files, subtrees)
            self._changed = True
        self._seen[key] = known
        return known[2]

    def _is_stored(self, known: _Folder) -> bool:
        """Small files are committed no later than their tree, but large ones are kept apart."""
        stamps, _, tree = known
        store = self._trees.store
        if tree not in store:
            return False
        large = [(self._trees.child(tree, name), old[1]) for name, old in stamps.items() if old and old[1] > LARGE]
        return all(entry and store.has_large(entry.id, size) for entry, size in large)

    def _rebuild(self, known: _Folder, folder: str, files: Mapping[str, Stamp], subtrees: dict[str, str]) -> _Folder:
        old_stamps, old_subtrees, tree = known
        entries: dict[str, Entry | None] = dict.fromkeys((old_stamps.keys() - files) | (old_subtrees.keys() - subtrees))
        entries |= {name: Entry(stat.S_IFDIR, new) for name, new in subtrees.items() if old_subtrees.get(name) != new}
        stamps: dict[str, Stamp | None] = dict(files)
        for name, new in files.items():
            if old_stamps.get(name) != new:
                entries[name], stamps[name] = self._read(folder + name, new)
        return stamps, subtrees, replace(self._trees, tree, entries)

    def _read(self, path: str, before: Stamp) -> tuple[Entry | None, Stamp | None]:
        """Store a file as it was at one moment. No entry if it is gone."""
        entry = None
        for tried in range(_TRIES):
            try:
                if tried and not is_storable((before := stamp(os.lstat(path)))[0]):
                    return None, None
                entry = self._trees.store.put_path(path, before[0], before[1], familiar=True)
                if stamp(os.lstat(path)) == before:
                    return entry, None if is_racy(before[3], self._started) else before
            except OSError as error:
                if not isinstance(error, ResizedError) and error.errno not in _REPLACED:
                    raise
                if not os.path.lexists(path):
                    return None, None
        if entry is None:
            raise MeaError(f"{path} keeps changing while mea reads it. Stop what writes it, or add it to .gitignore.")
        return entry, None

    def _load(self) -> dict[str, _Folder]:
        with contextlib.suppress(OSError, ValueError, EOFError):
            data = self._file.read_bytes()
            body = data[len(_HEADER) + 4 :]
            if data.startswith(_sealed(body)):
                return marshal.loads(body)
        return {}

    def save(self) -> None:
        """End a scan. The checksum makes a torn or concurrent write a mere miss, so the file needs no lock or sync."""
        self._trees.store.flush()
        changed = self._changed or len(self._seen) != len(self._known)
        self._known = self._seen
        if changed:
            body = marshal.dumps(self._known)
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_bytes(_sealed(body) + body)


def _sealed(body: bytes) -> bytes:
    return _HEADER + zlib.crc32(body).to_bytes(4)
