"""The rules for a task. The Manager states requirements and plans; only audits make anything count as met."""

from msgspec.structs import replace

from .. import events as e
from ..state import OPEN, State, Task
from .moves import fail, move, require, require_evidence, rule


def _task(state: State) -> Task:
    require(state.task, "the run has no task")
    assert state.task
    return state.task


@rule
def _spend(state: State, event: e.Spent, _at: float) -> None:
    total, more = state.spending.setdefault(event.by, e.Spending()), event.spending
    for name in more.__struct_fields__:
        if (value := getattr(more, name)) is not None:
            setattr(total, name, (getattr(total, name) or 0) + value)


@rule
def _decide(state: State, event: e.Decided, _at: float) -> None:
    task = _task(state)
    require(event.round == len(task.rounds) + 1 and event.goal == state.goal, "the decision is late")
    restated = {*event.retire, *(one.id for one in event.requirements)} & task.requirements.keys()
    require(not restated or task.planned_for != state.goal, "only an amendment changes a requirement")
    task.rounds.append(event)
    task.seen = event.seen
    # Waiting for work that is under way is no lack of progress.
    task.idle += event.action == "rejected" or not state.with_status(*OPEN)
    if event.action == "rejected":
        task.rejection = event.note
        task.news.append("")
        return
    for name in event.retire:
        task.requirements.pop(name, None)
    task.requirements |= {one.id: one for one in event.requirements}
    task.dropped += event.drop
    task.rejection = task.audit = None
    if event.action in ("execute", "done"):
        task.planned_for = state.goal
    if event.action in ("done", "blocked"):
        task.verdict, task.reason = event.action, event.note


@rule
def _review(state: State, event: e.Reviewed, _at: float) -> None:
    task = _task(state)
    require(event.round == len(task.rounds), "the review is late")
    if event.passed:
        require(task.verdict == "done" and event.check and event.tree == state.head, "nothing is claimed of this tree")
        require_evidence(state, [event.check or ""], event.tree)
        task.audit = event.check
    elif event.stuck:
        task.verdict, task.reason = "blocked", event.stuck
    else:
        require(event.refuted.keys() <= task.requirements.keys(), "there is no such requirement")
        for name, why in event.refuted.items():
            task.requirements[name] = replace(task.requirements[name], since=event.round + 1, refutation=why)
        if event.missing:
            task.requirements[event.missing.id] = event.missing
        task.verdict, task.rejection = None, "the last audit found that it is not done; see the requirements"


@rule
def _amend(state: State, event: e.Amended, at: float) -> None:
    task = _task(state)
    require(event.goal == state.goal + 1, "another amendment came in between")
    why = "the task was amended before it landed"
    for record in state.with_status(*OPEN):
        if record.terms.mandate:
            task.dropped.append(record.terms.id)
        # A contract that the user wrote runs again; the Manager plans its own anew.
        status = "cancelled" if record.terms.mandate else "pending"
        if record.status in ("running", "observed"):
            fail(state, record, e.Failure(cause="amended", reason=why), status, at)
        else:
            move(state, record, status, why)
    for question in state.questions.values():
        question.withdrawn = question.withdrawn or not question.answer
    state.goal = event.goal
    task.amendments.append(event.text)
    task.news.append("")
    task.verdict, task.audit, task.idle = None, None, 0
