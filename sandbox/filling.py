"""Writing a whole tree into an empty folder. For a large one, other processes help, even before all of it is known."""

import contextlib
import itertools
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from . import checkout, python
from .store import Store
from .trees import Trees

_ENTRIES_A_HELPER = 1500
_MOST_HELPERS = min(3, (os.cpu_count() or 1) - 1)
_BATCH = 400
"""Entries that are offered to the helpers at once, since each time the store must be flushed."""


class Filling:
    """Helpers inherit `lock`, so that nobody takes the folder over while one of them outlives this process."""

    def __init__(self, trees: Trees, folder: str, mtime: int, lock: int) -> None:
        self._trees, self.folder, self.mtime, self._lock = trees, folder, mtime, lock
        self._helpers: dict[subprocess.Popen[bytes], int] = {}
        self._offers: list[bytes] = []
        self._entries = self._offered = 0
        self._root: str | None = None

    def offer(self, prefix: str, tree: str) -> None:
        """Name each folder after those below it, up to the root. `prefix` ends in `/`, or is ''."""
        if self._root:
            return
        if not prefix:
            self._root = tree
            return
        self._offers.append(_line(prefix, tree))
        self._entries += self._trees.width(tree)
        if self._entries > self._offered + _BATCH:
            self._hand_over(wait=False)

    @contextlib.contextmanager
    def finishing(self, tree: str) -> Iterator[None]:
        """The folder holds `tree` by the end of the block, even if that is not quite what was offered."""
        root = self._root or tree
        enough = itertools.islice(self._trees.walk(root), _MOST_HELPERS * _ENTRIES_A_HELPER)
        self._entries, self._offers = sum(1 for _ in enough), [_line("", root)]
        with contextlib.closing(self):
            self._hand_over(wait=True)
            yield
            _fill(self._trees, f"{self.folder}/", root, self.mtime, set())
            for helper in self._helpers:
                errors = helper.communicate()[1].decode(errors="replace").splitlines()
                if helper.returncode:
                    raise OSError(f"Can't write {self.folder}: {errors[-1] if errors else 'a helper was killed'}.")
        checkout.move(self._trees, self.folder, root, tree, self.mtime)

    def _hand_over(self, *, wait: bool) -> None:
        """Helpers that are behind miss an offer, which only leaves that folder for later."""
        while len(self._helpers) < min(_MOST_HELPERS, self._entries // _ENTRIES_A_HELPER):
            self._start_helper()
        if not self._helpers:
            return
        self._trees.store.flush()
        for pipe in self._helpers.values():
            os.set_blocking(pipe, wait)
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                for offer in self._offers:
                    os.write(pipe, offer if len(offer) <= select.PIPE_BUF else b"")
        self._offers, self._offered = [], self._entries

    def _start_helper(self) -> None:
        helper = subprocess.Popen(
            python.command("filling", "_help", str(self._trees.store.folder), self.folder, str(self.mtime)),
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._lock],
            start_new_session=True,
        )
        assert helper.stdin
        self._helpers[helper] = helper.stdin.fileno()

    def close(self) -> None:
        while self._helpers:
            with self._helpers.popitem()[0] as helper:
                helper.kill()


def make_folder(path: str) -> None:
    """With its parents, to which `os.makedirs` would give whatever mode the umask allows."""
    try:
        os.mkdir(path, checkout.FOLDER_MODE)
    except FileExistsError:
        pass
    except FileNotFoundError:
        make_folder(os.path.dirname(path.rstrip("/")))
        make_folder(path)


def _line(prefix: str, tree: str) -> bytes:
    return os.fsencode(tree + prefix).hex().encode() + b"\n"


def _fill(trees: Trees, folder: str, tree: str, mtime: int, seen: set[str]) -> None:
    """Whoever makes a folder's first file writes the rest of them, so processes share the work without talking."""
    if folder in seen:
        return
    seen.add(folder)
    make_folder(folder)
    entries = trees.listing(tree).items()
    files = [item for item in entries if not item[1].is_folder]
    if files and not os.path.lexists(folder + files[0][0]):
        at = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name, entry, data in trees.store.with_bytes(files):
                checkout.write(trees.store, name, entry, mtime, data, at)
        except FileExistsError as error:
            if files[0][0] not in (error.filename, error.filename2):
                raise
        finally:
            os.close(at)
    for name, entry in entries:
        if entry.is_folder:
            _fill(trees, f"{folder}{name}/", entry.id, mtime, seen)


def _help() -> None:
    store, folder, mtime = sys.argv[1:]
    trees, seen = Trees(Store(Path(store))), set()
    for line in sys.stdin:
        offer = os.fsdecode(bytes.fromhex(line))
        _fill(trees, f"{folder}/{offer[40:]}", offer[:40], int(mtime), seen)
    os._exit(0)
