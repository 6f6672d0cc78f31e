"""Which hosts and addresses an allowlist lets through. Nothing here touches the network."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

WEB_PORTS = (80, 443)

_ENTRY = r"(\[[0-9a-f:.]+\]|\*|(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*)\.?(?::([0-9]{1,5}))?"
_CARRY_IPV4 = ("64:ff9b::/96", "::/96", "::ffff:0:0:0/96")


class Target(NamedTuple):
    host: str
    """In lower case; an address is in its shortest form, without brackets."""
    port: int | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"


def parse(entry: str) -> Target:
    """Reads `host`, `*.host`, `*` or an address, with or without `:port`."""
    found = re.fullmatch(_ENTRY, entry.lower()) if len(entry) < 300 else None
    if not found or not 0 < int(found[2] or 1) < 65536 or (found[1][0] == "[" and not address(found[1][1:-1])):
        raise ValueError('expected a host such as "example.com", "*.example.com" or "10.0.0.5:5432"')
    host = found[1].strip("[]")
    return Target(str(address(host) or host), int(found[2]) if found[2] else None)


def address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        found = ip_address(host)
    except ValueError:
        return None
    return (found.ipv4_mapped or found) if isinstance(found, IPv6Address) else found


def is_public(ip: IPv4Address | IPv6Address) -> bool:
    if isinstance(ip, IPv6Address):
        if any(ip in IPv6Network(network) for network in _CARRY_IPV4):
            return is_public(IPv4Address(ip.packed[-4:]))
        if ip.sixtofour:
            return is_public(ip.sixtofour)
        if ip not in IPv6Network("2000::/3"):
            return False
    return ip.is_global and not ip.is_multicast


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        parsed = map(parse, entries)
        self.targets = {Target(host, each) for host, port in parsed for each in ((port,) if port else WEB_PORTS)}

    def lists(self, target: Target) -> bool:
        labels = target.host.split(".")
        wider = [] if address(target.host) else [".".join(["*", *labels[at:]]) for at in range(1, len(labels))]
        return any((host, target.port) in self.targets for host in (target.host, *wider, "*"))

    def admits(self, resolved: str, port: int | None) -> bool:
        """Whether a listed name may lead to this address."""
        ip = address(resolved)
        return ip is not None and (is_public(ip) or (str(ip), port) in self.targets)

    def loopback(self) -> dict[int, Target]:
        """The listed ports of the host's own loopback. 127.0.0.1 sorts first, and so wins."""
        own = (target for target in sorted(self.targets, reverse=True) if target.host in ("127.0.0.1", "localhost"))
        return {target.port: target for target in own if target.port}
