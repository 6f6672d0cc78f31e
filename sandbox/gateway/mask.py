"""Finds secrets in bytes, as they are and in the encodings that tools print them in."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

MASKED = b"[masked]"
SHORTEST = 4
"""A shorter value can't be told from ordinary text."""

_SHORTEST_ENCODED = 8


class Mask:
    def __init__(self, values: Iterable[str]) -> None:
        secrets = [os.fsencode(bare) for value in values if len(bare := value.strip()) >= SHORTEST]
        plain = {form for secret in secrets for form in _spellings(secret)}
        encoded = {form for secret in secrets for form in _encodings(secret) if len(form) >= _SHORTEST_ENCODED}
        self.forms = sorted(plain | encoded, key=len, reverse=True)
        patterns = [re.escape(form) if form in plain else _across_lines(form) for form in self.forms]
        self.pattern = re.compile(b"|".join(patterns) or b"(?!)")
        self.reach = 3 * len(self.forms[0]) if self.forms else 0
        """No match is longer."""

    def __call__(self, data: bytes) -> bytes:
        return self.pattern.sub(MASKED, data)

    def text(self, text: str) -> str:
        return os.fsdecode(self(os.fsencode(text)))

    def found_in(self, pieces: Iterable[bytes]) -> bool:
        window = b""
        for piece in pieces:
            window = window[max(0, len(window) - self.reach) :] + piece
            if self.pattern.search(window):
                return True
        return False


class Masking:
    """Masks a stream, wherever its pieces are cut.

    A `prompt` one holds back only what may be the start of a secret, so that an event stream is never stalled.
    """

    def __init__(self, mask: Mask, *, prompt: bool = False) -> None:
        self._mask, self._prompt, self._held = mask, prompt, b""

    def feed(self, piece: bytes) -> bytes:
        data = self._held + piece
        cut = self._first_start(data) if self._prompt else max(0, len(data) - self._mask.reach)
        parts, done = [], 0
        for found in self._mask.pattern.finditer(data):
            if found.start() >= cut:
                break
            parts += [data[done : found.start()], MASKED]
            done = found.end()
        self._held = data[max(cut, done) :]
        return b"".join([*parts, data[done:cut]])

    def end(self) -> bytes:
        return self._mask(self._held)

    def _first_start(self, data: bytes) -> int:
        first = len(data)
        for form in self._mask.forms:
            at = max(0, len(data) - len(form) + 1)
            while (at := data.find(form[0], at, first)) >= 0 and not form.startswith(data[at:]):
                at += 1
            first = first if at < 0 else at
        return first


def _spellings(secret: bytes) -> Iterator[bytes]:
    """It is in lower case once it has been part of a host's name."""
    yield from (secret, secret.lower(), quote(secret, safe="").encode(), json.dumps(os.fsdecode(secret))[1:-1].encode())


def _encodings(secret: bytes) -> Iterator[bytes]:
    """In base64, the characters that depend on the secret alone, for each place that it may have in a longer text."""
    yield secret.hex().encode()
    for lead in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(lead) + secret)[(lead * 4 + 2) // 3 : (lead + len(secret)) * 4 // 3]


def _across_lines(form: bytes) -> bytes:
    return rb"\r?\n?".join(re.escape(bytes([byte])) for byte in form)
