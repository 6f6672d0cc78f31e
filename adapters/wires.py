"""Reads a provider's response, streamed or whole, on any of the three wires: its tokens, and how it ended."""

import email.utils
import time
from typing import Any

from .protocol import TEXT_LIMIT
from .values import at, items, number, record, text_of

MODEL_PATHS = ("/messages", "/chat/completions", "/responses", "/responses/compact")


def may_pass(status: int) -> bool:
    """Whether the same call might succeed later. 0 stands for no answer."""
    return status in (0, 408, 409, 429) or status >= 500


def retry_after(header: str | None) -> float | None:
    """A Retry-After header as seconds from now."""
    try:
        return number(float(header or ""))
    except ValueError:
        try:
            return max(0, email.utils.parsedate_to_datetime(header or "").timestamp() - time.time())
        except (ValueError, OverflowError):
            return None


class Response:
    """What has been seen of one response. Counts are totals so far, on every wire, so a later one replaces another."""

    def __init__(self) -> None:
        self.input = self.output = self.cached = self.cache_write = 0
        """`input` leaves out the tokens read from the cache and written to it."""
        self.refused = self.cut_short = False
        self.is_whole = False
        """It went on to its end, whatever that was."""
        self.error: str | None = None
        self._buffer = bytearray()
        self._streamed: bool | None = None

    def feed(self, data: bytes) -> None:
        self._buffer += data
        if self._streamed is None and (start := self._buffer.lstrip()):
            self._streamed = not start.startswith(b"{")
        if self._streamed and b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self.is_whole |= line[5:].strip() == b"[DONE]"
                    self._read(record(bytes(line[5:])))
        if len(self._buffer) > TEXT_LIMIT:
            self._buffer.clear()

    def end(self) -> None:
        self._read(record(bytes(self._buffer.removeprefix(b"data:"))))
        self._buffer.clear()

    def _read(self, event: dict[str, Any]) -> None:
        body = event.get("response") or (event.get("message") if event.get("type") == "message_start" else event)
        if isinstance(usage := at(body, "usage"), dict):
            self._count(usage)
        if error := at(body, "error") or (event if event.get("type") == "error" else None):
            self.error = text_of(at(error, "message") or error)
        choice = at(body, "choices", 0)
        reason = (
            at(body, "stop_reason")
            or at(body, "delta", "stop_reason")
            or at(choice, "finish_reason")
            or at(body, "incomplete_details", "reason")
        )
        parts = [part for item in items(at(body, "output")) for part in items(at(item, "content"))]
        self.refused |= reason in ("refusal", "content_filter") or any(
            at(part, "refusal") for part in (*parts, at(choice, "delta"), at(choice, "message"))
        )
        self.is_whole |= bool(reason or at(choice, "message") or event.get("type") == "response.completed")
        self.is_whole |= "output" in event
        self.cut_short |= reason in ("max_tokens", "length", "max_output_tokens", "model_context_window_exceeded")

    def _count(self, usage: dict[str, Any]) -> None:
        def count(*path: str) -> int:
            return int(number(at(usage, *path)) or 0)

        # OpenAI's input includes the cached tokens, and Anthropic's does not.
        included = count("prompt_tokens_details", "cached_tokens") or count("input_tokens_details", "cached_tokens")
        self.input = max(0, (count("input_tokens") or count("prompt_tokens")) - included) or self.input
        self.output = count("output_tokens") or count("completion_tokens") or self.output
        self.cached = included or count("cache_read_input_tokens") or self.cached
        self.cache_write = count("cache_creation_input_tokens") or self.cache_write
