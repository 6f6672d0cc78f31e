"""Acting on a run that exists: resume, apply, undo, cancel, answer and amend."""

import os
import re
import time
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

from . import inbox
from .api import as_options
from .errors import MeaError
from .events import Asked, Ended
from .home import RunFolder, find_run, project_root
from .ledger import Ledger, read_state
from .reports.models import Report
from .reports.report import load_report
from .resumption import Resumption
from .session import Observer, Session
from .state import State
from .tasks import run_blocking

APPROVAL_SECONDS = 3600

_YES, _NO = ("y", "yes", "approve", "ok"), ("n", "no", "refuse", "deny")

ProjectPath = str | os.PathLike[str]


class Budget(TypedDict, total=False):
    max_rounds: int
    max_tokens: int
    max_cost: float
    max_seconds: float


async def go_on(folder: RunFolder, how: Resumption, observer: Observer | None = None) -> Report:
    session = Session(project_root(folder.project), observer)
    await session.resume(folder, how)
    return load_report(folder, session.state)


def _go_on(run_id: str | None, project: ProjectPath, how: Resumption) -> Report:
    return run_blocking(go_on(find_run(run_id, project_root(project)), how))


def resume(
    run_id: str | None = None,
    project: ProjectPath = ".",
    *,
    failed: bool = False,
    repeat: str | Sequence[str] = (),
    jobs: int | None = None,
    ray: str | None = None,
    **budget: Unpack[Budget],
) -> Report:
    """Go on with a run, by default the project's latest. With `failed`, what did not land gets another turn."""
    as_options({"jobs": jobs, "ray": ray, **budget})  # A wrong type in the ledger would make the run unreadable.
    names = (repeat,) if isinstance(repeat, str) else tuple(repeat)
    return _go_on(run_id, project, Resumption(failed=failed, repeat=names, jobs=jobs, ray=ray, budget=budget))


def apply(
    run_id: str | None = None, project: ProjectPath = ".", *, branch: str | None = None, partial: bool = False
) -> Report:
    """Write what a run has verified to the project's folder, or to a new git branch."""
    return _go_on(run_id, project, Resumption("apply", branch=branch, partial=partial))


def undo(run_id: str | None = None, project: ProjectPath = ".") -> Report:
    """Take a run's changes out of the project's folder, and compensate its outside effects."""
    return _go_on(run_id, project, Resumption("undo"))


def cancel(run_id: str | None = None, project: ProjectPath = ".") -> Report:
    """End a run, and return once its sandboxes are dead. It can be resumed."""
    cancel_run(folder := find_run(run_id, project_root(project)))
    return load_report(folder)


def answer(text: str, run_id: str | None = None, project: ProjectPath = ".", *, question: str | None = None) -> Report:
    """Answer a run's question, and go on with the run if nothing else is driving it."""
    return _send(run_id, project, lambda state: reply(state, question, text))


def amend(text: str, run_id: str | None = None, project: ProjectPath = ".") -> Report:
    """Change a run's task, during the run or after it, and go on with the run if nothing else is driving it."""
    return _send(run_id, project, lambda state: amendment(state, text))


def _send(run_id: str | None, project: ProjectPath, message: Callable[[State], inbox.Message]) -> Report:
    folder = find_run(run_id, project_root(project))
    if deliver(folder, message(read_state(folder.ledger))):
        return load_report(folder)
    return run_blocking(go_on(folder, Resumption()))


def amendment(state: State, text: str) -> inbox.Amend:
    if not state.task:
        raise MeaError(
            f"Run {state.opened.run_id} is of a plan, and has no task to amend. Edit the plan and run it again."
        )
    if not text.strip():
        raise MeaError("The amendment is empty. Say what is to change.")
    return inbox.Amend(text=text.strip())


def cancel_run(folder: RunFolder) -> None:
    if deliver(folder, inbox.Cancel()):
        while folder.has_driver():
            time.sleep(0.02)
        return
    with folder.owned():
        ledger = Ledger(folder.ledger, lambda: None, lambda _lines: None)
        try:
            if ledger.state.applying:
                raise MeaError(f"Run {folder.id} was interrupted while writing to the project. `mea resume` ends that.")
            if ledger.state.status in ("running", "waiting"):
                # It ended when its driver did. The time since then must not count against its budget.
                ledger.record(Ended(tree=ledger.state.head, status="cancelled"), at=ledger.state.updated)
                ledger.synced().result()
        finally:
            ledger.close()


def deliver(folder: RunFolder, message: inbox.Message) -> bool:
    """Whether a live driver took the message. If none did, it waits for the next."""
    path = inbox.post(folder, message)
    while path.exists() and folder.has_driver():
        time.sleep(0.02)
    return not path.exists()


def reply(state: State, question: str | None, text: str, lasts: float = APPROVAL_SECONDS) -> inbox.Answer:
    """`question` is a question's id or its contract's, and may be left out if only one is open."""
    asked = _question(state, question)
    if not text.strip():
        raise MeaError(f"The answer is empty. The question is: {asked.text}")
    if asked.binding is None:
        return inbox.Answer(question=asked.question, text=text)
    if (word := re.split(r"\W", text.strip().lower())[0]) not in (*_YES, *_NO):
        raise MeaError(f"Answer yes or no, not {text[:80]!r}. The question is: {asked.text}")
    if (approved := word in _YES) and text.strip(" .!\n").lower() != word:
        raise MeaError("A yes takes no conditions. Answer yes alone, or no with your reason.")
    return inbox.Answer(
        question=asked.question, text=text, approved=approved, expires=time.time() + lasts if approved else None
    )


def _question(state: State, name: str | None) -> Asked:
    questions = state.open_questions()
    if not questions:
        raise MeaError(f"Run {state.opened.run_id} has no open question.")
    named = [asked for asked in questions if name in (None, asked.question, asked.contract)]
    if len(named) != 1:
        listed = "".join(f"\n  {asked.question}: {asked.text}" for asked in questions)
        raise MeaError(f"Say which question you answer, with --to. These are open:{listed}")
    return named[0]
