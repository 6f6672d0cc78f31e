"""Looks for a secret in what a command wrote, before any of it reaches the store."""

import os
import stat
from collections.abc import Iterator, Sequence

from ..sandbox.gateway.mask import Mask
from ..sandbox.protocol import Bind, Mount
from ..sandbox.snapshots import Skip
from ..sandbox.snapshots.capture import MAX_DEPTH, open_up
from ..sandbox.store import LARGE
from ..sandbox.trees import Trees
from .secrets import Key

_CLOCK_SLACK = 5
"""Seconds by which a file system's times may trail the clock."""


def find_leak(trees: Trees, tree: str, mount: Mount, since: float, skip: Skip, keys: Sequence[Key]) -> str | None:
    """Which secret went into which path of `tree`, shown writable through `mount`. One that was there is no leak."""
    masks = {key.name: Mask([key.value]) for key in keys if not key.api}
    folder = mount.source if isinstance(mount, Bind) else f"{mount.scratch}/upper"

    def kept(parent: str) -> Iterator[tuple[str, os.stat_result]]:
        open_up(f"{folder}/{parent}", os.lstat(f"{folder}/{parent}"))
        for name in os.listdir(f"{folder}/{parent}"):
            st = os.lstat(f"{folder}/{(path := parent + name)}")
            is_folder = stat.S_ISDIR(st.st_mode)
            if name.lower() != ".git" and (trees.entry(tree, path) or not skip(path, is_folder)):
                yield path, st
                if is_folder and path.count("/") < MAX_DEPTH:
                    yield from kept(path + "/")

    for path, st in kept("") if masks else ():
        old = trees.entry(tree, path)
        for name, mask in masks.items():
            if not old and mask.found_in([os.fsencode(path)]):
                return f"wrote the secret {name} into the name {path}"
            is_written = not old or st.st_ctime > since - _CLOCK_SLACK
            holds = is_written and mask.found_in(_content(f"{folder}/{path}", st))
            if holds and not (old and not old.is_folder and mask.found_in(trees.store.chunks(old.id))):
                return f"wrote the secret {name} into {path}"
    return None


def _content(path: str, st: os.stat_result) -> Iterator[bytes]:
    if stat.S_ISLNK(st.st_mode):
        yield os.fsencode(os.readlink(path))
    elif stat.S_ISREG(st.st_mode):
        open_up(path, st)
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(LARGE), b"")
