"""A node's cache of what `[setup]` built.

Each build is a folder, named by a digest of all that decides it. It is whole once it holds the file `done`, is touched
on each use, and carries a shared `flock` while in use.
"""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..adapters.values import at, items, record
from ..sandbox import checkout
from ..sandbox.files import remove
from ..sandbox.protocol import Limits, SandboxError, Stop
from ..sandbox.store import EMPTY
from ..sandbox.trees import FOLDER, Trees
from ..scheduler.paths import PathSet, normalize
from .folder.ignore import DEPENDENCIES
from .selection import select

_MANIFEST = "package.json"


@dataclass(frozen=True, slots=True)
class Recipe:
    argv: tuple[str, ...]
    inputs: PathSet
    outputs: tuple[str, ...]
    timeout: float
    env: Mapping[str, str]
    network: tuple[str, ...]
    limits: Limits


class Builds:
    """Safe to share between threads, and its folder between processes."""

    def __init__(self, recipe: Recipe, trees: Trees, folder: Path, stop: Stop) -> None:
        self._recipe, self._trees, self._folder, self._stop = recipe, trees, folder, stop

    @contextlib.contextmanager
    def use(self, tree: str, environment: str, build: Callable[[str], None]) -> Iterator[dict[str, str]]:
        """Each output's folder for the inputs in `tree`. `build` runs the recipe in a folder, or raises."""
        recipe = self._recipe
        inputs = select(self._trees, tree, self._inputs(tree))
        definition = (recipe.argv, inputs, recipe.outputs, sorted(recipe.env.items()), recipe.network, environment)
        entry = self._folder / hashlib.sha256(ascii(definition).encode()).hexdigest()[:32]
        with _in_use(entry):
            if not (entry / "done").exists():
                with self._alone(entry):
                    if not (entry / "done").exists():
                        self._build(entry, inputs, build)
            yield {**dict(self._nested(tree, inputs, entry)), **{to: f"{entry}/files/{to}" for to in recipe.outputs}}

    def _inputs(self, tree: str) -> PathSet:
        """Given a workspace's root alone, npm leaves its packages out and reports success."""
        inputs, members = self._recipe.inputs, []
        root = inputs.covers(_MANIFEST) and self._trees.child(tree, _MANIFEST)
        listed = record(self._trees.store.small(root.id)).get("workspaces") if root and not root.is_folder else None
        for pattern in items(at(listed, "packages") or listed):
            with contextlib.suppress(ValueError):
                members.append(normalize(f"{pattern}/{_MANIFEST}"))
        return PathSet((*inputs.patterns, *members)) if members else inputs

    def _nested(self, tree: str, inputs: str, entry: Path) -> Iterator[tuple[str, str]]:
        """A package of a workspace may get a dependency folder of its own, which outranks the root's.

        Where it got none, an empty one covers the host's, which may be out of date.
        """
        names = [name for name in self._recipe.outputs if name in DEPENDENCIES]
        folders = [path for path, one in self._trees.walk(inputs) if one.is_folder] if names else []
        for path in (f"{folder}/{name}" for folder in folders for name in names):
            built, held = entry.resolve() / "files" / path, self._trees.entry(tree, path)
            if held in (None, FOLDER) and built.is_dir() and built == built.resolve():
                yield path, str(built)
            elif held == FOLDER:
                (empty := entry / "empty").mkdir(checkout.FOLDER_MODE, exist_ok=True)
                yield path, str(empty)

    def _build(self, entry: Path, inputs: str, build: Callable[[str], None]) -> None:
        files, now = entry / "files", int(time.time())
        remove(files)
        files.mkdir(checkout.FOLDER_MODE)
        try:
            checkout.move(self._trees, str(files), EMPTY, inputs, now)
            build(str(files))
            for output in self._recipe.outputs:
                _settle(files, output)
        except BaseException:
            remove(files)
            raise
        os.sync()  # Or a power cut could leave a build that is marked whole and is not.
        (entry / "done").touch()

    @contextlib.contextmanager
    def _alone(self, entry: Path) -> Iterator[None]:
        """The other builder may be another run's, so the wait must end when this one is cancelled."""
        with (entry / "lock").open("a") as lock:
            while not self._stop.is_set:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.02)
                else:
                    yield
                    return
        raise SandboxError("Cancelled while waiting for the setup.")


def _settle(files: Path, output: str) -> None:
    """An output that the setup had no use for is empty. A link would show a folder of the host's in its place."""
    folder = files
    for name in output.split("/"):
        folder /= name
        if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
            raise SandboxError(f"The setup left {folder.relative_to(files)} as a link or a file. Outputs are folders.")
        folder.mkdir(checkout.FOLDER_MODE, exist_ok=True)


@contextlib.contextmanager
def _in_use(entry: Path) -> Iterator[None]:
    while True:
        with contextlib.ExitStack() as stack:
            entry.mkdir(parents=True, exist_ok=True)
            try:
                stack.callback(os.close, descriptor := os.open(entry, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                is_there = os.path.samestat(os.fstat(descriptor), entry.stat())
            except FileNotFoundError:
                continue  # It was collected meanwhile.
            if is_there:
                os.utime(descriptor)
                yield
                return
