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

from ...adapters.protocol import Access
from ...sandbox.gateway import Handle
from ..secrets import Key

_SECRET = (Key, Access, Handle)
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


class _Packer(pickle.Pickler):
    secrets: list[Secret]

    def persistent_id(self, obj: object) -> str | None:
        if type(obj) not in _SECRET:
            return None
        self.secrets.append(Secret.of(obj))
        return self.secrets[-1].name


class _Unpacker(pickle.Unpickler):
    safe: "Safe"

    def persistent_load(self, pid: str) -> Any:
        return self.safe.get(pid)


def pack(job: object) -> tuple[bytes, list[Secret]]:
    """Finds the keys wherever in the job they are."""
    packer = _Packer(packed := io.BytesIO())
    packer.secrets = []
    packer.dump(job)
    return packed.getvalue(), packer.secrets


class Safe:
    """The node's end. It is only ever in memory."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, dict[int, bytes]] = defaultdict(dict)

    def add(self, name: str, number: int, part: bytes) -> None:
        self._parts[name][number] = part

    def get(self, name: str) -> Any:
        return pickle.loads(b"".join(part for _, part in sorted(self._parts[name].items())))

    def unpack(self, packed: bytes) -> Any:
        unpacker = _Unpacker(io.BytesIO(packed))
        unpacker.safe = self
        return unpacker.load()
