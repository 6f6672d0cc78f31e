"""The rules for contracts, from planning to the final gate."""

from .. import events as e
from ..state import Attempt, Record, State
from .moves import current, fail, final_checks, move, record_of, require, require_evidence, rule


@rule
def _plan(state: State, event: e.Planned, _at: float) -> None:
    ids = {terms.id for terms in event.contracts}
    require(len(ids) == len(event.contracts) and ids.isdisjoint(state.contracts), "a contract id is used twice")
    require(all(terms.checks for terms in event.contracts), "a contract has nothing to be checked by")
    for terms in event.contracts:
        state.contracts[terms.id] = Record(terms=terms)
        if terms.group:
            state.unverified[terms.group] = state.unverified.get(terms.group, 0) + 1


@rule
def _start(state: State, event: e.Started, at: float) -> None:
    record = record_of(state, event.contract, "pending", "stale")
    require(event.attempt == len(record.attempts) + 1 and event.goal == state.goal, "the attempt is out of turn")
    require(event.tree == state.head, "an attempt starts from the head")
    require(all(map(state.is_met, record.terms.needs)), "a contract that it needs is not verified")
    if record.terms.effect == "irreversible" and not event.inquiry:
        question = state.questions.get(event.approval or "")
        approved = question and question.answer and question.answer.approved
        require(approved and question and question.asked.contract == event.contract, "nobody has approved it")
    attempt = Attempt(
        number=event.attempt, base=event.tree, began=at, goal=event.goal, inquiry=event.inquiry, approval=event.approval
    )
    record.attempts.append(attempt)
    move(state, record, "running")


@rule
def _execute(state: State, event: e.Executed, _at: float) -> None:
    attempt = current(state, event, "running").attempts[-1]
    require(attempt.execution is None and not attempt.inquiry, "the attempt has already run")
    attempt.execution, attempt.captured, attempt.reused = event.execution, event.captured, event.reused


@rule
def _observe(state: State, event: e.Observed, _at: float) -> None:
    record = current(state, event, "running")
    attempt = record.attempts[-1]
    require(event.tree == attempt.base if attempt.inquiry else attempt.execution, "the attempt has not run")
    attempt.branch, attempt.diff = event.tree, event.diff
    attempt.changed, attempt.dropped = event.changed, event.dropped
    move(state, record, "observed")


@rule
def _note(state: State, event: e.Evidence, _at: float) -> None:
    runs = state.evidence.setdefault(key := f"{event.check}@{event.tree}", [])
    if event.verdict == "pass":
        state.proved[key] = len(runs)
    runs.append(event)


@rule
def _expire(state: State, event: e.Expired, _at: float) -> None:
    for check, tree in event.evidence:
        state.proved.pop(f"{check}@{tree}", None)
        if tree == state.gated:
            state.gated = None


@rule
def _fail(state: State, event: e.Failed, at: float) -> None:
    fail(state, current(state, event, "running", "observed"), event.failure, event.status, at)


@rule
def _land(state: State, event: e.Landed, at: float) -> None:
    require(event.onto == state.head, "the head has moved")
    require(event.landings and event.landings[-1].tree == event.tree, "the last landing gives the head")
    records = [current(state, landing, "observed") for landing in event.landings]
    require(len({record.terms.id for record in records}) == len(records), "a contract lands twice")
    for record in records:
        require(all(map(state.is_met, record.terms.needs)), "a contract that it needs is not verified")
        require_evidence(state, record.terms.checks, record.attempts[-1].branch)
    require_evidence(state, state.guards, event.tree)
    for record in records:
        record.attempts[-1].landed = at
        move(state, record, "verified")
    state.landings.extend(event.landings)
    state.head, state.gated = event.tree, None
    state.progress.append((at, len(state.landings)))


@rule
def _evict(state: State, event: e.Evicted, at: float) -> None:
    records = [current(state, eviction, "verified") for eviction in event.evictions]
    gone = {record.terms.id for record in records}
    staying = [(landing.contract, landing.attempt) for landing in state.landings if landing.contract not in gone]
    require([(landing.contract, landing.attempt) for landing in event.kept] == staying, "other landings must stay")
    require(event.tree == (event.kept[-1].tree if event.kept else event.start or state.start), "the rest give the head")
    unmet = gone | {record.terms.group for record in records}
    for contract, _ in staying:
        require(unmet.isdisjoint(state.contracts[contract].terms.needs), f"{contract!r} needs an evicted contract")
    settled = {(one.contract, one.attempt) for one in state.landings if event.start or one.settled}
    settled &= {(one.contract, one.attempt) for one in state.delivered_landings}
    for record, eviction in zip(records, event.evictions, strict=True):
        record.attempts[-1].left_behind = (eviction.contract, eviction.attempt) in settled
        fail(state, record, eviction.failure, eviction.status, at)
    state.landings, state.head, state.gated = list(event.kept), event.tree, None
    state.progress.append((at, len(state.landings)))
    if event.start:
        if not event.start == state.start == state.delivered:
            state.edited, state.edited_at = event.edited, at
        state.start = state.delivered = event.start
        state.undone = state.adopting = False
    # The Manager's `done` was about work that is no longer all there.
    if records and state.task and state.task.verdict == "done":
        state.task.verdict = state.task.audit = None


@rule
def _skip(state: State, event: e.Skipped, _at: float) -> None:
    for record in [record_of(state, contract, "pending", "stale", "observed") for contract in event.reasons]:
        move(state, record, event.status, event.reasons[record.terms.id])


@rule
def _gate(state: State, event: e.Gated, _at: float) -> None:
    require(event.tree == state.head, "only the head is gated")
    require_evidence(state, final_checks(state), event.tree)
    state.gated = event.tree
