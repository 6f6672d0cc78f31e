"""Writing stored entries into folders that mea owns."""

import os
import stat

from .files import remove
from .store import Entry, Store
from .trees import Trees

FOLDER_MODE = 0o755


def write(store: Store, path: str, entry: Entry, mtime: int, data: bytes | None = None, at: int | None = None) -> None:
    """Create one file, link or empty folder where nothing is.

    `data` saves reading a file from the store, and `at`, an open folder for `path` to start from, saves finding it.
    """
    if entry.is_folder:
        os.mkdir(path, FOLDER_MODE, dir_fd=at)
    elif entry.is_link:
        os.symlink(os.fsdecode(store.read(entry.id)), path, dir_fd=at)
        os.utime(path, (mtime, mtime), dir_fd=at, follow_symlinks=False)
    else:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at)
        try:
            for chunk in (data,) if data else store.chunks(entry.id):
                _write_all(descriptor, chunk)
            os.fchmod(descriptor, stat.S_IMODE(entry.mode))
            os.utime(descriptor, (mtime, mtime))
        finally:
            os.close(descriptor)


def overwrite(path: str, data: bytes) -> None:
    """Replace a small file's bytes in place. Truncating to zero first would make ext4 flush it to disk on close."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        _write_all(descriptor, data)
        os.ftruncate(descriptor, len(data))
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes) -> None:
    """A disk that fills up takes a part, and complains only of the rest."""
    while data:
        data = data[os.write(descriptor, data) :]


def move(trees: Trees, folder: str, before: str, after: str, mtime: int) -> None:
    """Turn a folder that holds `before` into `after`."""
    for path, old, new in trees.diff(before, after):
        if old:
            remove(f"{folder}/{path}")
        if new:
            write(trees.store, f"{folder}/{path}", new, mtime)
