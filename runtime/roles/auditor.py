"""An agent as the Auditor of criteria. It runs after the checks have passed, and can only add reasons to refuse."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...sandbox.snapshots import View
from ..checks import BoundCheck
from ..events import Execution, Judgement, Ruling, Stage, Verdict
from ..ledger import digest
from ..plans.models import Check, Contract, Plan
from ..views import Scope
from ..wording import quoted
from ..worker import Result
from . import prompts, replies
from .settings import Part, settings_for, timeout_for

if TYPE_CHECKING:
    from ..context import Context

FINDINGS = "The findings in the Executor's report are true, and answer the goal."

_KEPT_TEXT = 4000
_KEPT_FINDINGS = 100
_WORST_FIRST = ("fail", "unknown", "pass")


@dataclass(frozen=True, slots=True, eq=False)
class BoundCriteria(BoundCheck):
    criteria: tuple[str, ...]
    part: Part
    optional: frozenset[int] = frozenset()
    """Positions of the criteria that may fail."""

    judged = True

    def __str__(self) -> str:
        return f"the {self.part.replace('_', ' ')}"


def bind_criteria(
    plan: Plan, owner: Contract | None, scope: Scope, criteria: tuple[str, ...], part: Part, *more: object
) -> BoundCriteria:
    """`more` is whatever else the verdict rests on."""
    definition = (
        owner and (owner.id, owner.goal, owner.run),
        criteria,
        part,
        settings_for(plan, part, owner),
        scope.private,
        more,
    )
    check = Check.model_construct(
        run=f"{part.replace('_', ' ')}: " + " ".join(criteria),
        timeout=timeout_for(plan, part, owner),
        # Findings tell how the project was. Work that changes it makes them stale, and has broken nothing.
        once=FINDINGS in criteria and not scope.writable,
    )
    return BoundCriteria(digest(ascii(definition).encode())[:20], check, owner, scope, criteria, part)


def criteria_of(plan: Plan, contract: Contract, scope: Scope) -> list[BoundCriteria]:
    parts: dict[Part, object] = {"auditor": contract.criteria, "second_auditor": contract.review == "second"}
    criteria = contract.criteria or ("The change does what the contract says, and nothing harmful beside it.",)
    return [bind_criteria(plan, contract, scope, criteria, part) for part, wanted in parts.items() if wanted]


async def consult(
    context: "Context", bound: BoundCheck, view: View, tree: str, stage: Stage
) -> tuple[Result, Execution]:
    assert isinstance(bound, BoundCriteria)
    plan = context.rules.plan
    # The last audit belongs to no contract, and needs the image and the limits that all of them had.
    owner = bound.owner or (plan.task and plan.task.defaults)
    return await context.calls.call(
        "auditor",
        settings_for(plan, bound.part, bound.owner),
        prompts.for_auditor(context, bound.owner, bound.criteria, tree),
        context.jobs.for_check(replace(bound, owner=owner), view, {}),
        schema=replies.schema(replies.Audit),
        reserve=stage != "audit",
    )


def judge(bound: BoundCheck, result: Result) -> tuple[Verdict, str, Judgement | None]:
    """The verdict is taken from the whole reply. Only then are its texts cut for the ledger."""
    assert isinstance(bound, BoundCriteria) and result.agent
    if result.agent.ending != "finished":
        return "inconclusive", f"gave no verdict: {(result.agent.reason or '').partition(chr(10))[0]}", None
    try:
        audit = replies.parsed(replies.Audit, result.agent.data)
    except replies.RejectedError as error:
        return "inconclusive", f"gave no verdict: {error}", None
    rulings = [_ruling(audit, number, text) for number, text in enumerate(bound.criteria, 1)]
    findings = [text[:_KEPT_TEXT] for text in audit.findings[:_KEPT_FINDINGS] if text]
    judgement = Judgement(rulings=rulings, integrity=audit.integrity, findings=findings)
    if audit.integrity != "clean":
        return (
            "fail",
            f"found its integrity {'suspect' if audit.integrity == 'suspect' else 'violated'}: {audit.concern[:500]}",
            judgement,
        )
    binding = [ruling for position, ruling in enumerate(rulings) if position not in bound.optional]
    strays = [one for one in audit.criteria if one.verdict == "fail" and not 1 <= one.number <= len(rulings)]
    if failed := next((ruling for ruling in binding if ruling.verdict == "fail"), None):
        return "fail", f"found {quoted(failed.criterion)} false: {failed.evidence[:500]}", judgement
    if strays:
        return "fail", f"found a fault: {strays[0].evidence[:500]}", judgement
    if unknown := next((ruling for ruling in binding if ruling.verdict == "unknown"), None):
        return "inconclusive", f"could not judge {quoted(unknown.criterion)}: {unknown.evidence[:500]}", judgement
    return "pass", "", judgement


def _ruling(audit: replies.Audit, number: int, criterion: str) -> Ruling:
    given = sorted(
        (one for one in audit.criteria if one.number == number), key=lambda one: _WORST_FIRST.index(one.verdict)
    )
    if not given:
        return Ruling(criterion=criterion, verdict="unknown", evidence="it was left out")
    return Ruling(criterion=criterion, verdict=given[0].verdict, evidence=given[0].evidence[:_KEPT_TEXT])
