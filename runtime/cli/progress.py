"""What a run is doing, read from its ledger, and the plain lines that say so where there is no terminal."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol, get_args

from .. import events
from ..state import OPEN, Record, State
from ..wording import count, some
from . import output
from .output import Row, duration, style_of

Phase = Literal["running", "auditing", "merging"]
_PHASES = get_args(Phase)
_SILENCE_SECONDS = 30


class Progress(Protocol):
    period: float
    """Seconds between ticks."""

    def observe(self, state: State, lines: list[events.Line]) -> None: ...

    def tick(self, state: State | None) -> None: ...

    def cancelling(self) -> None: ...

    def close(self) -> None: ...


class Activity(NamedTuple):
    contract: str
    phase: Phase
    since: float
    attempt: int


class News(NamedTuple):
    """An outcome: of one contract, or of several that share it."""

    contracts: list[str]
    status: events.Status
    detail: str

    def row(self) -> Row:
        word = "retrying" if self.status in OPEN else self.status
        style = "warn" if self.status in OPEN else style_of(self.status)
        return [(f"{word:<9} ", style), some(self.contracts, 3), (f"  {self.detail}", "faint")]


def activities(state: State) -> list[Activity]:
    """The contracts under way, phase by phase, and the longest at it first."""
    found = (_activity(state, record) for record in state.with_status("running", "observed"))
    return sorted(found, key=lambda activity: (_PHASES.index(activity.phase), activity.since))


def _activity(state: State, record: Record) -> Activity:
    name, attempt = record.terms.id, record.attempts[-1]
    if record.status == "running" or not attempt.execution:
        return Activity(name, "running", attempt.began, attempt.number)
    if not all(state.holds(check, attempt.branch) for check in record.terms.checks):
        return Activity(name, "auditing", attempt.execution.finished, attempt.number)
    audited = (state.evidence_for(check, attempt.branch)[0].execution.finished for check in record.terms.checks)
    return Activity(name, "merging", max(attempt.execution.finished, *audited), attempt.number)


def interlude(state: State | None) -> str:
    """What the run does while no contract is under way."""
    if state is None:
        return "Taking a snapshot of the project"
    if not all(state.holds(guard, state.start) for guard in state.guards) and not state.landings:
        return "Running the guards on the starting tree"
    if (task := state.task) and not state.gated:
        return (
            "Auditing the whole result"
            if task.verdict == "done"
            else f"The Manager is planning round {len(task.rounds) + 1}"
        )
    if state.with_status(*OPEN):
        return "Starting contracts"
    return "Applying the result" if state.gated else "Running every check on the final tree"


def news(state: State, line: events.Line) -> Iterator[News]:
    match event := line.event:
        case events.Landed():
            for landing in event.landings:
                began = state.contracts[landing.contract].attempts[landing.attempt - 1].began
                yield News([landing.contract], "verified", duration(line.at - began))
        case events.Failed() if event.failure.cause != "interrupted":
            yield News([event.contract], event.status, event.failure.reason)
        case events.Evicted():
            for eviction in event.evictions:
                yield News([eviction.contract], eviction.status, f"taken out again: {eviction.failure.reason}")
        case events.Asked():
            yield News([event.contract or "the run"], "blocked", f"{event.text} (`mea answer --to {event.question}`)")
        case events.Skipped():
            alike: dict[str, list[str]] = {}
            for name, reason in event.reasons.items():
                alike.setdefault(reason, []).append(name)
            yield from (News(names, event.status, reason) for reason, names in alike.items())


class PlainProgress:
    """A line for each outcome, and one to break a long silence."""

    period = 0.5

    def __init__(self) -> None:
        self._ended: set[str] = set()
        self._spoke = time.monotonic()

    def observe(self, state: State, lines: list[events.Line]) -> None:
        if rows := [row for line in lines for row in self._rows(state, line)]:
            self._tell(rows)

    def _rows(self, state: State, line: events.Line) -> Iterator[Row]:
        total, opened = len(state.contracts), state.opened
        if isinstance(line.event, events.Planned) and line.event.contracts:
            contracts = count(len(line.event.contracts), "contract")
            width = f"up to {state.options.jobs} at once" if state.options.jobs else "on a cluster"
            first = len(line.event.contracts) == total
            yield [f"Run {opened.run_id}: {contracts}, {width}, in {opened.sandbox}" if first else f"{contracts} added"]
        if isinstance(line.event, events.Decided):
            note = f": {line.event.note}" if line.event.action in ("rejected", "blocked") else ""
            yield [f"Round {line.event.round}: ", (line.event.action, "note"), note]
        if isinstance(line.event, events.Resumed) and line.event.purpose == "run":
            self._ended = {name for name, record in state.contracts.items() if record.status not in OPEN}
            yield [f"Run {opened.run_id} goes on: {len(state.landings):,} of {count(total, 'contract')} landed so far"]
        for item in news(state, line):
            (self._ended.difference_update if item.status in OPEN else self._ended.update)(item.contracts)
            yield [f"[{len(self._ended):>{len(str(total))}}/{total}] ", *item.row()]

    def tick(self, state: State | None) -> None:
        if time.monotonic() - self._spoke > _SILENCE_SECONDS:
            now, busy = time.time(), activities(state) if state else []
            doing = some([f"{one.contract} ({one.phase}, {duration(now - one.since)})" for one in busy])
            self._tell([[f"Under way: {doing}" if busy else interlude(state)]])

    def cancelling(self) -> None:
        self._tell([["Cancelling"]])

    def close(self) -> None:
        pass

    def _tell(self, rows: list[Row]) -> None:
        self._spoke = time.monotonic()
        output.tell(rows)
