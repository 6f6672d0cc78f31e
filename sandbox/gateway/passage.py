"""What callers see of the gateway. The event loop and the HTTP libraries load only once a passage needs them."""

import contextlib
import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from .hosts import Allowlist

if TYPE_CHECKING:
    from .server import Server

FIRST_PORT = 61080
"""Above the ports that Linux hands out by itself."""

_LONGEST_ADDRESS = 100

Resolver = Callable[[str], Awaitable[Sequence[str]]]


class Reader(Protocol):
    def feed(self, data: bytes, /) -> None:
        """The next piece of the body, decompressed and masked."""

    def end(self) -> None:
        """Called once, also when the response is cut off."""


Tap = Callable[[str, str, int, Mapping[str, str]], Reader]
"""Given a response's method, path with query, status and lower-case headers. It runs on the gateway's thread.

An upstream that can't be reached gives 502, with the body `{"error": {"message": ...}}`.
"""


@dataclass(frozen=True, slots=True)
class Handle:
    """A key that a sandbox can use, for requests at or below the URL `upstream`, and can't read."""

    name: str
    value: str = field(repr=False)
    upstream: str
    header: str = "Authorization"
    prefix: str = "Bearer "
    tap: Tap | None = None
    is_withdrawn: Callable[[], bool] | None = None
    """Asked before each request, on the gateway's thread."""


class Passage:
    """One sandbox's way out."""

    def __init__(self, hosts: Sequence[str], handles: Sequence[Handle]) -> None:
        self.allowlist = Allowlist(hosts)
        self.forwards = self.allowlist.loopback()
        """Clients pass by the proxy for loopback, so a listed port of the host's appears inside under its number."""
        free = (port for port in itertools.count(FIRST_PORT) if port not in self.forwards)
        self.proxy = next(free) if hosts or handles else None
        """Even with no host to reach, since a client gives up on a refusal but waits minutes on a missing network."""
        self.handles = dict(zip(free, handles, strict=False))
        self.ports: dict[int, str] = {}
        """For `Launch.ports`."""
        self.refused: list[str] = []
        """Each as `host:port`, in the order first asked for."""

    @property
    def env(self) -> dict[str, str]:
        if self.proxy is None:
            return {}
        url = f"http://127.0.0.1:{self.proxy}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost,::1"}
        return lower | {name.upper(): value for name, value in lower.items()} | {"NODE_USE_ENV_PROXY": "1"}

    def base_url(self, name: str) -> str:
        """What stands for the handle's upstream inside. It has the same path, less a final slash."""
        port = {handle.name: port for port, handle in self.handles.items()}[name]
        return f"http://127.0.0.1:{port}{urlsplit(self.handles[port].upstream).path.rstrip('/')}"

    def placeholder(self, name: str) -> str:
        return f"mea-placeholder-{name}"


@contextlib.contextmanager
def socket_address(path: str) -> Iterator[str]:
    """What to bind or connect to for a Unix socket, whose path may be longer than an address can be."""
    parent, name = os.path.split(path)
    folder = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield path if len(os.fsencode(path)) <= _LONGEST_ADDRESS else f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


class Gateway:
    """Keeps its sockets in `folder`, which several may share. Safe to share between threads."""

    def __init__(self, folder: str | Path, resolve: Resolver | None = None) -> None:
        self._folder, self._resolve = Path(folder), resolve
        self._lock = threading.Lock()
        self._server: Server | None = None

    @contextlib.contextmanager
    def open(self, hosts: Sequence[str] = (), handles: Sequence[Handle] = ()) -> Iterator[Passage]:
        """Leaving the block cuts the passage's connections, and every tap has ended by then."""
        passage = Passage(hosts, handles)
        with self._started().serving(passage) if hosts or handles else contextlib.nullcontext():
            yield passage

    def _started(self) -> "Server":
        with self._lock:
            if self._server is None:
                from .server import Server

                self._server = Server(self._folder, self._resolve)
            return self._server

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.close()
                self._server = None
