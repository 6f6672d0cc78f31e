"""The large files that a command wrote. Its audit comes next, and moving one there saves copying it from the store."""

import os
import stat

from .. import checkout
from ..files import remove, strip_attributes
from ..store import LARGE, Entry, Store


class Spares:
    """One slot's. They last until its next move."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._held: set[str] = set()

    def keep(self, path: str, entry: Entry, st: os.stat_result) -> None:
        """Take away a file that has just been stored, if nothing but its bytes would come with it."""
        if st.st_size > LARGE and st.st_nlink == 1 and st.st_uid == os.geteuid():
            os.chmod(path, stat.S_IRUSR | stat.S_IWUSR)
            strip_attributes(path)
            os.makedirs(self._folder, exist_ok=True)
            os.rename(path, f"{self._folder}/{entry.id}")
            self._held.add(entry.id)

    def write(self, path: str, entry: Entry, mtime: int) -> None:
        """`checkout.write`, from a spare if there is one."""
        if entry.id not in self._held:
            checkout.write(self._store, path, entry, mtime)
            return
        self._held.remove(entry.id)
        os.rename(f"{self._folder}/{entry.id}", path)
        os.chmod(path, stat.S_IMODE(entry.mode))
        os.utime(path, (mtime, mtime))

    def clear(self) -> None:
        while self._held:
            remove(f"{self._folder}/{self._held.pop()}")
