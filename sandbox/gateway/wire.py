"""The sandbox's side of a connection: HTTP/1.1 requests in, responses out, or plain bytes both ways."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus

import h11

Headers = list[tuple[bytes, bytes]]
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

PIECE = 256 * 1024

_OF_ONE_HOP = frozenset(
    {b"connection", b"expect", b"host", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)


class AnswerError(Exception):
    """The gateway answers the request itself."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def passed_on(headers: Iterable[tuple[bytes, bytes]], *without: bytes) -> Headers:
    dropped = _OF_ONE_HOP.union(without)
    return [pair for pair in headers if (name := pair[0].lower()) not in dropped and not name.startswith(b"proxy-")]


async def next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(PIECE))
    return event


class Client:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=PIECE)

    async def requests(self) -> AsyncIterator[h11.Request]:
        while isinstance(request := await next_event(self.http, self.stream[0]), h11.Request):
            yield request
            if (self.http.our_state, self.http.their_state) != (h11.DONE, h11.DONE):
                return
            self.http.start_next_cycle()

    async def body(self) -> AsyncIterator[bytes]:
        if self.http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await next_event(self.http, self.stream[0]), h11.Data):
            yield bytes(event.data)

    async def begin(self, status: int, headers: Headers) -> None:
        reason = next((known.phrase for known in HTTPStatus if known == status), "")
        await self._send(h11.Response(status_code=status, headers=headers, reason=reason))

    async def write(self, data: bytes) -> None:
        if data:
            await self._send(h11.Data(data))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def answer(self, status: int, message: str) -> None:
        text = f"mea: {message}\n".encode(errors="replace")
        headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(text)), (b"Connection", b"close")]
        await self.begin(status, headers)
        await self.write(text)
        await self.end()
        # Closing with the request unread would reset the connection before the client has read the answer.
        self.stream[1].write_eof()
        while await self.stream[0].read(PIECE):
            pass

    async def _send(self, event: h11.Event) -> None:
        self.stream[1].write(self.http.send(event) or b"")
        await self.stream[1].drain()


async def splice(near: Stream, far: Stream) -> None:
    """Copy both ways until both have ended or either breaks, then close the far side."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(PIECE):
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()

    far[1].transport.set_write_buffer_limits(0)
    try:
        async with asyncio.TaskGroup() as both:
            both.create_task(copy(near[0], far[1]))
            both.create_task(copy(far[0], near[1]))
    finally:
        far[1].transport.abort()
