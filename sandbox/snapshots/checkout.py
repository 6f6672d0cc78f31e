"""Writing stored entries into folders that mea owns."""

import os
import stat
from collections.abc import Callable

from ..files import remove
from ..store import Entry, Store
from ..trees import Trees

FOLDER_MODE = 0o755

Clock = Callable[[str, Entry], int]
"""The modification time to give an entry at a path."""


def write(store: Store, path: str, entry: Entry, mtime: int) -> None:
    """Create one file, link or empty folder where nothing is."""
    if entry.is_folder:
        os.mkdir(path, FOLDER_MODE)
    elif entry.is_link:
        os.symlink(os.fsdecode(store.read(entry.id)), path)
        os.utime(path, (mtime, mtime), follow_symlinks=False)
    else:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            for chunk in store.chunks(entry.id):
                while chunk:
                    chunk = chunk[os.write(descriptor, chunk) :]
            os.fchmod(descriptor, stat.S_IMODE(entry.mode))
            os.utime(descriptor, (mtime, mtime))
        finally:
            os.close(descriptor)


def overwrite(path: str, data: bytes) -> None:
    """Replace a small file's bytes in place. Truncating to zero first would make ext4 flush it to disk on close."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.ftruncate(descriptor, os.write(descriptor, data))
    finally:
        os.close(descriptor)


def move(trees: Trees, folder: str, before: str, after: str, clock: Clock) -> list[tuple[str, Entry | None]]:
    """Turn a folder that holds `before` into `after`. Returns each changed path with what is there now."""
    changed = []
    for path, old, new in trees.diff(before, after):
        if old:
            remove(f"{folder}/{path}")
        if new:
            write(trees.store, f"{folder}/{path}", new, clock(path, new))
        changed.append((path, new))
    return changed
