"""What a passage does with a connection to each of its ports."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import unquote_to_bytes

import h11
import httpx

from .hosts import Target, address, parse
from .mask import Mask, Masking
from .outside import Outside, target_of
from .passage import Handle, Passage, Resolver
from .wire import AnswerError, Client, Headers, Stream, passed_on, splice

MOST_REFUSED = 50

_READABLE = {"identity", "gzip", "deflate"}
_UNREACHABLE = (OSError, EOFError, httpx.HTTPError)

# The sessions of a run have the same keys.
_mask_for = functools.lru_cache(maxsize=8)(Mask)


class Routes:
    def __init__(self, passage: Passage, outside: Outside, resolve: Resolver) -> None:
        self._passage, self._outside, self._resolve = passage, outside, resolve
        self._mask = _mask_for(tuple(handle.value for handle in passage.handles.values()))

    async def serve(self, port: int, stream: Stream) -> None:
        if target := self._passage.forwards.get(port):
            await splice(stream, await self._outside.connect(target, await self._listed(target, "https")))
        elif handle := self._passage.handles.get(port):
            await self._converse(Client(stream), lambda client, request: self._with_key(handle, client, request))
        else:
            await self._converse(Client(stream), self._proxy)

    async def _converse(self, client: Client, respond: Callable[[Client, h11.Request], Awaitable[None]]) -> None:
        try:
            async for request in client.requests():
                await respond(client, request)
        except AnswerError as error:
            await client.answer(error.status, self._mask.text(str(error)))
        except (h11.RemoteProtocolError, httpx.InvalidURL):
            await client.answer(400, "the gateway can't read this request")
        except _UNREACHABLE as error:
            # Once a response has begun this raises, and the client sees it cut short.
            await client.answer(502, self._failure(error))

    def _failure(self, error: Exception) -> str:
        return self._mask.text(f"the request failed: {str(error) or type(error).__name__}")

    async def _proxy(self, client: Client, request: h11.Request) -> None:
        if request.method == b"CONNECT":
            return await self._tunnel(client, request)
        url = httpx.URL(request.target.decode())
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise AnswerError(400, "a proxy takes a whole URL, or CONNECT")
        addresses = await self._listed(_target(str(target_of(url))), url.scheme)
        # Over TLS the certificate is checked for the name, so no other host can answer for it.
        pinned = addresses if url.scheme == "http" else ()
        response = await self._outside.send(request.method, url, _headers(request), client.body(), pinned)
        async with contextlib.aclosing(response):
            await client.begin(response.status_code, passed_on(response.headers.raw))
            async for piece in response.aiter_raw():
                await client.write(piece)
        return await client.end()

    async def _tunnel(self, client: Client, request: h11.Request) -> None:
        target = _target(request.target.decode())
        addresses = await self._listed(target, "https")
        async for _ in client.body():
            pass
        far = await self._outside.connect(target, addresses)
        with contextlib.closing(far[1]):
            await client.begin(200, [])
            far[1].write(client.http.trailing_data[0])
            await splice(client.stream, far)

    async def _listed(self, target: Target, scheme: str) -> Sequence[str]:
        """A name that is not listed is never looked up, since a lookup is itself a message to the outside."""
        if not self._passage.allowlist.lists(target):
            raise self._refusal(target, "it is not in `network`")
        return await self._addresses(target, scheme)

    async def _addresses(self, target: Target, scheme: str) -> Sequence[str]:
        try:
            found = [target.host] if address(target.host) else await self._resolve(target.host)
        except OSError:
            if self._outside.proxy_for(scheme, target):
                return ()  # Behind a proxy, often only the proxy can look names up.
            raise
        if admitted := [each for each in found if self._passage.allowlist.admits(each, target.port)]:
            return [str(address(each)) for each in admitted]
        raise self._refusal(target, "it leads to a private address, which `network` must list itself")

    def _refusal(self, target: Target, why: str) -> AnswerError:
        refused = self._passage.refused
        if str(target) not in refused and len(refused) < MOST_REFUSED:
            refused.append(str(target))
        return AnswerError(403, f"{target} is refused: {why}")

    async def _with_key(self, handle: Handle, client: Client, request: h11.Request) -> None:
        upstream = httpx.URL(handle.upstream)
        if not _is_below(request.target, upstream.raw_path) or request.method in (b"CONNECT", b"TRACE"):
            raise AnswerError(403, f"{handle.name} is only for requests below {handle.upstream}")
        if handle.is_withdrawn and handle.is_withdrawn():
            raise AnswerError(403, f"{handle.name} may no longer be used")
        try:
            response = await self._send(handle, upstream, client, request)
        except _UNREACHABLE as error:
            if handle.tap:
                reader = handle.tap(request.method.decode(), request.target.decode(), 502, {})
                reader.feed(json.dumps({"error": {"message": self._failure(error)}}).encode())
                reader.end()
            raise
        async with contextlib.aclosing(response):
            await self._masked(handle, client, request, response)

    async def _send(self, handle: Handle, upstream: httpx.URL, client: Client, request: h11.Request) -> httpx.Response:
        target = target_of(upstream)
        is_meant = upstream.scheme == "https" or target.host == "localhost" or address(target.host)
        addresses = () if is_meant else await self._addresses(target, "http")
        placeholder = self._passage.placeholder(handle.name).encode()
        given = _headers(request, handle.header.lower().encode(), b"accept-encoding")
        headers = [*(pair for pair in given if placeholder not in pair[1]), (b"Accept-Encoding", b"identity")]
        if handle.value:
            headers.append((handle.header.encode(), os.fsencode(handle.prefix + handle.value)))
        url = upstream.copy_with(raw_path=request.target)
        return await self._outside.send(request.method, url, headers, client.body(), addresses)

    async def _masked(self, handle: Handle, client: Client, request: h11.Request, response: httpx.Response) -> None:
        if not _READABLE.issuperset(map(str.lower, response.headers.get_list("content-encoding", split_commas=True))):
            raise AnswerError(502, "the response is compressed in a way that can't be searched for the key")
        kept = passed_on(response.headers.raw, b"content-length", b"content-encoding")
        headers = [(name, self._mask(value)) for name, value in kept if not self._mask.found_in([name])]
        seen = dict(httpx.Headers(headers))
        reader = handle.tap and handle.tap(request.method.decode(), request.target.decode(), response.status_code, seen)
        masking = Masking(self._mask, prompt=True)

        async def write(piece: bytes) -> None:
            if reader and piece:
                reader.feed(piece)
            await client.write(piece)

        try:
            await client.begin(response.status_code, headers)
            async for piece in response.aiter_bytes():
                await write(masking.feed(piece))
            await write(masking.end())
        finally:
            if reader:
                reader.end()
        await client.end()


def _target(text: str) -> Target:
    with contextlib.suppress(ValueError):
        if "*" not in text and (target := parse(text)).port:
            return target
    raise AnswerError(400, "expected a host and a port")


def _headers(request: h11.Request, *without: bytes) -> Headers:
    """A body is framed one way only, so that the gateway and the server agree on where it ends."""
    if any(name == b"transfer-encoding" for name, _ in request.headers):
        return [
            *passed_on(request.headers.raw_items(), b"content-length", *without),
            (b"Transfer-Encoding", b"chunked"),
        ]
    return passed_on(request.headers.raw_items(), *without)


def _is_below(target: bytes, base: bytes) -> bool:
    path = target.partition(b"?")[0]
    steps = re.split(rb"[/\\;]", unquote_to_bytes(path))
    return (path + b"/").startswith(base.rstrip(b"/") + b"/") and b".." not in steps
