"""The gateway's thread: one event loop that listens on the sockets of every open passage."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from . import outside
from .passage import Passage, Resolver, socket_address
from .routes import Routes

T = TypeVar("T")

MOST_CONNECTIONS = 256
"""At once, on one port of one passage. Further ones wait, so that a sandbox can't use up the driver's descriptors."""


class Server:
    def __init__(self, folder: Path, resolve: Resolver | None) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder, self._resolve, self._outside = folder, resolve or outside.resolve, outside.Outside()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mea-gateway", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def serving(self, passage: Passage) -> Iterator[None]:
        routes = Routes(passage, self._outside, self._resolve)
        with contextlib.ExitStack() as stack:
            listeners = {}
            for port in filter(None, (passage.proxy, *passage.forwards, *passage.handles)):
                path = self._folder / os.urandom(8).hex()
                listeners[port] = stack.enter_context(_listening(path))
                passage.ports[port] = str(path)
            tasks = self._call(_start(listeners, routes))
            try:
                yield
            finally:
                self._call(_cancel(tasks))

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        self._call(self._outside.close())
        self._call(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        with socket_address(str(path)) as address:
            listener.bind(address)
        try:
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def _start(listeners: dict[int, socket.socket], routes: Routes) -> set[asyncio.Task[None]]:
    """Returns the passage's tasks, as a set that follows its connections."""
    loop, tasks = asyncio.get_running_loop(), set()

    async def accept(port: int, listener: socket.socket) -> None:
        places = asyncio.Semaphore(MOST_CONNECTIONS)
        while await places.acquire():
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                places.release()
                await asyncio.sleep(0.1)  # Out of descriptors, for now.
                continue
            tasks.add(task := loop.create_task(_serve(routes, port, connection)))
            task.add_done_callback(tasks.discard)
            task.add_done_callback(lambda _: places.release())

    tasks.update(loop.create_task(accept(port, listener)) for port, listener in listeners.items())
    return tasks


async def _serve(routes: Routes, port: int, connection: socket.socket) -> None:
    # Whatever goes wrong ends this connection alone, which is how its client learns of it.
    with contextlib.suppress(Exception):
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        writer.transport.set_write_buffer_limits(0)
        try:
            await routes.serve(port, (reader, writer))
        finally:
            writer.transport.abort()


async def _cancel(tasks: set[asyncio.Task[None]]) -> None:
    # Again until all are gone: a library that is just timing something out can swallow a cancellation.
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.1)
