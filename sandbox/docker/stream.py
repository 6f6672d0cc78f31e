"""The connection to a container's standard streams."""

import contextlib
import socket
import struct
from typing import Any

STDOUT, STDERR = 1, 2


class Stream:
    """Made from what the SDK returns for an attach or an exec."""

    def __init__(self, attached: Any, *, framed: bool = True) -> None:
        self._attached, self.framed = attached, framed
        self._socket = getattr(attached, "_sock", attached)

    def fileno(self) -> int:
        return self._socket.fileno()

    def wait_at_most(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def frame(self) -> tuple[int, bytes]:
        """A piece of output, after the number of its stream. Raises `EOFError` at the end."""
        if not self.framed:
            return STDERR, self._some(65536)
        number, size = struct.unpack(">B3xI", self._exactly(8))
        return number, self._exactly(size)

    def _some(self, size: int) -> bytes:
        if data := self._socket.recv(size):
            return data
        raise EOFError("the stream ended")

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self._some(size - len(data))
        return data

    def shutdown(self, how: int) -> None:
        with contextlib.suppress(OSError):
            if isinstance(self._socket, socket.socket):
                socket.socket.shutdown(self._socket, how)  # TLS's own method would stop decrypting.
            else:
                self._socket.shutdown(how)

    def close(self) -> None:
        self.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(AttributeError, OSError, ValueError):
            self._attached._response.close()
        self._socket.close()
