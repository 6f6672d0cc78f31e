"""The rules for all that reaches past the run: the user's folder, people, and other systems."""

from .. import events as e
from ..state import OPEN, Attempt, Compensation, Question, State
from .moves import final_checks, require, require_evidence, rule


@rule
def _begin_transaction(state: State, event: e.Applying, _at: float) -> None:
    require(state.applying is None, "another transaction is open")
    if event.undo:
        require(state.applies, "nothing is applied")
    else:
        require(state.gated == state.head and not state.undone, "the head has not passed the final gate")
        require_evidence(state, final_checks(state), event.tree if event.tree != event.before else state.head)
    state.applying = event


@rule
def _end_transaction(state: State, event: e.Applied, _at: float) -> None:
    transaction = state.applying
    require(transaction and transaction.journal == event.journal, "no such transaction is open")
    assert transaction
    state.applying = None
    if event.made and transaction.undo:
        state.applies, state.delivered_landings, state.undone = [], [], True
        for attempt in (attempt for record in state.contracts.values() for attempt in record.attempts):
            attempt.left_behind = False
    elif event.made:
        state.applies.append(transaction)
        state.delivered, state.delivered_landings = state.head, list(state.landings)


@rule
def _branch(state: State, event: e.Branched, _at: float) -> None:
    require(state.gated == state.head == event.tree, "the head has not passed the final gate")
    state.branched = event


@rule
def _ask(state: State, event: e.Asked, at: float) -> None:
    require(event.question not in state.questions, "the question has been asked")
    for earlier in state.questions.values():
        if event.contract and earlier.asked.contract == event.contract and not earlier.answer:
            earlier.withdrawn = True
    state.questions[event.question] = Question(asked=event, at=at)


@rule
def _answer(state: State, event: e.Answered, _at: float) -> None:
    require(any(asked.question == event.question for asked in state.open_questions()), "the question is not open")
    state.questions[event.question].answer = event
    if state.task and not state.questions[event.question].asked.contract:
        state.task.news.append("")
        state.task.idle = 0


def _attempt(state: State, event: e.AttemptEvent) -> Attempt:
    record = state.contracts.get(event.contract)
    require(record and record.terms.effect == "compensable", "the contract can't be compensated")
    assert record
    require(1 <= event.attempt <= len(record.attempts), "there is no such attempt")
    return record.attempts[event.attempt - 1]


@rule
def _begin_compensation(state: State, event: e.Compensating, at: float) -> None:
    attempt = _attempt(state, event)
    require(state.contracts[event.contract].status not in (*OPEN, "verified"), "its work is not withdrawn")
    require(not any(earlier.succeeded for earlier in attempt.compensations), "it has been compensated")
    attempt.compensations.append(Compensation(began=at))


@rule
def _end_compensation(state: State, event: e.Compensated, _at: float) -> None:
    compensations = _attempt(state, event).compensations
    require(compensations and compensations[-1].execution is None, "no compensation is under way")
    compensations[-1].execution = event.execution
