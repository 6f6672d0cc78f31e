"""A throwaway copy of a dependency folder, where no overlay can give one."""

import os
import shutil
import stat
import subprocess
import threading

from .. import checkout
from ..files import remove
from .watch import Watch

_ONE_AT_A_TIME = threading.Lock()
"""Two threads that walk large folders at once spend most of their time passing the interpreter's lock."""


class Mirror:
    def __init__(self, source: str, folder: str) -> None:
        self.folder = folder
        self._source = source
        os.makedirs(folder, checkout.FOLDER_MODE)
        self._watch = Watch(folder)
        # cp is several times faster, but as root it would keep another user's ownership.
        copied = os.geteuid() != 0 or os.stat(source).st_uid == 0
        if copied and subprocess.run(["cp", "-RPp", f"{source}/.", folder], capture_output=True).returncode:
            copied = False
            remove(folder)
            os.mkdir(folder, checkout.FOLDER_MODE)
        self._watch.listen(each_file=False)
        with _ONE_AT_A_TIME:
            for name in os.listdir(folder if copied else source):
                self._note(name) if copied else self._restore(name)
        self._watch.settle()

    def _note(self, path: str) -> None:
        for name in os.listdir(f"{self.folder}/{path}") if self._watch.note(path) else ():
            self._note(f"{path}/{name}")

    def _restore(self, path: str) -> None:
        source, target = f"{self._source}/{path}", f"{self.folder}/{path}"
        try:
            mode = os.lstat(source).st_mode
            if stat.S_ISDIR(mode):
                names = os.listdir(source)
                os.mkdir(target, checkout.FOLDER_MODE)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                names = []
                shutil.copy2(source, target, follow_symlinks=False)
            else:
                return
        except (FileNotFoundError, PermissionError):
            return
        self._watch.note(path)
        for name in names:
            self._restore(f"{path}/{name}")

    def reset(self) -> list[str]:
        """Undo the command's writes, and return where they were."""
        with _ONE_AT_A_TIME:
            touched = list(self._watch.touched())
        for path in touched:
            remove(f"{self.folder}/{path}")
            self._watch.forget(path)
            self._restore(path)
        self._watch.settle()
        return touched

    def close(self) -> None:
        self._watch.close()
