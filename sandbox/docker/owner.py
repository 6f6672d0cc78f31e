"""Whose containers and volumes are whose, and the removal of those whose process is gone.

An owner is a locked folder in the state folder. All that it makes in the daemon carries the folder's name as a label,
so nothing of another run, user or tool is ever touched.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import locked, remove
from ..protocol import SandboxError

if TYPE_CHECKING:
    from docker import APIClient


class Owner:
    def __init__(self, state: Path, where: Mapping[str, str]) -> None:
        self.name = uuid.uuid4().hex[:16]
        self.folder = state / "docker" / self.name
        self.labels = {"mea.owner": self.name, "mea.state": os.fsencode(state).decode(errors="replace")}
        self.folder.parent.mkdir(exist_ok=True)
        with locked(state / "docker/lock"):
            self.folder.mkdir(0o700)
            self._lock = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.folder / "daemon.json").write_text(json.dumps(where))
        # It waits for the lock, which the kernel hands over however this process ends.
        self._heir = subprocess.Popen(
            [sys.executable, "-m", __name__, self.folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def close(self, *, tidy: bool) -> None:
        """Unless all is `tidy`, the heir goes on trying."""
        if tidy:
            self._heir.kill()
            self._heir.wait()
            remove(self.folder)
        os.close(self._lock)


def sweep(api: "APIClient", owner: str) -> None:
    from .engine import remove_container, translated

    ours = {"label": f"mea.owner={owner}"}
    with translated("remove containers"):
        for container in api.containers(all=True, quiet=True, filters=ours):
            remove_container(api, container["Id"])
        for volume in api.volumes(ours)["Volumes"] or ():
            api.remove_volume(volume["Name"], force=True)


def _settle(folder: Path, *, wait: bool) -> None:
    """Raises `BlockingIOError` for a live owner, unless told to wait for its end."""
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if text := _address(folder):
            from .engine import connect

            with contextlib.closing(connect(json.loads(text))) as api:
                sweep(api, folder.name)
                if wait:
                    time.sleep(1)  # The daemon may still have been at work on the owner's last request.
                    sweep(api, folder.name)
        remove(folder)
    finally:
        os.close(lock)


def _address(folder: Path) -> str:
    return (folder / "daemon.json").read_text() if (folder / "daemon.json").exists() else ""


def reclaim(state: Path, where: Mapping[str, str] | None = None) -> int:
    """Clear up after dead owners, on every daemon or only at `where`, and count them. An absent daemon's are kept."""
    if not (state / "docker").is_dir():
        return 0
    with locked(state / "docker/lock"):
        folders = [path for path in (state / "docker").iterdir() if path.is_dir()]
    count = 0
    for folder in folders:
        with contextlib.suppress(BlockingIOError, FileNotFoundError, SandboxError):
            if where is None or _address(folder) == json.dumps(where):
                _settle(folder, wait=False)
                count += 1
    return count


if __name__ == "__main__":
    for pause in (0.5, 2, 10):
        with contextlib.suppress(SandboxError):
            _settle(Path(sys.argv[1]), wait=True)
            break
        time.sleep(pause)
