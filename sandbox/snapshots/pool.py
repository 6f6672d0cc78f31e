"""Hands out snapshots. A slot is a folder that serves one snapshot at a time and is reused for the next."""

import contextlib
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..protocol import Bind, Mount, Overlay
from ..store import EMPTY
from ..trees import FOLDER, Trees
from .base import Ages, Base
from .capture import Capture, Skip, capture, with_moved
from .copy import LARGE, CopySlot
from .mirror import Mirror
from .overlay import OverlaySlot, clear_scratch, make_scratch
from .repository import OBJECTS
from .scratch import Scratch

MOVABLE_LIMIT = 256
"""With more entries than this in folders that may be renamed, a warm copy is cheaper than filling an upper layer."""

Slot = OverlaySlot | CopySlot


@dataclass(frozen=True, slots=True)
class View:
    """What a command sees at the project's path."""

    tree: str
    writable: bool = False
    movable: tuple[str, ...] = ()
    """Folders that the command must be able to rename, none inside another."""
    hermetic: bool = False
    """Nothing of the base may show, not even as git objects."""
    dependencies: Mapping[str, str] = field(default_factory=dict)
    """Folders of the tree, each with the host folder that shows there through a throwaway layer."""
    mount_points: tuple[str, ...] = ()
    """Those of them that the tree lacks. They are made for the snapshot, and are no part of its capture."""


@dataclass(slots=True)
class Snapshot:
    mounts: tuple[Mount, ...]
    _trees: Trees
    _view: View
    _slot: Slot
    _layers: dict[str, Mirror | str]
    _stamp: int
    captured: bool = False
    """Capturing has reset its mirrors."""

    def touched(self) -> tuple[str, Iterable[str]]:
        """The folder that took the command's writes, and the topmost paths in it that may differ from the tree."""
        return self._slot.written, self._slot.touched()

    def capture(self, skip: Skip, refuse: Skip | None = None) -> Capture:
        """What the command made of the tree. Call it once the sandbox is dead.

        With `refuse`, a file that was moved to a skipped path is kept, unless that says no as well.
        """
        slot = self._slot
        found = capture(self._trees, self._view.tree, *self.touched(), skip, slot.spares)
        if refuse and found.dropped:
            found = with_moved(self._trees, self._view.tree, found, slot.written, self._stamp, refuse)
        slot.left = found.tree
        if self._view.mount_points:
            found.tree = self._trees.edit(found.tree, dict.fromkeys(self._view.mount_points))
        for path, layer in self._layers.items():
            written = layer.reset() if isinstance(layer, Mirror) else _files_under(f"{layer}/upper")
            found.dropped.extend(f"{path}/{inner}" for inner in written)
        self.captured = True
        return found


def _files_under(folder: str) -> Iterator[str]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return (path[len(folder) + 1 :] for path in itertools.islice(paths, 10_000))


class Snapshots:
    """Snapshots of trees near `base`, mounted at `target`. Safe to share between threads."""

    def __init__(self, trees: Trees, folder: Path, target: str, base: str, ages: Ages, *, overlay: bool) -> None:
        self._trees, self._target, self._ages, self._overlay = trees, target, ages, overlay
        self._base = Base(trees, folder / "bases", base, ages, with_files=overlay)
        self._empty_base: Base | None = None
        self._idle: defaultdict[tuple[type[Slot], Base], list[Slot]] = defaultdict(list)
        self._idle_layers: defaultdict[str, list[Mirror | str]] = defaultdict(list)
        self._watched: list[CopySlot | Mirror] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._scratch = Scratch(folder)

    @contextlib.contextmanager
    def open(self, view: View) -> Iterator[Snapshot]:
        """After an exception the slot is in an unknown state, so it is not used again."""
        if view.mount_points:
            view = replace(view, tree=self._trees.edit(view.tree, dict.fromkeys(view.mount_points, FOLDER)))
        kind = OverlaySlot if self._overlay and not view.hermetic and not self._is_wide(view) else CopySlot
        base = self._base_for(view)
        slot = self._take(kind, base, view.tree)
        if slot.tree != view.tree:
            slot.move(view.tree)
        slot.spares.clear()
        shown = {path: source for path, source in view.dependencies.items() if self._can_show(view, path, source)}
        layers = {path: self._take_layer(source) for path, source in shown.items()}
        mounts = [slot.mount(self._target, view.writable, view.movable), Bind(slot.repository.objects, OBJECTS)]
        for path, layer in layers.items():
            target = f"{self._target}/{path}"
            if isinstance(layer, Mirror):
                mounts.append(Bind(layer.folder, target, writable=True))
            else:
                make_scratch(layer)
                mounts.append(Overlay((shown[path],), target, layer))
        yield (snapshot := Snapshot(tuple(mounts), self._trees, view, slot, layers, base.stamp))
        if view.writable:
            slot.reset()
        for layer in layers.values():
            if not isinstance(layer, Mirror):
                clear_scratch(layer)
            elif not snapshot.captured:
                layer.reset()
        with self._lock:
            self._idle[kind, base].append(slot)
            for path, layer in layers.items():
                self._idle_layers[shown[path]].append(layer)

    def _is_wide(self, view: View) -> bool:
        folders = (self._trees.entry(view.tree, path) for path in view.movable)
        entries = (item for folder in folders if folder for item in self._trees.walk(folder.id))
        return any(itertools.islice(entries, MOVABLE_LIMIT, None))

    def _can_show(self, view: View, path: str, source: str) -> bool:
        """A branch may have removed the mount point, or put a link on the way to it."""
        entry = self._trees.entry(view.tree, path)
        return bool(entry and entry.is_folder) and os.path.isdir(source)

    def _base_for(self, view: View) -> Base:
        if not view.hermetic:
            return self._base
        with self._lock:
            self._empty_base = self._empty_base or Base(
                self._trees, self._scratch.path / "bases", EMPTY, self._ages, with_files=False
            )
            return self._empty_base

    def _take(self, kind: type[Slot], base: Base, tree: str) -> Slot:
        with self._lock:
            if idle := self._idle[kind, base]:
                return idle.pop(next((n for n, slot in enumerate(idle) if tree in (slot.tree, slot.left)), -1))
        slot = kind(self._trees, base, self._scratch.path / str(next(self._numbers)))
        if isinstance(slot, CopySlot) and len(base.paths) >= LARGE:
            self._watched.append(slot)
            slot.fill(self._scratch.lock)
        return slot

    def _take_layer(self, source: str) -> Mirror | str:
        with self._lock:
            if idle := self._idle_layers[source]:
                return idle.pop()
        folder = self._scratch.path / str(next(self._numbers))
        if not self._overlay:
            self._watched.append(mirror := Mirror(source, str(folder / "files")))
            return mirror
        folder.mkdir()
        return str(folder)

    def close(self) -> None:
        for base in (self._base, self._empty_base):
            if base:
                base.close()
        for copy in self._watched:
            copy.close()
        self._scratch.close()
