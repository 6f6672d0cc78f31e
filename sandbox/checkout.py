"""Writing stored entries into folders that mea owns."""

import contextlib
import itertools
import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .files import remove
from .store import Entry, Store
from .trees import Trees

FOLDER_MODE = 0o755
_ENTRIES_A_HELPER = 2000
_MOST_HELPERS = 3
_HELP = "import sys; sys.path.append(sys.argv.pop()); from sandbox.checkout import _help; _help(*sys.argv[1:])"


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


def move(trees: Trees, folder: str, before: str, after: str, mtime: int) -> None:
    """Turn a folder that holds `before` into `after`."""
    for path, old, new in trees.diff(before, after):
        if old:
            remove(f"{folder}/{path}")
        if new:
            write(trees.store, f"{folder}/{path}", new, mtime)


@contextlib.contextmanager
def filling(trees: Trees, folder: str, tree: str, mtime: int, lock: int) -> Iterator[None]:
    """Write a tree into an empty folder by the end of the block. For a large one, other processes begin at once.

    They inherit `lock`, so that nobody takes the folder over while one of them outlives this process.
    """
    most = min(_MOST_HELPERS, (os.cpu_count() or 1) - 1)
    count = sum(1 for _ in itertools.islice(trees.walk(tree), most * _ENTRIES_A_HELPER)) // _ENTRIES_A_HELPER
    trees.store.flush()
    argv = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _HELP]
    argv += [trees.store.folder, folder, tree, str(mtime), Path(__file__).absolute().parents[1]]
    with contextlib.ExitStack() as stack:
        start = {"stderr": subprocess.PIPE, "text": True, "pass_fds": [lock], "start_new_session": True}
        helpers = [stack.enter_context(subprocess.Popen(argv, **start)) for _ in range(count)]
        yield
        _fill(trees, folder, tree, mtime, mine=True)
        for helper in helpers:
            errors = helper.communicate()[1]
            if helper.returncode:
                raise OSError(f"could not write {folder}: {errors.strip().rpartition(chr(10))[2]}")


def _fill(trees: Trees, folder: str, tree: str, mtime: int, *, mine: bool) -> None:
    """Whoever makes a folder writes its files, so processes share the work without talking."""
    entries = trees.listing(tree).items()
    if mine:
        at = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name, entry, data in trees.store.with_bytes(item for item in entries if not item[1].is_folder):
                write(trees.store, name, entry, mtime, data, at)
        finally:
            os.close(at)
    for name, entry in entries:
        if entry.is_folder:
            try:
                os.mkdir(f"{folder}/{name}", FOLDER_MODE)
                made = True
            except FileExistsError:
                made = False
            _fill(trees, f"{folder}/{name}", entry.id, mtime, mine=made)


def _help(store: str, folder: str, tree: str, mtime: str) -> None:
    _fill(Trees(Store(Path(store))), folder, tree, int(mtime), mine=False)
    os._exit(0)
