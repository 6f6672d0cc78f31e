"""The fold from events to state. It does no I/O, and checks each move in full before it changes anything."""

from collections.abc import Iterable

from . import events as e
from .state import Attempt, Record, State


class IllegalMoveError(Exception):
    """The event can't follow from the state, which is left as it was."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise IllegalMoveError(rule)


def fold(state: State | None, line: e.Line) -> State:
    """The state after one more event. For speed, `state` is updated in place."""
    event = line.event
    _require(line.role == event.role, f"the {line.role} can't record {type(event).__name__}")
    if state is None:
        if not isinstance(event, e.Opened):
            raise IllegalMoveError("a run begins by being opened")
        return State(opened=event, began=line.at, head=event.tree, last_event=line.id)
    _require(state.status == "running", "the run has ended")
    match event:
        case e.Opened():
            raise IllegalMoveError("the run is already open")
        case e.Planned():
            _plan(state, event)
        case e.Started():
            _start(state, event, line.at)
        case e.Executed():
            attempt = _current(state, event, "running").attempts[-1]
            _require(attempt.execution is None, "the attempt has already run")
            attempt.execution, attempt.captured = event.execution, event.captured
        case e.Observed():
            _observe(state, event)
        case e.Evidence():
            state.evidence.setdefault(f"{event.check}@{event.tree}", []).append(event)
        case e.Failed():
            record = _current(state, event, "running", "observed")
            _fail(state, record, event.failure, event.status)
        case e.Landed():
            _land(state, event, line.at)
        case e.Evicted():
            _evict(state, event)
        case e.Skipped():
            _skip(state, event)
        case e.Gated():
            _require(event.tree == state.head, "only the head is gated")
            _require_evidence(state, final_checks(state), event.tree)
            state.gated = event.tree
        case e.Applied():
            _require(state.gated == state.head, "the head has not passed the final gate")
            _require_evidence(state, final_checks(state), event.tree)
            state.applied = event
        case e.Ended():
            _end(state, event, line.at)
    if isinstance(event, e.AttemptEvent):
        state.contracts[event.contract].last_event = line.id
    elif not isinstance(event, e.Evidence):
        state.last_event = line.id
    return state


def final_checks(state: State) -> list[str]:
    """All that must hold on the final tree."""
    lasting = (key for record in state.with_status("verified") for key in record.lasting)
    return list(dict.fromkeys([*state.opened.guards, *state.opened.end_guards, *lasting]))


def _require_evidence(state: State, checks: Iterable[str], tree: str | None) -> None:
    _require(all(state.holds(key, tree) for key in checks), f"a check has no passing evidence on tree {tree}")


def _record(state: State, contract: str, *statuses: e.Status) -> Record:
    _require(contract in state.contracts, f"there is no contract {contract!r}")
    record = state.contracts[contract]
    _require(record.status in statuses, f"contract {contract!r} is {record.status}")
    return record


def _current(state: State, about: e.AttemptEvent | e.Landing | e.Eviction, *statuses: e.Status) -> Record:
    """The contract that a result is about, unless the result is late."""
    record = _record(state, about.contract, *statuses)
    _require(about.attempt == len(record.attempts), f"attempt {about.attempt} of {about.contract!r} is over")
    _require(not isinstance(about, e.AttemptEvent) or about.goal == state.goal, "the goal has changed")
    return record


def _move(state: State, record: Record, status: e.Status, reason: str | None = None) -> None:
    if group := record.terms.group:
        state.unverified[group] += (record.status == "verified") - (status == "verified")
    record.status, record.reason = status, reason


def _plan(state: State, event: e.Planned) -> None:
    ids = {terms.id for terms in event.contracts}
    _require(len(ids) == len(event.contracts) and ids.isdisjoint(state.contracts), "a contract id is used twice")
    _require(all(terms.checks for terms in event.contracts), "a contract has nothing to be checked by")
    for terms in event.contracts:
        state.contracts[terms.id] = Record(terms=terms)
        if terms.group:
            state.unverified[terms.group] = state.unverified.get(terms.group, 0) + 1


def _start(state: State, event: e.Started, at: float) -> None:
    record = _record(state, event.contract, "pending", "stale")
    _require(event.attempt == len(record.attempts) + 1 and event.goal == state.goal, "the attempt is out of turn")
    _require(event.tree == state.head, "an attempt starts from the head")
    _require(all(map(state.is_met, record.terms.needs)), "a contract that it needs is not verified")
    record.attempts.append(Attempt(number=event.attempt, base=event.tree, began=at))
    _move(state, record, "running")


def _observe(state: State, event: e.Observed) -> None:
    record = _current(state, event, "running")
    attempt = record.attempts[-1]
    _require(attempt.execution, "the attempt has not run")
    attempt.branch, attempt.diff, attempt.changed, attempt.dropped = (
        event.tree,
        event.diff,
        event.changed,
        event.dropped,
    )
    _move(state, record, "observed")


def _fail(state: State, record: Record, failure: e.Failure, status: e.Status) -> None:
    record.attempts[-1].failure = failure
    _move(state, record, status, failure.reason)


def _land(state: State, event: e.Landed, at: float) -> None:
    _require(event.onto == state.head, "the head has moved")
    _require(event.landings and event.landings[-1].tree == event.tree, "the last landing gives the head")
    records = [_current(state, landing, "observed") for landing in event.landings]
    _require(len({record.terms.id for record in records}) == len(records), "a contract lands twice")
    for record in records:
        _require(all(map(state.is_met, record.terms.needs)), "a contract that it needs is not verified")
        _require_evidence(state, record.terms.checks, record.attempts[-1].branch)
    _require_evidence(state, state.opened.guards, event.tree)
    for record in records:
        record.attempts[-1].landed = at
        _move(state, record, "verified")
    state.landings.extend(event.landings)
    state.head, state.gated = event.tree, None


def _evict(state: State, event: e.Evicted) -> None:
    records = [_current(state, eviction, "verified") for eviction in event.evictions]
    gone = {record.terms.id for record in records}
    staying = [(landing.contract, landing.attempt) for landing in state.landings if landing.contract not in gone]
    _require([(landing.contract, landing.attempt) for landing in event.kept] == staying, "other landings must stay")
    _require(event.tree == (event.kept[-1].tree if event.kept else state.opened.tree), "the rest give the head")
    unmet = gone | {record.terms.group for record in records}
    for contract, _ in staying:
        _require(unmet.isdisjoint(state.contracts[contract].terms.needs), f"{contract!r} needs an evicted contract")
    for record, eviction in zip(records, event.evictions, strict=True):
        _fail(state, record, eviction.failure, eviction.status)
    state.landings, state.head, state.gated = list(event.kept), event.tree, None


def _skip(state: State, event: e.Skipped) -> None:
    for record in [_record(state, contract, "pending", "stale", "observed") for contract in event.reasons]:
        _move(state, record, event.status, event.reasons[record.terms.id])


def _end(state: State, event: e.Ended, at: float) -> None:
    _require(event.status not in ("running", "interrupted"), "that is no ending")
    if event.status == "completed":
        _require(all(record.status == "verified" for record in state.contracts.values()), "a contract is unverified")
        _require(state.gated == state.head, "the head has not passed the final gate")
    state.status, state.reason, state.ended = event.status, event.reason, at
