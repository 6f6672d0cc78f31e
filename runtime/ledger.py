"""The ledger of a run: an append-only, hash-chained log of events in SQLite, with a checkpoint of their fold."""

import contextlib
import hashlib
import json
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import msgspec

from ..sandbox.files import fsync
from .errors import MeaError
from .events import AnyEvent, AttemptEvent, Data, Line
from .fold import IllegalMoveError, fold
from .state import Attempt, Record, State, Task

FORMAT = 1
GROUP_SECONDS = 0.05
"""Events are synced in groups, at most this long after they happen, and nobody is told of one before that."""

_SCHEMA = f"""
PRAGMA synchronous=OFF; PRAGMA journal_mode=WAL; BEGIN;
CREATE TABLE events (seq INTEGER PRIMARY KEY, id TEXT NOT NULL, line BLOB NOT NULL, hash BLOB NOT NULL);
CREATE TABLE tip (seq INTEGER NOT NULL);
INSERT INTO tip VALUES (0);
CREATE TABLE logs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE checkpoint (seq INTEGER NOT NULL, seal BLOB NOT NULL, state BLOB NOT NULL);
PRAGMA user_version={FORMAT}; COMMIT
"""
_CHECKPOINT_EVENTS = 2000
_STATE_SHAPE = hashlib.sha256(
    repr([kind.__struct_fields__ for kind in (State, Record, Attempt, Task)]).encode()
).digest()
"""Part of a checkpoint's seal, so that one from a mea whose state had other fields is rebuilt."""

D = TypeVar("D", bound=Data)


