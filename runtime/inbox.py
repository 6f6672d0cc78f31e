"""Messages from people to a run. They are files, so they reach a driver in any process, or wait for the next one."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import msgspec
from msgspec.structs import asdict

from .errors import MeaError
from .events import Amended, Answered, Data
from .home import RunFolder

if TYPE_CHECKING:
    from .context import Context
    from .state import State


class _Message(Data, tag_field="type"):
    pass


class Cancel(_Message):
    pass


class Answer(_Message):
    question: str
    text: str
    approved: bool = False
    expires: float | None = None


class Amend(_Message):
    text: str


Message = Cancel | Answer | Amend


def post(folder: RunFolder, message: Message) -> Path:
    """The file is there until a driver has recorded the message."""
    inbox = folder.path / "inbox"
    inbox.mkdir(exist_ok=True)
    draft = inbox / f"{time.time_ns()}-{os.getpid()}.new"
    try:
        draft.write_bytes(msgspec.json.encode(message))
    except UnicodeEncodeError:
        raise MeaError("The message is not UTF-8 text. Set your terminal to UTF-8, and type it again.") from None
    return draft.rename(draft.with_suffix(".json"))


def waiting(folder: RunFolder) -> Iterator[tuple[Path, Message]]:
    for path in sorted((folder.path / "inbox").glob("*.json")):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            yield path, msgspec.json.decode(path.read_bytes(), type=Message)


def _amends(message: Message, state: "State") -> TypeGuard[Amend]:
    """A person may send one twice, and a driver may have died between recording one and removing its file."""
    return isinstance(message, Amend) and state.task is not None and state.task.amendments[-1:] != [message.text]


async def take_answers(folder: RunFolder, context: "Context") -> bool:
    """Record the answers that have come. Returns whether a message waits that the work must stop for."""
    stop = False
    for path, message in waiting(folder):
        if isinstance(message, Cancel) or _amends(message, context.state):
            stop = True
            continue
        asked = (one.question for one in context.state.open_questions())
        if isinstance(message, Answer) and message.question in asked:
            context.record(Answered(tree=context.state.head, **asdict(message)))
            await context.synced()
            context.changed.set()
        path.unlink(missing_ok=True)
    return stop


async def take(folder: RunFolder, context: "Context") -> bool:
    """With nothing running, record every message. Returns whether the run is to be cancelled."""
    cancel, state = False, context.state
    for path, message in waiting(folder) if await take_answers(folder, context) else ():
        cancel = cancel or isinstance(message, Cancel)
        if _amends(message, state):
            context.record(Amended(tree=state.head, goal=state.goal + 1, text=message.text))
            await context.synced()
        if not isinstance(message, Answer):
            path.unlink(missing_ok=True)
    return cancel
