"""A lane's network namespace. Making and destroying one is a fifth of a launch, so one that nobody used is kept."""

import _socket
import fcntl
import os

from . import kernel

_SET_FLAGS, _LOOPBACK_UP = 0x8914, b"lo".ljust(16, b"\0") + b"\1".ljust(24, b"\0")
_TABLES = ("sockstat", "snmp", "snmp6", "ip6_flowlabel")
"""All that a process with no privilege can leave: a socket, whatever comes of trying to send, or a flow label."""


class Loopback:
    """Belongs to one thread, whose children are born in the namespace. Their user namespaces have no power over it."""

    def __init__(self) -> None:
        self._tables: list[int] = []
        self._new: list[bytes] | None = None

    def renew(self) -> None:
        """Put this thread in a namespace that has only a loopback, and is as it was made."""
        if self._state() == self._new:
            return
        self.close()
        kernel.unshare(kernel.NEW_NETWORK)
        control = _socket.socket(type=_socket.SOCK_DGRAM)
        try:
            fcntl.ioctl(control.fileno(), _SET_FLAGS, _LOOPBACK_UP)
        finally:
            control.close()
        paths = [f"/proc/thread-self/net/{name}" for name in _TABLES]
        self._tables = [os.open(path, os.O_RDONLY) for path in paths if os.path.exists(path)]  # IPv6 may be off.
        self._new = self._state() or None  # With nothing to go by, it serves once.

    def _state(self) -> list[bytes]:
        texts = [os.pread(table, 4096, 0) for table in self._tables]
        # Past its first line, the first table counts the sockets of the whole machine.
        return [text.partition(b"\n")[0] for text in texts[:1]] + texts[1:]

    def close(self) -> None:
        self._new = None
        while self._tables:
            os.close(self._tables.pop())
