"""What is kept of an agent's words: a bounded trajectory, and the JSON in its reply."""

import collections
import json
import re
from dataclasses import asdict, replace
from typing import Any

import msgspec

from ...adapters.protocol import Event

EVENT_LIMIT = 16_000
"""Characters of one event's text."""
TRAJECTORY_LIMIT = 2 * 1024 * 1024

_MOST_TRIES = 200


def clean(text: str) -> str:
    """JSON can spell half a surrogate pair, which nothing further on could store or print."""
    return text.encode(errors="replace").decode()


def shortened(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[mea: {len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
    return clean(text)


class Trajectory:
    """JSON Lines. Past its limit it keeps the first events and the last."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail: collections.deque[bytes] = collections.deque()
        self._tail_size = self._dropped = 0

    def add(self, event: Event, seconds: float) -> Event:
        """Returns the event as it was kept."""
        tool, call = (name and clean(name[:200]) for name in (event.tool, event.call))
        event = replace(event, text=shortened(event.text, EVENT_LIMIT), tool=tool, call=call)
        fields = {name: value for name, value in asdict(event).items() if value or name == "text"}
        line = msgspec.json.encode({"at": round(seconds, 3), **fields}) + b"\n"
        if not self._tail and len(self._head) + len(line) <= TRAJECTORY_LIMIT // 2:
            self._head += line
            return event
        self._tail.append(line)
        self._tail_size += len(line)
        while self._tail_size > TRAJECTORY_LIMIT // 2 - 100:
            self._tail_size -= len(self._tail.popleft())
            self._dropped += 1
        return event

    def __bytes__(self) -> bytes:
        note = b'{"kind":"notice","text":"[mea: %d events left out]"}\n' % self._dropped if self._dropped else b""
        return b"".join([self._head, note, *self._tail])


def json_in(reply: str) -> Any:
    """The reply as JSON, or the object or array that it ends on, fenced or not. None if there is no such thing.

    An earlier one never counts: it may be a draft, or a quotation of what someone else claimed.
    """
    end = max(reply.rfind("}"), reply.rfind("]")) + 1
    starts = re.compile(r'\{\s*["}]|\[').finditer(reply)
    decoder, passed, tries = json.JSONDecoder(), 0, 0
    for start in starts:
        if start.start() < passed:
            continue
        if (tries := tries + 1) > _MOST_TRIES:
            break
        try:
            passed = decoder.raw_decode(reply, start.start())[1]
        except json.JSONDecodeError as error:
            passed = error.pos  # So that a part of a broken value is not taken for the whole.
            continue
        except (ValueError, RecursionError):
            break
        if passed == end and "{" not in reply[end:]:
            return _strictly(reply[start.start() : end])
    return _strictly(reply)


def _strictly(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
