"""The life of a contract: one attempt, from its snapshot to the head."""

from collections.abc import Callable

from ..scheduler.placement import WorkerLostError
from .audit import Auditor
from .blame import failure_of
from .context import Context
from .events import Executed, Failed, Failure, Observed, Started
from .mergequeue import MergeQueue
from .plan import Contract
from .retry import status_after
from .views import WriteSetError


async def attempt(
    context: Context, auditor: Auditor, queue: MergeQueue, contract: Contract, free_place: Callable[[], None]
) -> None:
    """Take a contract that holds its paths as far as one attempt goes, and record how that ended.

    `free_place` is called as the branch enters the merge queue, where it no longer counts among the running jobs.
    """
    record = context.state.contracts[contract.id]
    failure = None
    if record.status != "observed":
        failure = await _execute(context, contract, len(record.attempts) + 1)
    branch = record.attempts[-1].branch or record.attempts[-1].base
    failure = failure or await _audit(context, auditor, contract, branch)
    if not failure:
        free_place()
        failure = await queue.land(contract.id)
    if failure:
        status = status_after(contract, record.attempts, failure)
        context.record(
            Failed(tree=branch, contract=contract.id, attempt=len(record.attempts), failure=failure, status=status)
        )


async def _execute(context: Context, contract: Contract, number: int) -> Failure | None:
    """Run the Executor on a snapshot of the head, and record its change as a branch."""
    assert contract.run
    base, scope = context.state.head, context.rules.scopes[contract.id]
    context.record(Started(tree=base, contract=contract.id, attempt=number))
    view = context.views.for_executor(scope, base)
    job = context.jobs.for_executor(contract.run, contract, scope, view, {})
    try:
        result, execution = await context.submit(job, contract.locks)
    except WorkerLostError as error:
        return Failure(cause="lost", reason=f"its worker was lost: {error}")
    captured = (view.tree, result.capture.tree) if result.capture else None
    context.record(Executed(tree=base, contract=contract.id, attempt=number, execution=execution, captured=captured))
    if result.outcome is None:
        return Failure(cause="lost", reason=f"its sandbox failed: {result.fault}")
    if fault := context.jobs.executor_fault(contract.run, contract, result):
        return Failure(cause="executor", reason=fault)
    assert result.capture
    try:
        branch = context.views.branch(scope, base, view, result.capture)
    except WriteSetError as error:
        return Failure(cause="write_set", reason=str(error))
    context.record(
        Observed(
            tree=branch.tree,
            contract=contract.id,
            attempt=number,
            changed=branch.changed,
            dropped=branch.dropped,
            diff=branch.diff,
        )
    )
    return None


async def _audit(context: Context, auditor: Auditor, contract: Contract, branch: str) -> Failure | None:
    for check in context.rules.checks_of[contract.id]:
        if (await auditor.prove(check, branch, "audit")).verdict != "pass":
            return failure_of(context, check, branch, contract.id, alone=True)
    return None
