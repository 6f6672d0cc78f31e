"""Keeps secrets out of Ray's object store, which spills to disk.

Ray puts a call's arguments there once they pass 100 KB, as a job with its files may. So a job travels with names in
place of its secrets, and each secret in small calls of its own, which go straight from one process to the other.
"""

import hmac
import io
import os
import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Self

from ..secrets import Key

_PART = 32 << 10
_SALT = os.urandom(16)


@dataclass(frozen=True, slots=True)
class Secret:
    name: str
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, value: object) -> Self:
        data = pickle.dumps(value)
        return cls(hmac.new(_SALT, data, "sha256").hexdigest(), data)

    def parts(self) -> list[bytes]:
        return [self.data[at : at + _PART] for at in range(0, len(self.data), _PART)]


def pack(job: object) -> tuple[bytes, list[Secret]]:
    """Finds the keys wherever in the job they are."""
    secrets: list[Secret] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, obj: object) -> str | None:
            if not isinstance(obj, Key):
                return None
            secrets.append(Secret.of(obj))
            return secrets[-1].name

    Packer(packed := io.BytesIO()).dump(job)
    return packed.getvalue(), secrets


class Safe:
    """The node's end. It is only ever in memory."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, dict[int, bytes]] = defaultdict(dict)

    def add(self, name: str, number: int, part: bytes) -> None:
        self._parts[name][number] = part

    def get(self, name: str) -> Any:
        return pickle.loads(b"".join(part for _, part in sorted(self._parts[name].items())))

    def unpack(self, packed: bytes) -> Any:
        safe = self

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, pid: str) -> Any:
                return safe.get(pid)

        return Unpacker(io.BytesIO(packed)).load()
