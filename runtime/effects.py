"""Contracts that act outside the project: approval before, an inquiry after a crash, compensation if withdrawn."""

import time

from ..scheduler.placement import WorkerLostError
from .audit import Auditor
from .context import Context
from .events import Asked, Compensated, Compensating, Failure
from .ledger import digest
from .plans.models import Contract
from .selection import select
from .state import Attempt, Question, Record
from .wording import quoted, some


def approval_for(context: Context, contract: Contract) -> Question:
    """The question that decides whether an irreversible contract may run on the head. It is asked if need be."""
    state, scope = context.state, context.rules.scopes[contract.id]
    record = state.contracts[contract.id]
    inputs = select(context.trees, state.head, scope.declared) if contract.reads else state.head
    action = contract.model_dump(include={"run", "goal", "env", "network", "secrets", "mounts", "image"})
    target = f" It reaches {some(contract.network, 20)}." if contract.network else ""
    text = (
        f"{contract.id} can't be undone. May it run `{contract.run or contract.goal}` on inputs {inputs[:10]}?{target}"
    )
    return _question(context, contract, (action, inputs, scope.private, record.turn), text)


def review_of(context: Context, contract: Contract, current: Attempt) -> Question:
    """The question that decides whether a branch that passed its audit may land."""
    changed = some(current.changed) or "nothing"
    text = f"{contract.id} passed its audit, and changes {changed}. `mea diff` with its id shows how. May it land?"
    return _question(context, contract, (current.number, current.branch), text)


def _question(context: Context, contract: Contract, subject: object, text: str) -> Question:
    state, binding = context.state, digest(ascii(subject).encode())
    for question in reversed(state.questions.values()):
        if question.asked.contract == contract.id and not question.withdrawn:
            lapsed = question.answer and question.answer.expires and question.answer.expires <= time.time()
            if question.asked.binding == binding and not lapsed:
                return question
            break
    name = f"q{len(state.questions) + 1}"
    context.record(
        Asked(tree=state.head, question=name, text=text, choices=["yes", "no"], contract=contract.id, binding=binding)
    )
    return state.questions[name]


async def inquire(context: Context, auditor: Auditor, contract: Contract, tree: str) -> Failure | None:
    """Ask the checks whether an attempt that was cut short took effect. None means that it did.

    Only a check that looks outside can tell. Its failure shows that nothing happened only if the contract writes no
    files, since the files of that attempt are gone and the check may be failing for want of them.
    """
    checks = context.rules.checks_of[contract.id]
    verdicts = [(await auditor.run(check, tree, "audit")).verdict for check in checks]
    outside = {verdict for check, verdict in zip(checks, verdicts, strict=True) if check.check.network}
    if outside and set(verdicts) == {"pass"}:
        return None
    if outside == {"fail"} and not context.rules.scopes[contract.id].writable:
        return Failure(cause="absent", reason="it was cut short, and its checks show that it had no effect")
    reason = (
        "it was cut short, and its checks can't tell whether it acted outside, so it was not run again; "
        "if it did not, use `mea resume --repeat` with its id"
    )
    return Failure(cause="inconclusive", reason=reason)


def owed(context: Context) -> list[tuple[Record, Attempt]]:
    """Withdrawn work whose effect stands, the latest first. An unknown outcome is left to a person."""
    found = []
    for record in context.state.with_status("failed", "inconclusive", "blocked", "cancelled"):
        if record.terms.effect == "compensable" and (effect := record.standing_effect()) and effect.known:
            earlier = effect.attempt.compensations
            if not earlier or earlier[-1].execution or context.rules.contracts[record.terms.id].idempotent:
                found.append((record, effect.attempt))
    return sorted(found, key=lambda pair: pair[1].began, reverse=True)


async def compensate(context: Context) -> str | None:
    """Run the compensations that are owed, one at a time. Returns why one failed, which holds back the earlier ones."""
    for record, attempt in owed(context):
        contract, scope = context.rules.contracts[record.terms.id], context.rules.scopes[record.terms.id]
        assert contract.compensate
        # It sees what the attempt left, such as the id of what it made.
        tree = attempt.branch or (attempt.captured[1] if attempt.captured else attempt.base)
        about = {"tree": tree, "contract": contract.id, "attempt": attempt.number, "goal": context.state.goal}
        job = context.jobs.for_executor(
            contract.compensate, contract, scope, context.views.for_executor(scope, tree), {}
        )
        context.record(Compensating(**about))
        await context.synced()
        try:
            _, execution = await context.submit(job, contract.locks)
        except WorkerLostError:
            return f"the compensation of {contract.id} lost its worker"
        context.record(Compensated(execution=execution, **about))
        await context.synced()
        if execution.exit_code != 0:
            return f"the compensation of {contract.id}, {quoted(contract.compensate)}, failed"
    return None
