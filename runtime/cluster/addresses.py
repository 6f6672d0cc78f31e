"""Checks addresses before Ray gets them, since it answers a wrong one late, obscurely or not at all."""

import os
import socket
from urllib.parse import urlsplit

from ..errors import MeaError, plainly

REACH_SECONDS = 5
_GRPC_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_GRPC_ANSWER = b"\x04"
"""The type of a server's first frame, SETTINGS, which is its fourth byte."""


class UnreachableError(MeaError):
    """Nothing that looks like Ray answers at an address."""

    def __init__(self, address: str, reason: str) -> None:
        remedy = "Check that its head is running, or use `--ray local`."
        super().__init__(f"Can't reach Ray at {address}: {reason}. {remedy}")
        self.reason = reason


def reach(address: str) -> str:
    """The address in numbers. Ray would try one that doesn't answer for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), REACH_SECONDS) as peer:
            if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
                peer.sendall(_GRPC_GREETING)
                if peer.makefile("rb").read(4)[3:] != _GRPC_ANSWER:
                    raise OSError("what answers there is not Ray's head, whose port is usually 6379")
            host, port = peer.getpeername()[:2]
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    except ValueError:
        raise MeaError(
            f"{address!r} is not a Ray address that mea can use. Give `local`, `auto`, or the head's HOST:PORT."
        ) from None
    except OSError as error:
        raise UnreachableError(address, plainly(error)) from error


def free_port(port: int) -> int:
    """Otherwise Ray would take a head that is there already for the one that it has started."""
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        raise MeaError(
            f"The head can't use port {port}: {plainly(error)}. "
            "If a head is running there, `--join` it. Otherwise choose another `--port`."
        ) from None
    return port


def own_address(given: str | None, head: str | None) -> str:
    """Left to itself, Ray would look for a route to a public address."""
    try:
        if head and not given:
            host, _, port = head.rpartition(":")
            with socket.create_connection((host.strip("[]"), int(port)), REACH_SECONDS) as peer:
                return peer.getsockname()[0]
        with socket.create_server((given or socket.gethostname(), 0)) as here:
            found = here.getsockname()[0]
    except (OSError, UnicodeError) as error:
        cause = plainly(error)
        raise MeaError(f"Can't use {given or 'its name'} as this machine's address: {cause}. Give `--ip`.") from None
    if found == "0.0.0.0" or (not given and found.startswith("127.")):
        raise MeaError(f"Other nodes can't reach this machine as {found}. Give its address with `--ip`.")
    return found
