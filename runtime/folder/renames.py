"""Renames that never overwrite, between names in open folders."""

import ctypes
import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

_NO_REPLACE, _EXCHANGE = 4 if sys.platform == "darwin" else 1, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Place(NamedTuple):
    """A name in an open folder."""

    folder: int
    name: str

    def lstat(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None

    def open(self, flags: int, mode: int = 0o600) -> int:
        return os.open(self.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=self.folder)

    def open_folder(self) -> int:
        return self.open(os.O_RDONLY | os.O_DIRECTORY)

    @property
    def aside(self) -> "Place":
        """Where the other file waits during an exchange that takes several renames."""
        return Place(self.folder, f"{self.name}.aside")


@functools.cache
def _system_call() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameatx_np" if sys.platform == "darwin" else "renameat2", None)


def _atomically(source: Place, target: Place, flag: int) -> bool:
    """False where the system or the file system (NFS, for one) has no such rename."""
    if (call := _system_call()) is None:
        return False
    if call(source.folder, os.fsencode(source.name), target.folder, os.fsencode(target.name), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code))


def rename(source: Place, target: Place) -> None:
    """For a target that only mea can reach."""
    os.rename(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)


def move(source: Place, target: Place) -> None:
    """Raises FileExistsError if something is at `target`."""
    if _atomically(source, target, _NO_REPLACE):
        return
    try:
        os.link(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EPERM, *_UNSUPPORTED):
            raise
        # A folder, or a file system without hard links.
        if target.lstat():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        rename(source, target)
    else:
        os.unlink(source.name, dir_fd=source.folder)


def exchange(spare: Place, target: Place) -> None:
    if not _atomically(spare, target, _EXCHANGE):
        rename(target, spare.aside)
        move(spare, target)
        rename(spare.aside, spare)


def repair(spare: Place, target: Place) -> None:
    """Finish or undo a `move` or `exchange` that was cut short. A file stays aside if another took its place."""
    there = target.lstat()
    for place in (spare, spare.aside):
        if there and (st := place.lstat()) and os.path.samestat(st, there):
            os.unlink(place.name, dir_fd=place.folder)
    if spare.aside.lstat():
        if not spare.lstat():
            rename(spare.aside, spare)
        elif not there:
            move(spare.aside, target)


def same_mount(a: int, b: int) -> bool:
    """Whether a rename can cross between two open folders."""
    if os.fstat(a).st_dev != os.fstat(b).st_dev:
        return False
    try:
        # A bind mount has the same device. Linux compares mounts before it refuses to rename ".".
        rename(Place(a, "."), Place(b, "."))
    except OSError as error:
        return error.errno != errno.EXDEV
    return True
