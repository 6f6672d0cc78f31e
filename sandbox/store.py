"""A content-addressed store of files and folders, with git's object ids.

Small objects are rows in SQLite, so an import is one transaction and one sync makes everything before it durable.
Large files are loose git objects, which stream in and out and which a snapshot's git can link to.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import sqlite3
import stat
import tempfile
import threading
import zlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .files import fsync, locked

FORMAT = 1
LARGE = 1 << 20
"""Files above this many bytes are never held whole in memory."""
_CHUNK = 128 << 10
"""With larger pieces, zlib spends most of its time on fresh memory."""
_PENDING_LIMIT = 4 << 20
_RECENT_LIMIT = 32 << 20
_QUERY_IDS = 64


class StoreError(Exception):
    """The store is damaged, or was written by a later mea."""


class Entry(NamedTuple):
    """A file (with its permission bits), a symbolic link or a folder."""

    mode: int
    id: str

    @property
    def is_folder(self) -> bool:
        return self.mode == stat.S_IFDIR

    @property
    def is_link(self) -> bool:
        return self.mode == stat.S_IFLNK


def object_id(kind: bytes, data: bytes) -> str:
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(data), data)).hexdigest()


def file_id(descriptor: int, size: int) -> str:
    """The id that an open file of `size` bytes would have."""
    digest = hashlib.sha1(b"blob %d\0" % size)
    while chunk := os.read(descriptor, min(size + 1, _CHUNK)):
        digest.update(chunk)
    return digest.hexdigest()


def file_mode(st_mode: int) -> int:
    """The mode that is recorded for a regular file: no set-id bits, and always readable by its owner."""
    return stat.S_IFREG | st_mode & 0o777 | stat.S_IRUSR


EMPTY = object_id(b"tree", b"")


class Store:
    """Safe to share between threads. Other processes see new objects after `flush`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._large = folder / "large"
        self._large.mkdir(parents=True, exist_ok=True)
        self._lock = threading.RLock()
        self._pending: dict[str, bytes] = {EMPTY: b""}
        self._pending_bytes = 0
        # What an import has just flushed is read again at once, for the base.
        self._recent: dict[str, bytes] = {}
        self._room = _RECENT_LIMIT
        self._unsynced: list[Path] = []
        self._folded = 0
        self._use = (folder / "users.lock").open("a")
        fcntl.flock(self._use, fcntl.LOCK_SH)
        self._db = sqlite3.connect(folder / "objects.db", timeout=600, check_same_thread=False)
        with locked(folder / "objects.lock"):
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise StoreError(f"{folder} was written by a later mea (format {version}). Upgrade mea to open it.")
            if not version:
                self._db.executescript(
                    "PRAGMA synchronous=OFF; PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL;"
                    "CREATE TABLE IF NOT EXISTS objects (id TEXT PRIMARY KEY, data BLOB NOT NULL);"
                    f"PRAGMA user_version={FORMAT}"
                )
        self._db.executescript("PRAGMA synchronous=NORMAL; PRAGMA wal_autocheckpoint=16000")

    def put(self, data: bytes, kind: bytes = b"blob") -> str:
        if kind == b"blob" and len(data) > LARGE:
            return self.put_large(len(data), [data])
        oid = object_id(kind, data)
        self.put_known(oid, data)
        return oid

    def put_known(self, oid: str, data: bytes) -> None:
        """Add a small object, or any tree, under the id that another store gave it."""
        with self._lock:
            self._pending[oid] = data
            self._pending_bytes += len(data)
            if self._pending_bytes > _PENDING_LIMIT:
                self.flush()

    def put_path(self, path: str, mode: int, size: int, *, familiar: bool = False) -> Entry:
        """Add a regular file or a link, given what `lstat` said of it. A link is never followed.

        A `familiar` one may well be here already, and finding that out takes a quarter of the time of storing it.
        """
        if stat.S_ISLNK(mode):
            return Entry(stat.S_IFLNK, self.put(os.fsencode(os.readlink(path))))
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if size > LARGE:
                if not (familiar and self._adopt(oid := file_id(descriptor, size), size)):
                    os.lseek(descriptor, 0, os.SEEK_SET)
                    oid = self.put_large(size, iter(lambda: os.read(descriptor, _CHUNK), b""))
            elif len(data := os.read(descriptor, size + 1)) == size:
                oid = self.put(data)
            else:
                raise ResizedError("the file changed while it was being read")
        finally:
            os.close(descriptor)
        return Entry(file_mode(mode), oid)

    def put_large(self, size: int, chunks: Iterable[bytes]) -> str:
        """Add a file of `size` bytes. Raises `ResizedError` if the chunks add up to anything else."""
        header, expected = b"blob %d\0" % size, size
        digest, deflate = hashlib.sha1(header), zlib.compressobj(0)
        with tempfile.NamedTemporaryFile(dir=self._large, prefix="tmp") as out:
            out.write(deflate.compress(header))
            for chunk in chunks:
                size -= len(chunk)
                digest.update(chunk)
                out.write(deflate.compress(chunk))
            if size:
                raise ResizedError("the file changed while it was being read")
            out.write(deflate.flush())
            out.flush()
            while not self._adopt(oid := digest.hexdigest(), expected):
                try:
                    os.link(out.name, self.large_path(oid))
                except FileExistsError:
                    if not self.has_large(oid, expected):
                        self.large_path(oid).unlink(missing_ok=True)
        return oid

    def has_large(self, oid: str, size: int) -> bool:
        """One that a power cut has cut short doesn't count."""
        try:
            return self.large_path(oid).stat().st_size >= size
        except FileNotFoundError:
            return False

    def _adopt(self, oid: str, size: int) -> bool:
        """Whether a large file is here. If so, the next sync covers it, whoever wrote it."""
        if found := self.has_large(oid, size):
            with self._lock:
                self._unsynced.append(self.large_path(oid))
        return found

    def small(self, oid: str) -> bytes | None:
        """A tree or a small file; None for a large file or an unknown id."""
        with self._lock:
            if (data := self._pending.get(oid)) is not None:
                return data
            row = self._db.execute("SELECT data FROM objects WHERE id = ?", (oid,)).fetchone()
        return row[0] if row else None

    def with_bytes(self, entries: Iterable[tuple[str, Entry]]) -> Iterator[tuple[str, Entry, bytes | None]]:
        """Each named entry with what `small` gives for it, in far fewer queries."""
        entries = iter(entries)
        while batch := list(itertools.islice(entries, _QUERY_IDS)):
            found = self._recent
            if not all(entry.id in found for _, entry in batch):
                query = f"SELECT id, data FROM objects WHERE id IN ({','.join('?' * len(batch))})"
                with self._lock:
                    found = dict(self._db.execute(query, [entry.id for _, entry in batch]))
            for name, entry in batch:
                yield name, entry, found.get(entry.id) or self.small(entry.id)

    def large_path(self, oid: str) -> Path:
        return self._large / oid

    def __contains__(self, oid: str) -> bool:
        return self.small(oid) is not None or self.large_path(oid).exists()

    def chunks(self, oid: str) -> Iterator[bytes]:
        if (data := self.small(oid)) is not None:
            yield data
            return
        pieces = self._inflate(oid)
        yield next(pieces).partition(b"\0")[2]
        yield from pieces

    def read(self, oid: str) -> bytes:
        return b"".join(self.chunks(oid))

    def size(self, oid: str) -> int:
        if (data := self.small(oid)) is not None:
            return len(data)
        return int(next(self._inflate(oid)).partition(b"\0")[0].split()[1])

    def _inflate(self, oid: str) -> Iterator[bytes]:
        inflate = zlib.decompressobj()
        with contextlib.suppress(FileNotFoundError, zlib.error), self.large_path(oid).open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield inflate.decompress(chunk)
        if not inflate.eof:
            raise StoreError(f"object {oid} is missing from {self.folder}, or damaged")

    def flush(self) -> None:
        """Commit what was added, so that it outlives this process."""
        with self._lock:
            if self._pending:
                with self._db:
                    self._db.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?)", self._pending.items())
                self._room -= self._pending_bytes
                if self._room > 0:
                    self._recent |= self._pending
                self._pending, self._pending_bytes = {}, 0

    def sync(self) -> None:
        """Make what was added outlive a power cut."""
        with self._lock:
            self.flush()
            large, self._unsynced = self._unsynced, []
            self._recent, self._room = {}, 0
        log = self.folder / "objects.db-wal"
        # SQLite syncs when it checkpoints, so all that is still unsynced is in its log.
        for path in [*large, self._large, log] if large else [log]:
            fsync(path)
        # After an import, so that closing need not wait for this.
        if log.stat().st_size > self._folded + _PENDING_LIMIT:
            self._folded = log.stat().st_size
            with (
                contextlib.closing(sqlite3.connect(self.folder / "objects.db", timeout=0)) as db,
                contextlib.suppress(sqlite3.OperationalError),
            ):
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        with self._lock, self._use, contextlib.closing(self._db):
            self.flush()

    def claim(self) -> bool:
        """Become the store's only user until it is closed, if there is no other now. If there is, close it."""
        try:
            fcntl.flock(self._use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def sweep(self, keep: Container[str]) -> None:
        """Remove every other object. Call `claim` first."""
        self.flush()
        with self._db:
            dead = [row for row in self._db.execute("SELECT id FROM objects") if row[0] not in keep]
            self._db.executemany("DELETE FROM objects WHERE id = ?", dead)
        self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
        for path in self._large.iterdir():
            if path.name not in keep:
                path.unlink()


class ResizedError(OSError):
    """A file grew or shrank while it was being added."""
