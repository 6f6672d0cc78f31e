"""A run's ledger as server-sent events. It polls the file, since the driver may be any process."""

import asyncio
import time
from collections.abc import AsyncIterator

from ..errors import MeaError
from ..home import RunFolder
from ..ledger import encode
from .desk import Desk
from .reading import events_after

_AT_ONCE = 500
_POLL_SECONDS = 0.2
_QUIET_SECONDS = 15
"""After this long without an event, a comment keeps proxies from closing the stream."""


async def events(desk: Desk, folder: RunFolder, seq: int) -> AsyncIterator[bytes]:
    """Ends with the event `end` once the run is at rest, and without it if the service stops first."""

    def look() -> tuple[bool, list[tuple[int, bytes]]]:
        # Asked first, so that the last events are not missed.
        return desk.catalogue.is_active(folder), events_after(folder, seq, _AT_ONCE)

    yield b"retry: 1000\n\n"
    began = spoke = time.monotonic()
    while not desk.closing.is_set():
        try:
            active, rows = await asyncio.to_thread(look)
        except MeaError:
            active, rows = False, []
        if rows:
            seq, spoke = rows[-1][0], time.monotonic()
            yield b"".join(b"id: %d\ndata: %s\n\n" % row for row in rows)
        elif not active:
            if folder.path.exists():
                yield b"event: end\ndata: %s\n\n" % encode(await asyncio.to_thread(desk.catalogue.describe, folder))
            return
        elif time.monotonic() - spoke > _QUIET_SECONDS:
            spoke = time.monotonic()
            yield b":\n\n"
        if len(rows) < _AT_ONCE:
            # Often at first, so that waiting adds little to a short run.
            await asyncio.sleep(min(0.02 + (time.monotonic() - began) / 40, _POLL_SECONDS))
