"""What a node keeps of the projects that drivers send it, within a bound. All of it can be sent again."""

import contextlib
import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from ...sandbox.files import locked, remove
from ...sandbox.store import Store
from ...sandbox.trees import Trees
from ..home import home, project_state
from ..quantities import size

DEFAULT_LIMIT = "20G"


class Cache:
    """One project's part. Other runs may be using it, or other parts, at the same time."""

    def __init__(self, project: str) -> None:
        self._root, self._limit = home() / "cache", size(os.environ.get("MEA_NODE_CACHE") or DEFAULT_LIMIT)
        self.folder = self._root / project_state(project).name
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._floor = self._rest = 0

    def open(self) -> Store:
        with locked(self._root / "lock"):
            # Nothing here is synced, so a power cut may have left a tree without what it holds.
            if abs(_number(self.folder / "boot") - (boot := int(psutil.boot_time()))) > 5:
                _remove_if_free(self.folder)
            store = Store(self.folder)
            (self.folder / "boot").write_text(str(boot))
            remove(self.folder / "size")
        return store

    def settle(self) -> None:
        """Call once the project's base is in place."""
        others = self._evict(self._limit - (own := _size(self.folder)))
        self._floor = self._stored()
        self._rest = others + own - self._floor

    def is_full(self) -> bool:
        """Making room costs time, so it waits until the store has doubled."""
        stored = self._stored()
        return stored + self._rest > self._limit and stored > 2 * self._floor

    def _stored(self) -> int:
        paths = [self.folder / "objects.db", self.folder / "objects.db-wal"]
        with os.scandir(self.folder / "large") as large:
            return sum(map(_length, (*paths, *large)))

    def shrink(self, keep: Iterable[str]) -> None:
        """Drop all but the trees to `keep`, unless another run is using this part. Close its store first."""
        with locked(self._root / "lock"), contextlib.closing(Store(self.folder)) as store:
            if store.claim():
                # A base moves by difference from a tree that may be about to go.
                remove(self.folder / "snapshots")
                for stale in sorted(self.folder.glob("setup/*"), key=os.path.getmtime)[:-1]:
                    remove(stale)
                store.sweep(Trees(store).reachable(keep))

    def close(self) -> None:
        """Close its store first."""
        (self.folder / "size").write_text(str(_size(self.folder)))
        self._evict(self._limit, spare_own=False)

    def _evict(self, room: int, *, spare_own: bool = True) -> int:
        """Remove parts, the longest unused first, until they fit. Returns the size of those that are left."""
        with locked(self._root / "lock"):
            parts = [part for part in self._root.iterdir() if part.is_dir() and not (spare_own and part == self.folder)]
            sizes = {part: _number(part / "size") or _size(part) for part in sorted(parts, key=os.path.getmtime)}
            total = sum(sizes.values())
            for part, held in sizes.items():
                if total > room and _remove_if_free(part):
                    total -= held
        return total


def _remove_if_free(part: Path) -> bool:
    """An open store holds a shared lock on this file."""
    part.mkdir(exist_ok=True)
    with (part / "users.lock").open("a") as users:
        try:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        remove(part / "boot")  # So that half of it is never taken for the whole.
        remove(part)
    return True


def _number(path: Path) -> int:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return 0


def _length(path: str | os.PathLike[str]) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


def _size(folder: Path) -> int:
    return sum(_length(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
