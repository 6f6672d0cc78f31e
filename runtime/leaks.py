"""Looks for a secret in what a command wrote, before any of it reaches the store."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence

from ..sandbox.gateway.mask import Mask
from ..sandbox.snapshots import Skip, Snapshot
from ..sandbox.snapshots.capture import MAX_DEPTH, kept
from ..sandbox.store import LARGE
from ..sandbox.trees import Trees
from .secrets import Key


def find_leak(trees: Trees, tree: str, snapshot: Snapshot, skip: Skip, keys: Sequence[Key]) -> str | None:
    """Which secret went into which path of a snapshot of `tree`. One that was there is no leak."""
    masks = {key.name: Mask([key.value]) for key in keys if not key.api}
    folder, touched = snapshot.touched()

    def written(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        for path in paths:
            if st := kept(f"{folder}/{path}", path, trees.entry(tree, path), skip, []):
                yield path, st
                if stat.S_ISDIR(st.st_mode) and path.count("/") < MAX_DEPTH:
                    yield from written(f"{path}/{name}" for name in os.listdir(f"{folder}/{path}"))

    for path, st in written(touched) if masks else ():
        old = trees.entry(tree, path)
        for name, mask in masks.items():
            if not old and mask.found_in([os.fsencode(path)]):
                return f"wrote the secret {name} into the name {path}"
            holds = mask.found_in(_content(f"{folder}/{path}", st))
            if holds and not (old and not old.is_folder and mask.found_in(trees.store.chunks(old.id))):
                return f"wrote the secret {name} into {path}"
    return None


def _content(path: str, st: os.stat_result) -> Iterator[bytes]:
    if stat.S_ISLNK(st.st_mode):
        yield os.fsencode(os.readlink(path))
    elif stat.S_ISREG(st.st_mode):
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(LARGE), b"")
