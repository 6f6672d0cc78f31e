"""Listening: in the foreground for `mea serve`, or in a thread beside a run."""

import contextlib
import fcntl
import html
import ipaddress
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import uvicorn

from ..errors import MeaError, plainly
from ..home import home
from .access import Access
from .app import application
from .desk import Desk
from .policy import TOKEN_VARIABLE, Policy


class Server(uvicorn.Server):
    def __init__(self, desk: Desk, listener: socket.socket, access: Access) -> None:
        config = uvicorn.Config(
            application(desk, access),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            # Longer than clients and proxies keep an idle connection, or a request could meet its closing.
            timeout_keep_alive=125,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self.desk, self._listener, self._access = desk, listener, access

    @property
    def address(self) -> str:
        host, port = self._listener.getsockname()[:2]
        host = "localhost" if ipaddress.ip_address(host).is_unspecified else host
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"

    @property
    def link(self) -> str:
        """A browser sends what follows `#` to nobody."""
        return f"{self.address}#token={quote(self._access.token, safe='')}"

    def listen(self) -> None:
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.desk.closing.set()
        await super().shutdown(sockets)


def chosen_token() -> str | None:
    if (token := os.environ.get(TOKEN_VARIABLE)) and not re.fullmatch(r"[!-~]+", token):
        raise MeaError(f"{TOKEN_VARIABLE} can't be sent in a header. Use printable ASCII without spaces.")
    return token or None


@contextlib.contextmanager
def opened(
    policy: Policy, host: str, port: int, at_once: int, token: str | None = None, names: Sequence[str] = ()
) -> Iterator[Server]:
    token = token or secrets.token_urlsafe(24)
    with _listener(host, port) as listener, contextlib.ExitStack() as stack:
        queue = None if policy.personal else stack.enter_context(_queue_file())
        desk = Desk(policy, token, queue, at_once)
        stack.callback(desk.queue.close)
        exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        yield Server(desk, listener, Access(token, frozenset(name.lower() for name in (host, *names)), exposed))


def _listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = plainly(error)
        raise MeaError(f"Can't listen on {host} port {port}: {cause}. Choose another `--host` or `--port`.") from None
    # Connections inherit it. Without it, a body waits for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def _queue_file() -> Iterator[Path]:
    (folder := home() / "service").mkdir(0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MeaError(f"Another `mea serve` is using {home()}. Stop it, or set another MEA_HOME.") from None
        yield folder / "queue.db"


@contextlib.contextmanager
def in_background(root: Path) -> Iterator[str]:
    policy = Policy((os.path.realpath(root),), personal=True)
    with opened(policy, "127.0.0.1", 0, at_once=4) as server:
        thread = threading.Thread(target=server.listen, name="mea-dashboard", daemon=True)
        thread.start()
        try:
            with _in_browser(link := f"{server.link}&follow"):
                yield link
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def _in_browser(link: str) -> Iterator[None]:
    """By way of a private file, since every user of the machine can read a browser's command line."""
    # Without a screen, the choice would be a text browser, which takes over the terminal.
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        yield
        return
    with tempfile.NamedTemporaryFile("w", prefix="mea-", suffix=".html") as page:
        page.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">')
        page.flush()
        threading.Thread(target=webbrowser.open, args=[Path(page.name).as_uri()], daemon=True).start()
        yield
