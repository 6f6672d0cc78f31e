"""Messages from people to a run. They are files, so they reach a driver in any process, or wait for the next one."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from .events import Data
from .home import RunFolder


class _Message(Data, tag_field="type"):
    pass


class Cancel(_Message):
    pass


class Answer(_Message):
    question: str
    text: str
    approved: bool = False
    expires: float | None = None


Message = Cancel | Answer


def post(folder: RunFolder, message: Message) -> Path:
    """The file is there until a driver has recorded the message."""
    inbox = folder.path / "inbox"
    inbox.mkdir(exist_ok=True)
    draft = inbox / f"{time.time_ns()}-{os.getpid()}.new"
    draft.write_bytes(msgspec.json.encode(message))
    return draft.rename(draft.with_suffix(".json"))


def waiting(folder: RunFolder) -> Iterator[tuple[Path, Message]]:
    for path in sorted((folder.path / "inbox").glob("*.json")):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            yield path, msgspec.json.decode(path.read_bytes(), type=Message)
