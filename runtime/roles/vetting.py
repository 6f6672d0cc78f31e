"""Checks a Manager's decision against the state. Pure: it gives what to record, or raises `RejectedError`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from ...scheduler.order import CycleError, stable_order
from ...scheduler.paths import PathSet, escape, literal_start, overlap
from ..events import Mandate, Requirement
from ..folder.ignore import IgnoreRules
from ..plans.models import Contract, Plan
from ..plans.rules import problem_with
from ..state import OPEN, Record, State
from ..wording import some
from . import standing
from .auditor import FINDINGS
from .replies import Decision, Order, RejectedError


@dataclass(frozen=True)
class Vetted:
    requirements: list[Requirement]
    """New or restated."""
    contracts: list[tuple[Contract, Mandate]]
    outdated: list[str]
    """Verified contracts to take out: an amendment changed their requirement, or the last audit refuted it."""


def vet(decision: Decision, state: State, plan: Plan) -> Vetted:
    assert state.task
    number = len(state.task.rounds) + 1
    stated = list(_stated(decision, state, number))
    changed = {*decision.retire, *(one.id for one in stated if one.id in state.task.requirements)}
    requirements = {name: one for name, one in state.task.requirements.items() if name not in changed} | {
        one.id: one for one in stated
    }
    refuted = [name for name in decision.drop if name in state.contracts and _is_refuted(state, state.contracts[name])]
    # Open contracts may be built on it. After an amendment none has begun.
    _require(
        not (refuted and state.task.planned_for == state.goal and state.with_status(*OPEN)),
        f"{some(refuted)} can't be dropped while contracts are under way; drop it once they have ended",
    )
    outdated = list(dict.fromkeys([*_outdated(state, changed), *refuted]))
    for name in decision.drop:
        _require(
            name in outdated or (name in state.contracts and state.contracts[name].status not in (*OPEN, "verified")),
            f"`drop` takes contracts that did not land or that the last audit refuted, which {name} is not",
        )
    _require(decision.action == "execute" or not decision.contracts, "only `execute` takes contracts")
    _require(decision.action != "ask" or decision.question, "`ask` needs a `question`")
    _require(decision.action != "blocked" or decision.reason, "`blocked` needs a `reason`")
    if decision.action in ("execute", "done"):
        _require(
            any(one.hard for one in requirements.values()),
            "state the request's requirements first, at least one of them hard",
        )
    contracts = [
        (_contract(order, plan, requirements), _mandate(order, state, requirements, number))
        for order in decision.contracts
    ]
    if decision.action == "execute":
        _require(contracts or state.with_status(*OPEN), "nothing is running, so `execute` needs contracts")
        _check_ids(decision, state, outdated)
        _refuse_private([contract for contract, _ in contracts], state, plan)
        _refuse_repeats([contract for contract, _ in contracts], state)
        if any(contract.writes or contract.shared for contract, _ in contracts):
            served = {*decision.later, *(name for _, mandate in contracts for name in mandate.serves)}
            uncovered = [name for name in _unserved(state, requirements, (*OPEN, "verified")) if name not in served]
            _require(not uncovered, f"no contract serves {some(uncovered)}; add one, or list it under `later`")
    if decision.action == "done":
        unmet = _unserved(state, requirements, (*OPEN, "verified"))
        _require(not unmet, f"it is not done: no verified contract serves {some(unmet)}")
        stuck = [record.terms.id for record in standing.unresolved(state) if record.terms.id not in decision.drop]
        _require(not stuck, f"it is not done: {some(stuck)} did not land; have that work done, or `drop` it")
    return Vetted(stated, contracts, outdated)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise RejectedError(otherwise)


def _stated(decision: Decision, state: State, number: int) -> Iterator[Requirement]:
    """Only an amendment lets the Manager change or retire a requirement."""
    assert state.task
    known, amended = state.task.requirements, state.task.planned_for != state.goal
    _require(
        len({one.id for one in decision.requirements}) == len(decision.requirements), "two requirements have one id"
    )
    for name in decision.retire:
        _require(amended and name in known, f"{name} can't be retired: only an amendment takes a requirement back")
    for one in decision.requirements:
        if (old := known.get(one.id)) and (old.text, old.hard, old.throughout) == (one.text, one.hard, one.throughout):
            continue
        _require(old is None or amended, f"the requirement {one.id} stands as it was stated; add another if need be")
        yield Requirement(since=number, **one.model_dump())


def _outdated(state: State, changed: set[str]) -> list[str]:
    """A contract that was audited against a constraint would go on holding later work to it."""
    assert state.task
    constraints = {one.text for one in map(state.task.requirements.__getitem__, changed) if one.throughout}
    return [
        record.terms.id
        for record in state.with_status("verified")
        if (mandate := record.terms.mandate)
        and (changed.intersection(mandate.serves) or constraints.intersection(record.terms.spec.get("criteria", ())))
    ]


def _is_refuted(state: State, record: Record) -> bool:
    """Its checks may pin the very behaviour that the last audit refused, and would turn every mending away."""
    assert state.task
    if record.status != "verified" or not (mandate := record.terms.mandate):
        return False
    return any(
        one.refutation and one.id in mandate.serves and mandate.round < one.since
        for one in state.task.requirements.values()
    )


def _unserved(state: State, requirements: Mapping[str, Requirement], statuses: tuple[str, ...]) -> list[str]:
    needed = (one for one in requirements.values() if one.hard and (one.refutation or not one.throughout))
    return [one.id for one in needed if not any(record.status in statuses for record in standing.servers(state, one))]


def _contract(order: Order, plan: Plan, requirements: Mapping[str, Requirement]) -> Contract:
    """Hosts, secrets, mounts and limits come from the user's defaults alone: an order has no word for them."""
    assert plan.task
    defaults = plan.task.defaults.model_dump(exclude_unset=True) if plan.task.defaults else {}
    own = order.model_dump(exclude={"serves", "cites", "repairs", "scratch"})
    writes = bool(order.writes or order.shared)
    constraints = [one.text for one in requirements.values() if one.throughout and one.hard] if writes else []
    _require(
        order.checks or order.criteria or (order.goal and not writes),
        f"contract {order.id} needs `checks` or `criteria`",
    )
    own["criteria"] = [*order.criteria, *([FINDINGS] if order.goal and not writes else []), *constraints]
    # The Manager can't see how the project builds, but the user's own checks tell.
    users_checks = (*plan.guards, *(plan.task.defaults.checks if plan.task.defaults else ()))
    scratch = order.scratch or any(check.scratch for check in users_checks)
    once = not (writes or order.serves)  # It only looks, perhaps at the very fault that is to be mended.
    own["checks"] = [{"run": check, "scratch": scratch, "once": once} for check in order.checks]
    for key in ("checks", "criteria") if writes else ():
        own[key] = [*own[key], *defaults.get(key, ())]
    own["review"] = defaults.get("review") or order.review
    try:
        contract = Contract.model_validate(defaults | own)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RejectedError(
            f"contract {order.id}, {problem['loc'][0] if problem['loc'] else ''}: {problem['msg']}"
        ) from None
    _require(not (fault := problem_with(contract, plan, PathSet(plan.protect))), f"contract {order.id}{fault}")
    if scope := PathSet(defaults.get("writes", ())):
        for pattern in (*contract.writes, *contract.shared):
            _require(
                _is_within(pattern, scope),
                f"contract {order.id} may not write {pattern}: it must stay within {some(scope.patterns)}",
            )
    return contract


