"""A command's output in bounded memory."""

from .protocol import OUTPUT_LIMIT

_NOTE_ROOM = 64


class Output:
    """Keeps the head and the tail of a stream, in at most `limit` bytes with the note that stands between them."""

    def __init__(self, limit: int = OUTPUT_LIMIT) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self._seen = 0

    def add(self, chunk: bytes) -> None:
        self._seen += len(chunk)
        half = self._limit // 2
        room = half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: half - self._limit]

    def __bytes__(self) -> bytes:
        if self._seen <= self._limit:
            return bytes(self._head + self._tail)
        tail = self._tail[_NOTE_ROOM:]
        return b"%s\n[mea: %d bytes left out]\n%s" % (self._head, self._seen - len(self._head) - len(tail), tail)
