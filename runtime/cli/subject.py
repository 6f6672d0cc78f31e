"""Works out which run, contracts and attempts the words of a command mean."""

import contextlib
from typing import NamedTuple

from ..errors import MeaError
from ..home import RunFolder, find_run, project_root, runs
from ..ledger import read_state
from ..state import Attempt, Record, State
from ..wording import count, some
from . import output

_EARLIER_RUNS = 20
"""How far back a contract that the latest run lacks is looked for."""


class Subject(NamedTuple):
    folder: RunFolder
    state: State
    records: list[Record]
    """Empty for the whole run."""


def find_subject(first: str | None, second: str | None, project: str) -> Subject:
    """A word on its own is a contract of the latest run, or else a run, or else a contract of an earlier run."""
    root = project_root(project)
    if first is None or second is not None:
        subject = _subject(find_run(first, root), second)
        if second is not None and not subject.records:
            raise MeaError(f"Run {subject.folder.id} has no contract {second!r}. {_suggestion(subject.state, second)}")
        return subject
    folders = runs(root)
    latest = None
    # A damaged latest run must not hide the others.
    with contextlib.suppress(MeaError):
        if folders and (latest := _subject(folders[0], first)).records:
            return latest
    if any(folder.id.endswith(first) for folder in runs()):
        return _subject(find_run(first, root), None)
    for folder in folders[1:_EARLIER_RUNS]:
        with contextlib.suppress(MeaError):
            if (earlier := _subject(folder, first)).records:
                output.tell([[(f"The latest run has no {first}. This is from run {folder.id}.", "faint")]])
                return earlier
    latest = latest or _subject(find_run(None, root), first)
    raise MeaError(f"There is no run or contract {first!r}. {_suggestion(latest.state, first)}")


def _subject(folder: RunFolder, name: str | None) -> Subject:
    state = read_state(folder.ledger)
    return Subject(folder, state, named(state, name) if name is not None else [])


def named(state: State, name: str) -> list[Record]:
    """The contract with that id, or else the contracts of that `each`, or else those for that item."""
    if name in state.contracts:
        return [state.contracts[name]]
    records = state.contracts.values()
    return [r for r in records if r.terms.group == name] or [
        r for r in records if r.terms.item and r.terms.item.removeprefix("./") == name.removeprefix("./")
    ]


def _suggestion(state: State, name: str) -> str:
    from ..plans.rules import nearest

    if near := nearest(name, state.contracts):
        return f"Did you mean {near!r}?"
    return f"The contracts are {some(list(state.contracts))}; `mea list` shows the runs."


def attempts_of(record: Record, number: int | None) -> list[Attempt]:
    return [attempt for attempt in record.attempts if number in (None, attempt.number)]


def require_attempt(subject: Subject, number: int | None) -> None:
    if number is None:
        return
    if not subject.records:
        raise MeaError("`--attempt` needs a contract. Name one.")
    if number > (most := max(len(record.attempts) for record in subject.records)):
        raise MeaError(f"There is no attempt {number}: {subject.records[0].terms.id} had {count(most, 'attempt')}.")