def encode(value: object) -> bytes:
    """msgspec is several times faster, but only the standard library carries file names that are not valid Unicode."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value)).encode()


def decode(data: bytes, kind: type[D]) -> D:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), kind)


class DamagedLedgerError(MeaError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"The ledger {path} is damaged: {fault}. Restore it from a backup, or start a new run.")


def _chain(previous: bytes, data: bytes) -> bytes:
    (chained := hashlib.sha256(previous)).update(data)  # A checkpoint is too large to copy.
    return chained.digest()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view, even while a driver writes."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=60)) as db:
            db.execute("BEGIN")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise MeaError(f"{path} was written by a later mea (format {version}). Upgrade mea to open it.")
            yield db
    except sqlite3.DatabaseError as error:
        raise DamagedLedgerError(path, str(error)) from None


def replay(path: Path) -> tuple[State, int, bytes]:
    """The state, with the number and hash of the last event. A checkpoint saves folding, never checking the chain."""
    with _reading(path) as db:
        at, seal, saved = db.execute("SELECT seq, seal, state FROM checkpoint").fetchone() or (0, b"", b"")
        rows = db.execute("SELECT seq, CAST(line AS BLOB), hash FROM events ORDER BY seq").fetchall()
        (tip,) = db.execute("SELECT max(seq) FROM tip").fetchone()
    state, folded, last = None, 0, b""
    for expected, (seq, data, stored) in enumerate(rows, 1):
        if seq != expected:
            raise DamagedLedgerError(path, f"event {expected} is missing")
        if (last := _chain(last, data)) != stored:
            raise DamagedLedgerError(path, f"event {seq} was changed or is out of order")
        if seq == at and isinstance(saved, bytes) and seal == _chain(last + _STATE_SHAPE, saved):
            with contextlib.suppress(ValueError):
                state, folded = decode(saved, State), seq
    for seq, data, _ in rows[folded:]:
        try:
            state = fold(state, decode(data, Line))
        except (IllegalMoveError, ValueError) as error:
            raise DamagedLedgerError(path, f"event {seq} is not valid ({error})") from None
    if state is None or len(rows) != tip:
        raise DamagedLedgerError(path, f"event {len(rows) + 1} is missing")
    return state, len(rows), last


def read_state(path: Path) -> State:
    return replay(path)[0]


def read_encoded(path: Path, after: int, most: int) -> list[tuple[int, bytes]]:
    """The stored JSON of the events after the one numbered `after`, with their numbers."""
    with _reading(path) as db:
        query = "SELECT seq, CAST(line AS BLOB) FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
        return db.execute(query, (after, most)).fetchall()


def read_logs(path: Path, logs: Collection[str]) -> Iterator[tuple[str, bytes]]:
    if logs:
        with _reading(path) as db:
            for log in logs:
                row = db.execute("SELECT data FROM logs WHERE digest = ?", (log,)).fetchone()
                yield log, row[0] if row else b"(this log was erased)\n"


def read_log(path: Path, log: str | None) -> bytes:
    return dict(read_logs(path, [log]))[log] if log else b""


def erase_logs(path: Path) -> None:
    """Remove all output, prompts and trajectories. The events hold only their digests, so the chain still verifies."""
    with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
        db.executescript("PRAGMA secure_delete=ON; DELETE FROM logs; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


class Ledger:
    """The one writer. `record` folds at once, and a thread commits in groups.

    `prepare` runs before each commit, to make durable the trees that the events name. `on_commit` runs after it.
    """

    state: State

    def __init__(self, path: Path, prepare: Callable[[], None], on_commit: Callable[[list[Line]], None]) -> None:
        self.path = path
        self._prepare, self._on_commit = prepare, on_commit
        self._ids: set[str] = set()
        self._seq, self._hash = 0, b""
        self._rows: list[tuple[int, str, bytes, bytes]] = []
        self._lines: list[Line] = []
        self._logs: dict[str, bytes] = {}
        self._committing: dict[str, bytes] = {}
        self._waiting: list[Future[None]] = []
        self._error: BaseException | None = None
        self._closing = False
        self._wake = threading.Condition()
        if path.exists():
            self.state, self._seq, self._hash = replay(path)
        self._checkpoint: tuple[int, bytes, bytes] | None = None
        self._checkpoint_seq = self._seq
        self._db: sqlite3.Connection | None = None
        self._thread = threading.Thread(target=self._commit_groups, name="mea-ledger", daemon=True)
        self._thread.start()

    def record(self, event: AnyEvent, at: float | None = None) -> None:
        """Raises `IllegalMoveError` for an event that is late or unfounded. A repeated one is ignored."""
        if self._error:
            raise self._error
        state = self.state if self._seq else None
        # After a resume or an amendment, the same thing may really happen again.
        event_id = digest(b"%d.%d%s" % (state.session if state else 1, state.goal if state else 1, encode(event)))
        if event_id in self._ids:
            return
        record = state.contracts.get(event.contract) if state and isinstance(event, AttemptEvent) else None
        parent = (record and record.last_event) or (state.last_event if state else None)
        line = Line(id=event_id, parent=parent, role=event.role, at=at or time.time(), event=event)
        data = encode(line)
        if event.role == "user":
            decode(data, Line)  # A caller's value of the wrong type would leave the whole ledger unreadable.
        self.state = fold(state, line)
        self._ids.add(event_id)
        self._seq, self._hash = self._seq + 1, _chain(self._hash, data)
        with self._wake:
            self._rows.append((self._seq, event_id, data, self._hash))
            self._lines.append(line)
            if len(self._rows) == 1:
                self._wake.notify()
            # The gaps grow with the run, so that all checkpoints together cost a few times the last.
            if self._seq - self._checkpoint_seq > max(_CHECKPOINT_EVENTS, self._seq // 4):
                self._take_checkpoint()

    def _take_checkpoint(self) -> None:
        saved = encode(self.state)
        self._checkpoint_seq, self._checkpoint = self._seq, (self._seq, _chain(self._hash + _STATE_SHAPE, saved), saved)

    def together(self) -> contextlib.AbstractContextManager[object]:
        """Events that are recorded within this block are committed all or none."""
        return self._wake

    def keep(self, output: bytes) -> str | None:
        """Store a command's output, and return the name for events to know it by."""
        if not output:
            return None
        name = digest(output)
        with self._wake:
            self._logs[name] = output
        return name

    def output(self, log: str | None) -> bytes:
        if log is None:
            return b""
        with self._wake:
            held = self._logs.get(log) or self._committing.get(log)
        return held or read_log(self.path, log)

    def synced(self) -> Future[None]:
        """Done once all that is recorded so far would outlive a power cut."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        with self._wake:
            self._waiting.append(future)
            self._wake.notify()
        return future

    def _commit_groups(self) -> None:
        closing = False
        while not closing:
            with self._wake:
                self._wake.wait_for(lambda: self._rows or self._waiting or self._closing)
                self._wake.wait_for(lambda: self._waiting or self._closing, GROUP_SECONDS)
                rows, lines, logs, waiting, closing = self._rows, self._lines, self._logs, self._waiting, self._closing
                self._rows, self._lines, self._logs, self._waiting = [], [], {}, []
                self._committing, checkpoint, self._checkpoint = logs, self._checkpoint, None
            try:
                if (rows or logs or checkpoint) and not self._error:
                    self._commit(rows, logs, checkpoint)
                    self._on_commit(lines)
            except (OSError, sqlite3.Error) as error:
                self._error = MeaError(f"Can't write to {self.path.parent}: {error}. Fix that, then `mea resume`.")
            for future in waiting:
                future.set_exception(self._error) if self._error else future.set_result(None)

    def _commit(
        self, rows: list[tuple[int, str, bytes, bytes]], logs: dict[str, bytes], checkpoint: tuple | None
    ) -> None:
        self._prepare()
        if self._db is None:
            self._db = self._connect(rows)
        with self._db as db:
            db.executemany("INSERT OR IGNORE INTO logs VALUES (?, ?)", logs.items())
            _append(db, rows)
            if checkpoint:
                db.execute("DELETE FROM checkpoint")
                seq, seal, saved = checkpoint
                row = db.execute("INSERT INTO checkpoint VALUES (?, ?, zeroblob(?))", (seq, seal, len(saved))).lastrowid
                with db.blobopen("checkpoint", "state", row or 0) as blob:  # As a parameter it would be copied twice.
                    blob.write(saved)

    def _connect(self, first: list[tuple[int, str, bytes, bytes]]) -> sqlite3.Connection:
        """A new ledger takes its name only once it holds its first events, so no reader finds half a run."""
        if not self.path.exists():
            draft = self.path.with_suffix(".new")
            draft.unlink(missing_ok=True)
            with contextlib.closing(sqlite3.connect(draft)) as db:
                db.executescript(_SCHEMA)
                with db:
                    _append(db, first)
            first.clear()
            fsync(draft)
            draft.rename(self.path)
            fsync(self.path.parent)
            fsync(self.path.parent.parent)
        db = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        db.execute("PRAGMA synchronous=FULL")
        return db

    def close(self) -> None:
        with self._wake:
            if self._seq > self._checkpoint_seq:
                self._take_checkpoint()
            self._closing = True
            self._wake.notify()
        self._thread.join()
        if self._db:
            self._db.close()


def _append(db: sqlite3.Connection, rows: list[tuple[int, str, bytes, bytes]]) -> None:
    if rows:
        db.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)
        db.execute("UPDATE tip SET seq = ?", (rows[-1][0],))