def _is_within(pattern: str, scope: PathSet) -> bool:
    start = literal_start(pattern)
    return pattern in scope.patterns or scope.covers_all(start) or (escape(start) == pattern and scope.covers(start))


def _refuse_private(contracts: list[Contract], state: State, plan: Plan) -> None:
    """Ignored files that were imported for the user's own contracts would be shown to any other that names them."""
    assert plan.task
    is_ignored = IgnoreRules.from_json(state.survey.rules).names_outright
    allowed = PathSet(plan.task.defaults.reads if plan.task.defaults else ())
    own = (record.terms.spec for record in state.contracts.values() if not record.terms.mandate)
    private = list(filter(is_ignored, {pattern for spec in own for pattern in spec.get("reads", ())}))
    for contract in contracts:
        for pattern in filter(is_ignored, contract.reads):
            _require(
                _is_within(pattern, allowed) or not any(overlap(pattern, other) for other in private),
                f"contract {contract.id} may not read {pattern}: "
                f"of ignored files it may ask for {some(allowed.patterns) or 'none'}",
            )


def _mandate(order: Order, state: State, requirements: Mapping[str, Requirement], number: int) -> Mandate:
    unknown = [name for name in order.serves if name not in requirements]
    _require(not unknown, f"contract {order.id} serves {some(unknown)}, which is no requirement")
    _require(
        order.serves or not (order.writes or order.shared),
        f"contract {order.id} changes files, so it must serve a requirement",
    )
    citable = {*state.contracts, *(fact.id for fact in standing.facts(state)), *order.needs} if order.cites else set()
    unknown = [name for name in order.cites if name not in citable]
    _require(not unknown, f"contract {order.id} cites {some(unknown)}, which is no fact, earlier contract or need")
    repaired = state.contracts.get(order.repairs or "")
    _require(
        not order.repairs or (repaired and repaired.status not in OPEN),
        f"contract {order.id} can repair only a contract that has ended",
    )
    return Mandate(round=number, serves=order.serves, cites=order.cites, repairs=order.repairs)


def _check_ids(decision: Decision, state: State, outdated: list[str]) -> None:
    names = [order.id for order in decision.contracts]
    for order in decision.contracts:
        _require(
            names.count(order.id) == 1 and order.id not in state.contracts and order.id not in state.unverified,
            f"the id {order.id} is taken",
        )
        for need in order.needs:
            usable = (
                need in state.contracts and state.contracts[need].status in (*OPEN, "verified") and need not in outdated
            )
            _require(usable or need in names, f"contract {order.id} needs {need}, which is unknown or will not land")
    try:
        stable_order(names, [tuple(need for need in order.needs if need in names) for order in decision.contracts])
    except CycleError as error:
        raise RejectedError(str(error)) from None


def _refuse_repeats(contracts: list[Contract], state: State) -> None:
    def essence(spec: Mapping) -> object:
        words = " ".join((spec.get("goal") or spec.get("run") or "").lower().split())
        checks = sorted((check["run"], check.get("scratch", False)) for check in spec.get("checks", ()))
        return words, *(tuple(sorted(spec.get(key, ()))) for key in ("writes", "shared", "criteria")), tuple(checks)

    def is_current(record: Record) -> bool:
        """One that ran on another tree or for another goal, or never ran, may come out differently now."""
        last = record.attempts[-1] if record.attempts else None
        return record.status in OPEN or bool(
            last and last.goal == state.goal and state.head in (last.base, last.branch)
        )

    earlier = {essence(record.terms.spec): name for name, record in state.contracts.items() if is_current(record)}
    for contract in contracts:
        twin = earlier.setdefault(essence(contract.model_dump()), contract.id)
        _require(twin == contract.id, f"contract {contract.id} repeats {twin}; take a new approach")
