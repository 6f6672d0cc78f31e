"""The one full checkout that all snapshots of a run differ from. It is kept, and moved by difference for the next."""

import contextlib
import fcntl
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from .. import checkout
from ..files import locked, remove
from ..filling import Filling
from ..store import EMPTY, Entry
from ..trees import Trees
from . import gitfiles

_PACK_BYTES = 64 << 20


class Ages(NamedTuple):
    """Modification times, all older than anything that a command writes."""

    seconds: Callable[[str, Entry], int] = lambda _path, _entry: 0
    """How much newer than the base's stamp a file is: at most 2."""
    apart: frozenset[str] = frozenset()
    """The base's files for which that is not 0."""


class Base:
    """`files` holds the tree; `objects` holds its git objects and the shared half of a split index."""

    def __init__(
        self, trees: Trees, bases: Path, tree: str, ages: Ages, *, with_files: bool, draft: Filling | None = None
    ) -> None:
        """A `draft` becomes the files of a base that has to be made from nothing."""
        self.tree = tree
        self._trees, self.ages = trees, ages
        bases.mkdir(parents=True, exist_ok=True)
        with locked(bases / "lock"):
            self._folder, self._lock, state = self._claim(bases, with_files)
            self.files, self.objects = str(self._folder / "files"), self._folder / "objects"
            if state["objects"] is None:
                remove(self._folder)
                state["stamp"] = draft.mtime if draft else new_stamp()
            else:
                draft = None
            self.stamp: int = state["stamp"]
            if not _holds(state, tree, with_files):
                self._update(state, with_files, draft)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.shared_index: str = state["index"]
        paths = (self._folder / "paths").read_bytes()
        self.paths = paths.split(b"\0") if paths else []
        """Those of its files, in the order of the shared index."""
        self.is_split = bool(paths) and b"Cargo.toml" not in paths
        """Whether a snapshot's index holds only what differs. Cargo reads it with libgit2, which can't open that."""
        if with_files:
            self.set_times(self.files)

    def _claim(self, bases: Path, with_files: bool) -> tuple[Path, TextIO, dict]:
        """The first base that nobody uses, or that others use for the same tree."""
        for number in itertools.count():
            folder, lock = bases / str(number), (bases / f"{number}.lock").open("a")
            state = _read_state(folder)
            if _holds(state, self.tree, with_files):
                return folder, lock, state
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
            else:
                return folder, lock, state
        raise AssertionError

    def _update(self, state: dict, with_files: bool, draft: Filling | None) -> None:
        # Without its state a base is rebuilt, so dying halfway is harmless.
        remove(self._folder / "state")
        os.makedirs(self.files, checkout.FOLDER_MODE, exist_ok=True)
        with self._writing_files(state["files"], draft) if with_files else contextlib.nullcontext():
            if state["objects"] != self.tree:
                state |= {"objects": self.tree, "index": self._write_objects()}
        if with_files:
            state["files"] = self.tree
        (self._folder / "state.new").write_text(json.dumps(state))
        (self._folder / "state.new").replace(self._folder / "state")

    @contextlib.contextmanager
    def _writing_files(self, held: str, draft: Filling | None) -> Iterator[None]:
        """Helpers fill an empty folder while the block runs."""
        if held == EMPTY:
            filling = draft or Filling(self._trees, self.files, self.stamp, self._lock.fileno())
            with filling.finishing(self.tree):
                yield
            os.rename(filling.folder, self.files)
        else:
            checkout.move(self._trees, self.files, held, self.tree, self.stamp)
            yield

    def _write_objects(self) -> str:
        """Always from nothing: what the user has since removed from the project must not be readable inside."""
        store = self._trees.store
        remove(self.objects)
        (self.objects / "pack").mkdir(parents=True)
        batch = {tree: gitfiles.packed(b"tree", store.read(tree)) for tree in (self.tree, EMPTY)}
        paths, entries, held = [], [], 0
        for path, entry, data in store.with_bytes(self._trees.walk(self.tree)):
            if data is None:
                link_large(self._trees, self.objects, entry.id)
            elif entry.id not in batch:
                batch[entry.id] = gitfiles.packed(b"tree" if entry.is_folder else b"blob", data)
                held += len(data)
            if not entry.is_folder:
                paths.append(os.fsencode(path))
                size = store.size(entry.id) if data is None else len(data)
                entries.append(gitfiles.index_entry(paths[-1], entry, size, self.stamp))
            if held > _PACK_BYTES:
                self._write_pack(batch)
                batch, held = {}, 0
        self._write_pack(batch)
        index = gitfiles.index(entries)
        (self.objects / "sharedindex").write_bytes(index)
        (self._folder / "paths").write_bytes(b"\0".join(paths))
        return index[-20:].hex()

    def _write_pack(self, objects: dict[str, bytes]) -> None:
        data, index = gitfiles.pack(objects)
        name = self.objects / "pack" / f"pack-{data[-20:].hex()}"
        name.with_suffix(".pack").write_bytes(data)
        name.with_suffix(".idx").write_bytes(index)

    def entry(self, path: str) -> Entry | None:
        return self._trees.entry(self.tree, path)

    @functools.cached_property
    def index_entries(self) -> list[bytes]:
        return gitfiles.entries_of((self.objects / "sharedindex").read_bytes(), self.paths)

    def mtime(self, path: str, entry: Entry) -> int:
        return self.stamp + self.ages.seconds(path, entry)

    def set_times(self, folder: str) -> None:
        """Finish a checkout of the base in which every file has the stamp."""
        for path in self.ages.apart:
            if entry := self.entry(path):
                mtime = self.mtime(path, entry)
                os.utime(f"{folder}/{path}", (mtime, mtime), follow_symlinks=False)

    def close(self) -> None:
        self._lock.close()


def link_large(trees: Trees, objects: Path, oid: str) -> None:
    target = objects / oid[:2] / oid[2:]
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        os.link(trees.store.large_path(oid), target)


def is_missing(bases: Path) -> bool:
    return _read_state(bases / "0")["objects"] is None


def new_stamp() -> int:
    """A modification time for a base's files."""
    return int(time.time()) - 4


def _holds(state: dict, tree: str, with_files: bool) -> bool:
    return state["objects"] == tree and (not with_files or state["files"] == tree)


def _read_state(folder: Path) -> dict:
    """A base is never synced to disk, so one from before the last boot is not trusted."""
    boot = time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    try:
        state = json.loads((folder / "state").read_bytes())
        if abs(state["boot"] - boot) < 5:
            return state
    except (FileNotFoundError, ValueError):
        pass
    return {"boot": boot, "files": EMPTY, "objects": None}
