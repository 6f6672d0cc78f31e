"""Drives a session in the foreground: progress, signals, the summary and the exit status."""

import asyncio
import gc
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..errors import MeaError
from ..events import Options
from ..hints import before_run
from ..home import RunFolder, project_root
from ..plans.models import Plan
from ..reports.report import load_report
from ..resumption import Resumption
from ..session import Session
from ..state import State
from . import output
from .progress import PlainProgress, Progress
from .summary import summarise

CANCELLED = 130
_EXIT_STATUSES = {"completed": 0, "waiting": 3, "cancelled": CANCELLED}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 2
"""A signal this soon after the first is the same one, passed on by a wrapper such as `timeout` or `uv run`."""

Work = Callable[[Session], Awaitable[None]]


def start(plan: Plan, project: str | Path, options: Options, limit: int | None = None) -> tuple[RunFolder, State]:
    root = project_root(project)
    if not options.image and (advice := before_run(plan, root)):
        output.tell([[(advice, "warn")]])
    return drive(root, lambda session: session.start(plan, options, limit))


def go_on(folder: RunFolder, how: Resumption) -> tuple[RunFolder, State]:
    began = time.time()
    _, state = drive(project_root(folder.project), lambda session: session.resume(folder, how))
    if state.session_began < began:
        output.tell([[(f"Run {folder.id} has nothing left to {how.purpose or 'resume'}.", "warn")]])
    return folder, state


def drive(root: Path, work: Work) -> tuple[RunFolder, State]:
    """Do `work` until it ends or is cancelled. Raises `KeyboardInterrupt` if that left no run to report on."""
    gc.freeze()
    session = asyncio.run(_drive(root, work))
    if not (session.folder and session.state):
        output.tell([["Cancelled before anything ran."]])
        raise KeyboardInterrupt
    return session.folder, session.state


def conclude(folder: RunFolder, state: State, *, as_json: bool) -> int:
    while state.status == "waiting" and not as_json and sys.stdin and sys.stdin.isatty() and _ask(folder, state):
        folder, state = go_on(folder, Resumption())
    if as_json:
        output.show_report(folder, state)
    report = load_report(folder, state, evidence=False)
    output.tell([[]])
    (output.tell if as_json else output.show)(summarise(folder, state, report))
    return _EXIT_STATUSES.get(report.status, 1)


def _ask(folder: RunFolder, state: State) -> bool:
    """Put the open questions to the person at the terminal. Returns whether any was answered."""
    from ..control import deliver, reply

    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    answered = False
    for asked in state.open_questions():
        choices = f"{' / '.join(asked.choices)}; " if asked.choices else ""
        output.tell(
            [
                [],
                *([(line, "strong")] for line in asked.text.splitlines()),
                [(f"({choices}Enter leaves it for later)", "faint")],
            ]
        )
        while text := sys.stdin.readline().strip():
            try:
                deliver(folder, reply(state, asked.question, text))
            except MeaError as error:
                output.tell([[str(error)]])
            else:
                answered = True
                break
    return answered


def _progress() -> Progress:
    if not output.is_terminal(sys.stderr):
        return PlainProgress()
    from .live import LiveProgress

    return LiveProgress()


async def _drive(root: Path, work: Work) -> Session:
    progress = _progress()
    session = Session(root, progress.observe)
    task = asyncio.ensure_future(work(session))
    _cancel_on_signals(task, progress)
    try:
        while not (await asyncio.wait([task], timeout=progress.period))[0]:
            progress.tick(session.state)
    finally:
        progress.close()
    if not task.cancelled():
        task.result()
    return session


def _cancel_on_signals(task: asyncio.Future[None], progress: Progress) -> None:
    loop = asyncio.get_running_loop()
    first: float | None = None

    def cancel() -> None:
        if task.cancel():
            progress.cancelling()

    # Not a handler of the loop's: closing the loop would drop it, and an echo would then cut the summary short.
    # If another thread takes the signal, this runs at the next tick.
    def handle(_number: int, _frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if not loop.is_closed():
                loop.call_soon_threadsafe(cancel)
        elif time.monotonic() - first > _ECHO_SECONDS:
            # The ledger makes this as safe as any other death.
            os._exit(CANCELLED)

    for number in _SIGNALS:
        signal.signal(number, handle)
