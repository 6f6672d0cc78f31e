"""The Manager's loop: it is shown the audited state, and its decision is vetted and recorded."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...sandbox.snapshots import View
from ...sandbox.store import EMPTY
from ...scheduler.paths import PathSet
from ...scheduler.placement import WorkerLostError
from ..audit import Auditor
from ..checks import BoundCheck
from ..events import Asked, Decided, Execution, Failure, Planned, Requirement, Reviewed
from ..history import evict
from ..plans.expand import Item
from ..state import OPEN, State
from ..terms import terms_for
from ..views import Scope, Views
from ..wording import tail
from ..worker import Job, Result
from . import prompts, replies
from .auditor import bind_criteria
from .budget import OutOfBudgetError
from .replies import Decision, RejectedError
from .settings import settings_for, timeout_for
from .vetting import Vetted, vet

if TYPE_CHECKING:
    from ..context import Context

WARN_AFTER, STOP_AFTER = 2, 5
"""Rounds in a row without progress."""
WHOLE_REQUEST = "The request, with its amendments, is met in full. If not, say in the evidence what is missing."


def is_due(state: State) -> bool:
    """Whether the Manager has something to decide."""
    task = state.task
    if not task or task.verdict or any(not asked.contract for asked in state.open_questions()):
        return False
    if task.planned_for != state.goal:  # Nothing starts before it has planned.
        return True
    wakers = task.rounds[-1].wake_after if task.rounds else []

    def is_notable(name: str) -> bool:
        record = state.contracts.get(name)
        return not record or record.status != "verified" or name in wakers or not record.attempts[-1].changed

    return any(map(is_notable, task.news[task.seen :])) or not state.with_status(*OPEN)


async def decide(context: "Context") -> None:
    """One round."""
    state, task = context.state, context.state.task
    assert task
    about: dict[str, Any] = {"round": len(task.rounds) + 1, "goal": state.goal, "seen": len(task.news)}
    if task.idle >= STOP_AFTER:
        why = f"{task.idle} rounds made no progress" + (f"; in the last, {task.rejection}" if task.rejection else "")
        context.record(Reviewed(tree=state.head, round=len(task.rounds), stuck=why))
        return
    if len(task.rounds) >= state.options.max_rounds:
        raise OutOfBudgetError(
            f"its {state.options.max_rounds} rounds ran out; `mea resume --max-rounds N` raises that"
        )
    result, execution = await _consult(context)
    try:
        if not result.agent or result.agent.ending != "finished":
            raise RejectedError(f"there was no reply: {result.agent.reason if result.agent else result.fault}")
        decision = replies.parsed(Decision, result.agent.data)
        vetted = vet(decision, state, context.rules.plan)
    except RejectedError as error:
        context.record(Decided(tree=state.head, action="rejected", note=str(error), execution=execution, **about))
        return
    with context.ledger.together():
        _enact(context, decision, vetted, execution, about)


async def _consult(context: "Context") -> tuple[Result, Execution | None]:
    plan, task = context.rules.plan, context.state.task
    assert task and plan.task
    warning = (
        task.idle >= WARN_AFTER and f"{task.idle} rounds made no progress. Take a new approach, ask, or say blocked."
    )
    image = plan.task.defaults and plan.task.defaults.image
    job = Job((), View(EMPTY, hermetic=True), timeout_for(plan, "manager"), image=image)
    try:
        return await context.calls.call(
            "manager",
            settings_for(plan, "manager"),
            prompts.for_manager(context, warning or None),
            job,
            schema=replies.schema(Decision),
        )
    except WorkerLostError as error:
        return Result("", "", 0, 0, fault=f"its worker was lost: {error}"), None


def _enact(context: "Context", decision: Decision, vetted: Vetted, execution: Execution | None, about: dict) -> None:
    state = context.state
    # It is asked again once what is running has ended.
    waits = decision.action == "done" and bool(state.with_status(*OPEN))
    context.record(
        Decided(
            tree=state.head,
            action="execute" if waits else decision.action,
            note=decision.reason,
            requirements=vetted.requirements,
            retire=decision.retire,
            drop=[*decision.drop, *vetted.outdated],
            wake_after=decision.wake_after,
            execution=execution,
            **about,
        )
    )
    if vetted.outdated:
        evict(
            context,
            dict.fromkeys(vetted.outdated, Failure(cause="amended", reason="what it served was amended or refuted")),
        )
    if decision.action == "ask" and decision.question:
        name = f"q{len(state.questions) + 1}"
        context.record(Asked(tree=state.head, question=name, text=decision.question, choices=decision.choices))
    if vetted.contracts:
        for contract, _ in vetted.contracts:
            context.rules.add(contract)
        terms = terms_for([Item(contract) for contract, _ in vetted.contracts], context.rules)
        for one, (_, mandate) in zip(terms, vetted.contracts, strict=True):
            one.mandate = mandate
        context.record(Planned(tree=state.head, contracts=terms))


def last_audit(context: "Context", views: Views) -> BoundCheck:
    """Every requirement and the request itself, judged on the whole tree."""
    task = context.state.task
    assert task
    requirements = list(task.requirements.values())
    criteria = (*(one.text for one in requirements), WHOLE_REQUEST)
    bound = bind_criteria(context.rules.plan, None, _whole_scope(context, views), criteria, "auditor", task.amendments)
    return replace(bound, optional=frozenset(n for n, one in enumerate(requirements) if not one.hard))


def _whole_scope(context: "Context", views: Views) -> Scope:
    """The tree, with the mounts and the ignored files that the Manager's landed contracts were given."""
    task, given = context.rules.plan.task, Scope()
    if task and task.defaults:
        landed = (record.terms for record in context.state.with_status("verified") if record.terms.mandate)
        reads = tuple(pattern for terms in landed for pattern in terms.spec.get("reads", ()))
        given = views.scope(task.defaults.model_copy(update={"reads": reads}))
    return Scope(declared=PathSet(["**"]), private=given.private, mounts=given.mounts)


