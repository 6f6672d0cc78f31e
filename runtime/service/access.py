"""Every request passes here first: Host, Origin, token, type and size of the body."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY = 16 * 2**20

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")
_PUBLIC = re.compile(r"/|/healthz|/static/[a-z]+\.(js|css|svg)")
_TOO_LARGE = 413, f"The body is over the limit of {MAX_BODY >> 20} MiB. Use `each`, or name a plan file."
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True)
class Access:
    token: str
    names: frozenset[str] = frozenset()
    """What the service is called, beside localhost."""
    exposed: bool = False
    """It listens beyond loopback. Any address may then be its own, and no address can be rebound as a name can."""

    def knows(self, host: str) -> bool:
        if not (found := _HOST.fullmatch(host)):
            return False
        name = found[1] or found[2]
        try:
            return ipaddress.ip_address(name).is_loopback or self.exposed or name in self.names
        except ValueError:
            return name == "localhost" or name in self.names

    def refusal(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "").lower()
        if not self.knows(host):
            return 403, "This service does not answer to that Host. The operator adds a name with `--name`."
        if any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in headers.getlist("origin")):
            return 403, "Requests from pages of another origin are refused."
        if not _PUBLIC.fullmatch(path) or method not in ("GET", "HEAD"):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self.token.encode()):
                return 401, "Send the service's token as `Authorization: Bearer TOKEN`."
        size = int(headers.get("content-length", 0))
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        has_body = size or "transfer-encoding" in headers or (kind and method == "POST")
        if has_body and kind != "application/json":
            return 415, "Send the body as `Content-Type: application/json`."
        return _TOO_LARGE if size > MAX_BODY else None


class AccessCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        refusal = self._access.refusal(scope["method"], scope["path"], Headers(scope=scope))
        if not refusal and scope["method"] == "POST":
            if (body := await _read(receive)) is None:
                refusal = _TOO_LARGE
            else:
                receive = _replaying(body, receive)
        if refusal:
            challenge = {"WWW-Authenticate": "Bearer"} if refusal[0] == 401 else None
            await JSONResponse({"error": refusal[1]}, refusal[0], challenge)(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)


async def _read(receive: Receive) -> bytes | None:
    """None if the body is too large, or if its sender left before the end."""
    body = bytearray()
    while len(body) <= MAX_BODY and (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            return bytes(body)
    return None


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
