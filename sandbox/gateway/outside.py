"""The host's side of a connection, with the host's own resolver, proxies and certificate authorities."""

import asyncio
import base64
import functools
import os
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from urllib.request import getproxies_environment, proxy_bypass_environment  # pyright: ignore

import h11
import httpx

from .hosts import Target, address
from .wire import Headers, Stream, next_event

CONNECT_SECONDS = 30

_CA_FILES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


async def resolve(host: str) -> Sequence[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class Outside:
    def __init__(self) -> None:
        self._proxies = getproxies_environment()
        self._transports: dict[tuple[str | None, str], httpx.AsyncHTTPTransport] = {}

    def proxy_for(self, scheme: str, target: Target) -> str | None:
        ip = address(target.host)
        if target.host == "localhost" or (ip and ip.is_loopback):
            return None
        proxy = self._proxies.get(scheme) or self._proxies.get("all")
        if not proxy or proxy_bypass_environment(str(target), self._proxies):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if not any(ssl.get_default_verify_paths()[:2]):
            context = httpx.create_ssl_context()
        for path in filter(None, map(os.environ.get, _CA_FILES)):
            context.load_verify_locations(path)
        return context

    async def connect(self, target: Target, addresses: Sequence[str]) -> Stream:
        """A connection to one of the addresses, or through the host's proxy to the name."""
        if proxy := self.proxy_for("https", target):
            return await asyncio.wait_for(self._tunnel(httpx.Proxy(proxy), target), CONNECT_SECONDS)
        for each in addresses[:-1]:
            try:
                return await asyncio.wait_for(asyncio.open_connection(each, target.port), CONNECT_SECONDS / 6)
            except OSError:
                continue
        return await asyncio.wait_for(asyncio.open_connection(addresses[-1], target.port), CONNECT_SECONDS)

    async def _tunnel(self, proxy: httpx.Proxy, target: Target) -> Stream:
        secure = proxy.url.scheme == "https"
        port = proxy.url.port or (443 if secure else 80)
        reader, writer = await asyncio.open_connection(proxy.url.host, port, ssl=self._trust if secure else None)
        try:
            headers = [(b"Host", str(target).encode())]
            if proxy.raw_auth:
                headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(b":".join(proxy.raw_auth))))
            http = h11.Connection(h11.CLIENT)
            writer.write(http.send(h11.Request(method="CONNECT", target=str(target), headers=headers)))
            # No further than the head: the rest is the target's.
            http.receive_data(await reader.readuntil(b"\r\n\r\n"))
            if (status := getattr(await next_event(http, reader), "status_code", 0)) // 100 != 2:
                raise ConnectionError(f"the host's proxy answered {status}")
        except BaseException:
            writer.transport.abort()
            raise
        return reader, writer

    async def send(
        self, method: bytes, url: httpx.URL, headers: Headers, body: AsyncIterator[bytes], addresses: Sequence[str]
    ) -> httpx.Response:
        """Send to one of the addresses, if there are any. A bare transport follows no redirect and keeps no cookie."""
        proxy = self.proxy_for(url.scheme, target_of(url))
        if (transport := self._transports.get((proxy, url.scheme))) is None:
            limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
            trust = self._trust if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            transport = httpx.AsyncHTTPTransport(trust, proxy=proxy, limits=limits)
            self._transports[proxy, url.scheme] = transport
        urls = [url] if proxy or not addresses else [url.copy_with(host=each) for each in addresses]
        headers, options = [(b"Host", url.netloc), *headers], {"timeout": {"connect": CONNECT_SECONDS}}
        while True:
            request = httpx.Request(method.decode(), urls.pop(0), headers=headers, stream=_Body(body))
            request.extensions = options
            try:
                return await transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not urls:
                    raise

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces

    def __aiter__(self) -> AsyncIterator[bytes]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._pieces


def target_of(url: httpx.URL) -> Target:
    host = url.raw_host.decode().lower().removesuffix(".")
    return Target(str(address(host) or host), url.port or (443 if url.scheme == "https" else 80))