def hand_back(context: "Context", guard: BoundCheck) -> None:
    """Refute the Manager's `done` with an end guard that fails on the head."""
    state, task = context.state, context.state.task
    assert task
    evidence = state.evidence_for(guard.key, state.head)[-1]
    missing = Requirement(
        id=f"guard#{state.end_guards.index(guard.key) + 1}",
        text=f"The {guard} passes. Nothing is applied until it does.",
        hard=False,  # The guard itself enforces it, and the last audit may be unable to run that.
        since=len(task.rounds) + 1,
        refutation=f"it {evidence.detail}\n{tail(context.ledger.output(evidence.execution.log), 40)[-4000:]}",
    )
    context.record(Reviewed(tree=state.head, round=len(task.rounds), check=guard.key, missing=missing))


async def prove_done(context: "Context", auditor: Auditor) -> bool:
    """Hold the Manager's `done` against the head. If it is refuted, the Manager is due again."""
    state, task, bound = context.state, context.state.task, last_audit(context, context.views)
    assert task
    evidence = await auditor.prove(bound, state.head, "gate")
    about = {"tree": state.head, "round": len(task.rounds), "check": bound.key}
    if evidence.verdict != "fail":
        stuck = None if evidence.verdict == "pass" else f"in the last audit, {bound} {evidence.detail}"
        context.record(Reviewed(passed=not stuck, stuck=stuck, **about))
        return True
    *rulings, whole = evidence.judgement.rulings if evidence.judgement else [None]
    pairs = zip(task.requirements.values(), rulings, strict=False)
    refuted = {one.id: ruling.evidence for one, ruling in pairs if one.hard and ruling and ruling.verdict == "fail"}
    missing = None
    if not refuted:
        text = whole.evidence if whole and whole.verdict == "fail" else evidence.detail
        missing = Requirement(
            id=f"audit#{len(task.rounds)}",
            text=f"What the last audit found is mended: {text}",
            since=len(task.rounds) + 1,
        )
    context.record(Reviewed(refuted=refuted, missing=missing, **about))
    return False
