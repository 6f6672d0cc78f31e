"""A folder that lasts as long as its process. What a dead process left is removed by the next."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import threading
from pathlib import Path

from ..files import locked, remove

_REMOVERS = 4


class Scratch:
    def __init__(self, snapshots: Path) -> None:
        (shared := snapshots / "scratch").mkdir(parents=True, exist_ok=True)
        with locked(snapshots / "scratch.lock"):
            # A long run leaves much behind, and its resume should not wait for that.
            self._reclaiming = threading.Thread(target=_remove_claimed, args=(_claim_abandoned(shared),))
            self._reclaiming.start()
            self.path = Path(tempfile.mkdtemp(dir=shared))
            self.lock = os.open(self.path, os.O_RDONLY)
            """Whoever holds a copy of it keeps the folder from being reclaimed."""
            fcntl.flock(self.lock, fcntl.LOCK_EX)

    def close(self) -> None:
        # Side by side. Whatever they leave is removed below.
        folders = list(self.path.iterdir())
        commands = [["rm", "-rf", "--", *folders[n::_REMOVERS]] for n in range(min(_REMOVERS, len(folders)))]
        for removal in [subprocess.Popen(argv, stderr=subprocess.DEVNULL) for argv in commands]:
            removal.wait()
        remove(self.path)
        os.close(self.lock)
        self._reclaiming.join()


def reclaim(scratch: Path) -> None:
    """Remove the scratch of processes that are gone."""
    _remove_claimed(_claim_abandoned(scratch))


def _claim_abandoned(scratch: Path) -> list[tuple[Path, int]]:
    """A live process holds a lock on its folder. Each other folder comes with the descriptor that now locks it."""
    claimed = []
    for folder in scratch.iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                claimed.append((folder, descriptor))
            except BlockingIOError:
                os.close(descriptor)
    return claimed


def _remove_claimed(claimed: list[tuple[Path, int]]) -> None:
    for folder, descriptor in claimed:
        # What can't be removed now is found again by the next run.
        with contextlib.suppress(OSError):
            remove(folder)
        os.close(descriptor)
