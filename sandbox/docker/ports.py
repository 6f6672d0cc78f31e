"""Ports inside a container that has no network, led to Unix sockets here.

The bytes travel over the daemon's own API, so the daemon may be in a virtual machine or on another host. The command
can tamper with the program that answers, so no reply is trusted: all it can get is a connection to a listed socket.
"""

import contextlib
import os
import select
import socket
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from ..protocol import SandboxError
from .stream import Stream
from .syscalls import BUFFER, BUFFER_SIZE, Program

_CONNECTIONS = 256
"""More than this wait to be accepted."""
# Linux's values, whatever this machine is.
_IN, _OUT, _NO_BLOCK, _NO_SIGNAL, _INET, _STREAM, _WRITING = 1, 4, 0o4000, 0x4000, 2, 1, 1
_WOULD_BLOCK = -11
_POLL = struct.Struct("<ihh")


@dataclass(slots=True)
class _Connection:
    """A direction is read only when its buffer is empty, so a slow reader holds up nobody else."""

    outer: socket.socket
    inward: bytes = b""
    outward: bytes = b""
    inner_ended: bool = False
    outer_ended: bool = False

    def inner_events(self) -> int:
        return (0 if self.outward or self.inner_ended else _IN) | (_OUT if self.inward else 0)

    def outer_events(self) -> int:
        return (0 if self.inward or self.outer_ended else select.POLLIN) | (select.POLLOUT if self.outward else 0)


class Ports:
    """They are open once this is made. It serves them until the container ends."""

    def __init__(self, stream: Stream, program: Program, ports: Mapping[int, str]) -> None:
        self._stream, self._program = stream, program
        self._replies = bytearray()
        self._connections: dict[int, _Connection] = {}
        try:
            self._listeners = {self._listen(port): path for port, path in ports.items()}
        except (OSError, EOFError) as error:
            raise SandboxError(f"The container's ports could not be opened: {error}") from error
        stream.wait_at_most(None)
        self.thread = threading.Thread(target=self._serve, name="mea-ports", daemon=True)
        self.thread.start()

    def _take(self, size: int) -> bytes:
        while len(self._replies) < size:
            self._replies += self._stream.frame()[1]
        data = bytes(self._replies[:size])
        del self._replies[:size]
        return data

    def _result(self) -> int:
        return int.from_bytes(self._take(8), "little", signed=True)

    def _call(self, call: str, *arguments: int, data: bytes = b"") -> int:
        self._stream.send(self._program.request(call, *arguments, data=data))
        return self._result()

    def _buffer(self, size: int) -> bytes:
        self._stream.send(self._program.request("write", 1, BUFFER, size))
        return self._take(size + 8)[:size]

    def _listen(self, port: int) -> int:
        address = struct.pack("<H", _INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
        listener = self._call("socket", _INET, _STREAM | _NO_BLOCK)
        if self._call("bind", listener, BUFFER, len(address), data=address) or self._call("listen", listener, 1024):
            raise OSError(f"port {port} was refused")
        return listener

    def _serve(self) -> None:
        with contextlib.suppress(OSError, EOFError, struct.error):
            while True:
                self._turn()
        for connection in self._connections.values():
            connection.outer.close()

    def _turn(self) -> None:
        ready = self._wait()
        for inner, connection in list(self._connections.items()):
            try:
                self._exchange(inner, connection, inner in ready)
                over = connection.inner_ended and connection.outer_ended
            except OSError:
                over = True
            if over:
                self._connections.pop(inner).outer.close()
                self._call("close", inner)
        for listener in ready & self._listeners.keys():
            self._accept(listener)

    def _wait(self) -> set[int]:
        """Until either side has something to do. Returns the descriptors that are ready inside."""
        wanted = {0: _IN} | {inner: events for inner, c in self._connections.items() if (events := c.inner_events())}
        if len(self._connections) < _CONNECTIONS:
            wanted |= dict.fromkeys(self._listeners, _IN)
        table = b"".join(_POLL.pack(inner, events, 0) for inner, events in wanted.items())
        self._stream.send(self._program.request("ppoll", BUFFER, len(wanted), data=table))
        poll = select.poll()
        poll.register(self._stream, select.POLLIN)
        for connection in self._connections.values():
            if events := connection.outer_events():
                poll.register(connection.outer, events)
        if not self._replies:
            poll.poll()
        # The program also waits on its input, so asking for the table wakes it.
        self._stream.send(self._program.request("write", 1, BUFFER, len(table)))
        _, table, _ = self._result(), self._take(len(table)), self._result()
        return {inner for inner, _, events in _POLL.iter_unpack(table) if events}

    def _accept(self, listener: int) -> None:
        inner = self._call("accept4", listener, 0, 0, _NO_BLOCK)
        if inner < 0 or inner in self._connections:
            return
        try:
            self._connections[inner] = _Connection(_connect(self._listeners[listener]))
        except OSError:
            self._call("close", inner)

    def _exchange(self, inner: int, connection: _Connection, ready: bool) -> None:
        if ready and connection.inner_events() & _IN:
            count = self._moved("read", inner, BUFFER, BUFFER_SIZE)
            if count:
                connection.outward = self._buffer(min(count, BUFFER_SIZE))
            elif count == 0:
                connection.inner_ended = True
                with contextlib.suppress(OSError):
                    connection.outer.shutdown(socket.SHUT_WR)
        if connection.outward:
            try:
                connection.outward = connection.outward[connection.outer.send(connection.outward) :]
            except BlockingIOError:
                pass
            except ConnectionError:  # The server may have answered early, and that answer is still to be read.
                connection.outward = b""
        if connection.outer_events() & select.POLLIN:
            with contextlib.suppress(BlockingIOError):
                connection.inward = connection.outer.recv(BUFFER_SIZE)
                if not connection.inward:
                    connection.outer_ended = True
                    self._call("shutdown", inner, _WRITING)
        if data := connection.inward:
            connection.inward = data[self._moved("sendto", inner, BUFFER, len(data), _NO_SIGNAL, data=data) or 0 :]

    def _moved(self, call: str, *arguments: int, data: bytes = b"") -> int | None:
        """A count of bytes, or None if the call would block."""
        count = self._call(call, *arguments, data=data)
        if count < 0 and count != _WOULD_BLOCK:
            raise ConnectionResetError
        return None if count < 0 else count


def _connect(path: str) -> socket.socket:
    outer = socket.socket(socket.AF_UNIX)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        # A socket's address holds about a hundred bytes, and the state folder's path may be longer.
        short = f"/proc/self/fd/{folder}"
        outer.settimeout(None)
        outer.connect(f"{short}/{os.path.basename(path)}" if os.path.isdir(short) else path)
        outer.setblocking(False)
    except OSError:
        outer.close()
        raise
    finally:
        os.close(folder)
    return outer
