"""The private folders in which a transaction's files wait, on their way into or out of the user's folder."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...sandbox.files import remove
from ...sandbox.store import Entry, Store
from .renames import Place
from .steps import MOVED, STAGING, Step

_SYNCS_AT_ONCE = 16


class Folders:
    """Opens places under `root` without ever following a link."""

    def __init__(self, root: Path, token: str) -> None:
        self._path = root
        self._name = STAGING + token
        self.root = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._staging: dict[str, int] = {}
        self._last = "", os.dup(self.root)

    def close(self) -> None:
        for descriptor in (self.root, self._last[1], *self._staging.values()):
            os.close(descriptor)

    def _open(self, folder: str) -> int:
        descriptor = os.dup(self.root)
        for name in folder.split("/") if folder else ():
            outer = descriptor
            try:
                descriptor = Place(outer, name).open_folder()
            finally:
                os.close(outer)
        return descriptor

    def place(self, path: str) -> Place:
        """Valid until the next call."""
        folder, _, name = path.rpartition("/")
        if folder != self._last[0]:
            opened = folder, self._open(folder)
            os.close(self._last[1])
            self._last = opened
        return Place(self._last[1], name)

    def staging_path(self, home: str) -> str:
        return os.path.join(home, self._name)

    def has_staging(self, home: str) -> bool:
        try:
            self.spare(home, "")
        except OSError as error:
            if error.errno not in MOVED:
                raise
        return home in self._staging

    def make_staging(self, home: str) -> None:
        if not self.has_staging(home):
            place = self.place(self.staging_path(home))
            os.mkdir(place.name, 0o700, dir_fd=place.folder)

    def spare(self, home: str, name: str) -> Place:
        if home not in self._staging:
            self._staging[home] = self._open(self.staging_path(home))
        return Place(self._staging[home], name)

    def remove_staging(self, home: str) -> None:
        if self.has_staging(home):
            remove(self._path / self.staging_path(home))

    def sync(self, folders: Iterable[str], files: Iterable[Place] = ()) -> None:
        """Syncs that wait at the same time share one commit of the file system's journal and one flush of the disk."""
        wanted = [*files, *set(folders)]
        threads = min(_SYNCS_AT_ONCE, len(wanted) // 4 + 1)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._sync_each, (wanted[start::threads] for start in range(threads))))

    def _sync_each(self, wanted: list[Place | str]) -> None:
        for item in wanted:
            try:
                descriptor = self._open(item) if isinstance(item, str) else item.open(os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            except OSError as error:
                # A folder may have been removed, and some file systems can't sync one.
                if not isinstance(item, str) or error.errno not in (*MOVED, errno.EINVAL):
                    raise


def stage(store: Store, entry: Entry, step: Step, spare: Place, replaced: Path | None) -> None:
    """Create `entry` at `spare`, with the step's owner and the extended attributes of the file that it replaces."""
    if entry.is_folder:
        os.mkdir(spare.name, dir_fd=spare.folder)
    elif entry.is_link:
        os.symlink(store.read(entry.id), spare.name, dir_fd=spare.folder)
    else:
        with open(spare.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.writelines(store.chunks(entry.id))
            file.flush()
            if replaced:
                _copy_attributes(replaced, file.fileno())
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
            if hasattr(os, "posix_fadvise"):
                # Starts the write to disk without waiting, so that the syncs find little left to do.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        os.chown(spare.name, *step.owner, dir_fd=spare.folder, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL, errno.ENOTSUP):
            raise
        # An owner that this process may not give is one that the user's own editor would lose as well.


def _copy_attributes(source: Path, target: int) -> None:
    """Without its access list, a file's group would gain whatever that list gave to anyone."""
    if hasattr(os, "listxattr"):
        with contextlib.suppress(OSError):
            for name in os.listxattr(source, follow_symlinks=False):
                if name.startswith(("user.", "system.posix_acl_access", "security.selinux")):
                    os.setxattr(target, name, os.getxattr(source, name, follow_symlinks=False))
