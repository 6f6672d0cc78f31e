"""What the service has promised to do, on disk, so that it outlives the service."""

import json
import os
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..home import RunFolder, is_locked

KEY_SECONDS = 7 * 86400

_SCHEMA = """
PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;
CREATE TABLE IF NOT EXISTS orders (name TEXT UNIQUE NOT NULL, folder BLOB NOT NULL, about TEXT NOT NULL, work TEXT);
CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY, request TEXT NOT NULL, answer TEXT NOT NULL, at REAL NOT NULL);
"""


@dataclass
class Order:
    """To start a run, or to go on with one."""

    folder: RunFolder
    title: str = ""
    name: str = field(default_factory=lambda: os.urandom(8).hex())
    placed: float = field(default_factory=time.time)
    launches: int = 0
    session: int = 0
    """The run's session when the order was first launched. A later one shows that the order has taken effect."""
    ended: float | None = None
    error: str | None = None
    cancelled: bool = False

    @property
    def ticket(self) -> Path:
        """Locked for as long as a process is carrying the order out. That process writes the outcome to it."""
        return self.folder.path / f"ticket-{self.name}"

    def is_under_way(self) -> bool:
        return is_locked(self.ticket)


@dataclass(frozen=True)
class Receipt:
    """The answer to a request that had an idempotency key."""

    key: str
    request: str
    answer: Any


class Orders:
    """For one thread at a time. An order is kept until it is done, or for as long as its run if it failed."""

    def __init__(self, path: Path | None) -> None:
        self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
        self._db.executescript(_SCHEMA)

    def all(self) -> list[Order]:
        rows = self._db.execute("SELECT folder, about FROM orders ORDER BY rowid")
        return [Order(RunFolder(Path(os.fsdecode(folder))), **json.loads(about)) for folder, about in rows]

    def add(self, orders: list[tuple[Order, dict]], receipt: Receipt | None) -> None:
        rows = [(order.name, os.fsencode(order.folder.path), _about(order), json.dumps(work)) for order, work in orders]
        with self._db as db:
            db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", rows)
            if receipt:
                db.execute("DELETE FROM keys WHERE at < ?", (time.time() - KEY_SECONDS,))
                row = (receipt.key, receipt.request, json.dumps(receipt.answer), time.time())
                db.execute("INSERT INTO keys VALUES (?, ?, ?, ?)", row)

    def receipt(self, key: str) -> Receipt | None:
        row = self._db.execute("SELECT request, answer FROM keys WHERE key = ?", (key,)).fetchone()
        return Receipt(key, row[0], json.loads(row[1])) if row else None

    def work(self, order: Order) -> dict:
        return json.loads(self._db.execute("SELECT work FROM orders WHERE name = ?", (order.name,)).fetchone()[0])

    def save(self, order: Order) -> None:
        with self._db as db:
            db.execute(
                "UPDATE orders SET about = ?, work = CASE WHEN ? IS NULL THEN work END WHERE name = ?",
                (_about(order), order.ended, order.name),
            )

    def remove(self, order: Order) -> None:
        with self._db as db:
            db.execute("DELETE FROM orders WHERE name = ?", (order.name,))

    def close(self) -> None:
        self._db.close()


def _about(order: Order) -> str:
    return json.dumps({key: value for key, value in vars(order).items() if key != "folder"})
