"""The life of a contract: one attempt, from its snapshot to the head."""

from collections.abc import Callable
from typing import Any

from ..sandbox.protocol import Outcome
from ..sandbox.snapshots import Capture, View
from ..scheduler.placement import UnplaceableError, WorkerLostError
from .audit import Auditor, judges_findings
from .blame import failure_of
from .context import Context
from .effects import approval_for, inquire, review_of
from .events import Executed, Execution, Expired, Failed, Failure, Observed, Skipped, Started
from .jobs import execution_of
from .mergequeue import MergeQueue
from .plans.models import Contract
from .retry import in_folder, is_unrepeatable, status_after
from .state import Attempt
from .views import WriteSetError
from .worker import Result


async def attempt(
    context: Context, auditor: Auditor, queue: MergeQueue, contract: Contract, free_place: Callable[[], None]
) -> bool:
    """Take a contract that holds its paths as far as one attempt goes, and record how that ended.

    `free_place` is called as the branch enters the merge queue, where it no longer counts among the running jobs.
    Returns False if the contract can't go on until a person answers.
    """
    record = context.state.contracts[contract.id]
    # After a resume, a branch that was captured goes straight on to its audit.
    if record.status != "observed" and not _begin(context, contract):
        return record.status == "cancelled"
    current = record.attempts[-1]
    failure = None if current.branch else await _execute(context, auditor, contract, current)
    branch = current.branch or current.base
    judge = _audit_again if record.is_left_behind else inquire if current.inquiry else _audit
    failure = failure or await judge(context, auditor, contract, branch)
    if not failure and contract.review == "person":
        if not (answer := review_of(context, contract, current).answer):
            return False
        failure = None if answer.approved else Failure(cause="audit", reason=f"a person refused it: {answer.text}")
    if not failure:
        free_place()
        failure = await queue.land(contract.id)
    if failure:
        context.record(
            Failed(
                tree=branch,
                failure=failure,
                status=status_after(contract, record, failure),
                **_about(contract, current),
            )
        )
    else:
        context.reuse.keep(context.state, contract, context.rules.scopes[contract.id], record)
    return True


def _about(contract: Contract, current: Attempt) -> dict[str, Any]:
    return {"contract": contract.id, "attempt": current.number, "goal": current.goal}


def _begin(context: Context, contract: Contract) -> bool:
    """Start an attempt on the head, unless it lacks an approval."""
    record, head = context.state.contracts[contract.id], context.state.head
    about = {"tree": head, "contract": contract.id, "attempt": len(record.attempts) + 1, "goal": context.state.goal}
    if record.is_left_behind or (is_unrepeatable(contract) and record.standing_effect()):
        with context.ledger.together():
            context.record(Started(inquiry=True, **about))
            context.record(Observed(diff="", **about))
        return True
    approval = None
    if contract.effect == "irreversible":
        question = approval_for(context, contract)
        if not question.answer:
            return False
        if not question.answer.approved:
            context.record(Skipped(tree=head, status="cancelled", reasons={contract.id: "its approval was refused"}))
            return False
        approval = question.asked.question
    context.record(Started(approval=approval, **about))
    return True


async def _execute(context: Context, auditor: Auditor, contract: Contract, current: Attempt) -> Failure | None:
    """Run the Executor on a snapshot, and record its change as a branch."""
    scope = context.rules.scopes[contract.id]
    view = context.views.for_executor(scope, current.base)
    if reused := context.reuse.find(context.state, contract, scope, view):
        auditor.recall(reused.evidence)
        result = Result("local", "", current.began, current.began, Outcome("exited", 0, b""), Capture(reused.tree))
        execution = execution_of(result, context.ledger.keep)
    else:
        try:
            result, execution = await _run(context, contract, current, view)
        except UnplaceableError as error:
            return Failure(cause="inconclusive", reason=str(error))
        except WorkerLostError as error:
            return Failure(cause="lost", reason=f"its worker was lost: {error}")
    captured = (view.tree, result.capture.tree) if result.capture else None
    with context.ledger.together():
        context.record(
            Executed(
                tree=current.base,
                execution=execution,
                captured=captured,
                reused=reused and reused.run,
                **_about(contract, current),
            )
        )
        return _observe(context, contract, current, view, result)


async def _run(context: Context, contract: Contract, current: Attempt, view: View) -> tuple[Result, Execution]:
    if contract.acts_outside:
        await context.synced()  # No effect may exist that a resume would not know to look for.
    if contract.run is None:
        from .roles.executor import pursue

        return await pursue(context, contract, current)
    scope, identity = context.rules.scopes[contract.id], context.rules.identity(contract.id)
    return await context.submit(
        context.jobs.for_executor(contract.run, contract, scope, view, identity), contract.locks
    )


def _observe(context: Context, contract: Contract, current: Attempt, view: View, result: Result) -> Failure | None:
    if result.outcome is None:
        return Failure(cause="lost", reason=f"its sandbox failed: {result.fault}")
    if fault := context.jobs.executor_fault(contract.run or "", contract, result):
        return Failure(cause="executor", reason=fault)
    assert result.capture
    try:
        branch = context.views.branch(context.rules.scopes[contract.id], current.base, view, result.capture)
    except WriteSetError as error:
        return Failure(cause="write_set", reason=str(error))
    # A verdict on an earlier attempt's findings says nothing of these, though the tree is the same.
    findings = (check.key for check in context.rules.checks_of[contract.id] if judges_findings(check))
    if earlier := [(key, branch.tree) for key in findings if context.state.holds(key, branch.tree)]:
        context.record(Expired(tree=context.state.head, evidence=earlier, at=current.began))
    context.record(
        Observed(
            tree=branch.tree,
            changed=branch.changed,
            dropped=branch.dropped,
            diff=branch.diff,
            **_about(contract, current),
        )
    )
    return None


async def _audit(context: Context, auditor: Auditor, contract: Contract, branch: str) -> Failure | None:
    for check in context.rules.checks_of[contract.id]:
        if (await auditor.prove(check, branch, "audit")).verdict != "pass":
            return failure_of(context, check, branch, contract.id, alone=True)
    return None


async def _audit_again(context: Context, auditor: Auditor, contract: Contract, branch: str) -> Failure | None:
    """Work that is in the user's folder already counts again once its checks pass there."""
    failure = await _audit(context, auditor, contract, branch)
    return failure and in_folder(failure)
