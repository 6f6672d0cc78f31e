"""Carries connections from listeners in a sandbox's network to Unix sockets outside it."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Iterable

_CONNECTIONS = 256
"""Open at once on one port. Later ones wait, so a sandbox cannot use up the driver's descriptors."""


class Relay:
    """Serves each `(listener, path)` from a thread, and owns the listeners."""

    def __init__(self, routes: Iterable[tuple[int, str]]) -> None:
        self._routes = [(socket.socket(fileno=listener), path) for listener, path in routes]
        self._loop = asyncio.new_event_loop()
        self._done = asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._serve(),), daemon=True)
        self._thread.start()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            for listener, path in self._routes:
                group.create_task(_accept(listener, path, group))
            await self._done.wait()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._done.set)
        self._thread.join()
        self._loop.close()
        for listener, _ in self._routes:
            listener.close()


async def _accept(listener: socket.socket, path: str, group: asyncio.TaskGroup) -> None:
    listener.setblocking(False)
    room = asyncio.Semaphore(_CONNECTIONS)
    while await room.acquire():
        try:
            inner, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            room.release()
            await asyncio.sleep(0.1)
        else:
            group.create_task(_join(inner, path)).add_done_callback(lambda _, s=inner: (s.close(), room.release()))


async def _join(inner: socket.socket, path: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as outer:
        inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outer.setblocking(False)
        while not _connect(outer, path):
            await asyncio.sleep(0.01)
        await asyncio.gather(_copy(inner, outer), _copy(outer, inner))


def _connect(outer: socket.socket, path: str) -> bool:
    """False while the server's queue is full."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # An address holds 107 bytes, and a path may be longer.
    try:
        outer.connect(f"/proc/self/fd/{handle}")
    except BlockingIOError:
        return False
    finally:
        os.close(handle)
    return True


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while chunk := await loop.sock_recv(source, 1 << 18):
            await loop.sock_sendall(sink, chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
