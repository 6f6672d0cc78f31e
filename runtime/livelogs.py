"""The output of the commands that are running, as files in the run's folder for other processes to read."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..sandbox.files import remove
from ..scheduler.placement import Placement
from .home import RunFolder

PERIOD = 1.0


def name(contract: str) -> str:
    return hashlib.sha256(os.fsencode(contract)).hexdigest()[:16]


def read_live(folder: RunFolder, contract: str) -> bytes | None:
    """None unless a command of the contract is running and has printed something."""
    try:
        data = (folder.path / "live" / name(contract)).read_bytes()
    except FileNotFoundError:
        return None
    return data if folder.has_driver() else None


async def follow(placement: Placement[Any, Any], folder: RunFolder) -> None:
    """Keep the files fresh until it is cancelled."""
    live = folder.path / "live"
    try:
        while True:
            await asyncio.sleep(PERIOD)
            running = await placement.live()
            with contextlib.suppress(OSError):  # A full disk is for the ledger to report.
                _refresh(live, running)
    finally:
        remove(live)


def _refresh(live: Path, running: Mapping[str, bytes | None]) -> None:
    live.mkdir(exist_ok=True)
    for ended in set(os.listdir(live)) - running.keys():
        (live / ended).unlink()
    for job, output in running.items():
        if output is not None:
            (live / "new").write_bytes(output)
            (live / "new").replace(live / job)
