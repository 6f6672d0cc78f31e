"""The rules for a run's beginning and end, and for one driver taking over from another."""

from .. import events as e
from ..state import OPEN, Recovery, State, Task
from .moves import IllegalMoveError, fail, move, record_of, require, rule


def opened(event: e.Event, at: float) -> State:
    if not isinstance(event, e.Opened):
        raise IllegalMoveError("a run begins by being opened")
    return State(
        opened=event,
        began=at,
        updated=at,
        session_began=at,
        task=Task() if "task" in event.plan else None,
        options=event.options,
        survey=event.survey,
        environment=event.environment,
        surroundings=event.surroundings,
        guards=event.guards,
        end_guards=event.end_guards,
        start=event.tree,
        head=event.tree,
        delivered=event.tree,
    )


@rule
def _open_again(_state: State, event: e.Opened, _at: float) -> None:
    raise IllegalMoveError("the run is already open")


@rule
def _resume(state: State, event: e.Resumed, at: float) -> None:
    require(event.session == state.session + 1 and event.tree == state.head, "another driver came in between")
    require(all(terms.id in state.contracts and terms.checks for terms in event.terms), "the terms are not the run's")
    retried = [record_of(state, name, "failed", "inconclusive", "blocked", "cancelled") for name in event.retry]
    cut = state.with_status("running")
    if cut or state.status in ("running", "cancelled"):
        seconds = sum(state.updated - record.attempts[-1].began for record in cut)
        state.recoveries.append(Recovery(at=at, contracts=[record.terms.id for record in cut], seconds=seconds))
    for record in cut:
        fail(state, record, e.Failure(cause="interrupted", reason="its driver ended"), "pending", at)
    for record in retried:
        record.turn = len(record.attempts)
        if record.terms.id in event.repeat:
            record.forgiven = record.turn
        move(state, record, "pending")
    state.driven, state.session_began = state.driven + state.updated - state.session_began, at
    if (task := state.task) and event.purpose == "run" and (task.verdict == "blocked" or event.retry):
        task.verdict, task.idle = None, 0
    for terms in event.terms:
        state.contracts[terms.id].terms = terms
    unchanged = event.surroundings == state.surroundings
    passes = state.proved.items() if unchanged else ()
    state.proved = {key: n for key, n in passes if state.evidence[key][n].environment == event.environment}
    state.session, state.purpose, state.branch, state.options = (
        event.session,
        event.purpose,
        event.branch,
        event.options,
    )
    if event.survey:
        state.survey, state.adopting = event.survey, True
    state.environment, state.surroundings = event.environment, event.surroundings
    state.guards, state.end_guards = event.guards, event.end_guards
    state.status, state.reason, state.ended, state.gated = "running", None, None, None


@rule
def _end(state: State, event: e.Ended, at: float) -> None:
    require(event.status not in ("running", "interrupted"), "that is no ending")
    require(state.status == "running" or (state.status, event.status) == ("waiting", "cancelled"), "the run has ended")
    if event.status == "completed":
        # What the Manager planned may have failed and been done another way.
        owed = (record for record in state.contracts.values() if not record.terms.mandate or record.status in OPEN)
        require(all(record.status == "verified" for record in owed), "a contract is unverified")
        require(not state.task or state.holds(state.task.audit or "", state.head), "the last audit has not passed")
        require(state.gated == state.head, "the head has not passed the final gate")
    state.status, state.reason, state.ended = event.status, event.reason, at
