"""An agent as the Executor of a goal."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from ...sandbox.trees import ShapeError
from ..agents.run import NOT_FOUND
from ..events import Execution
from ..merge import Conflict, merge
from ..plans.models import Contract
from ..state import Attempt, Record
from ..worker import Result
from . import prompts
from .budget import left
from .settings import settings_for, timeout_for
from .standing import is_suspect

if TYPE_CHECKING:
    from ..context import Context

_ENDINGS = {
    "refused": "refused",
    "timed_out": "timed out, and changed nothing",
    "over_budget": "used up its share of the budget, and changed nothing",
    "tool_error": "gave up after a tool failed, and changed nothing",
}


async def pursue(context: "Context", contract: Contract, current: Attempt) -> tuple[Result, Execution]:
    plan, record = context.rules.plan, context.state.contracts[contract.id]
    scope, tree = context.rules.scopes[contract.id], _starting_tree(context, record, current.base)
    job = context.jobs.for_executor(
        "", contract, scope, context.views.for_executor(scope, tree), context.rules.identity(contract.id)
    )
    mandate = record.terms.mandate
    retry = bool(mandate and mandate.repairs) or any(
        one.failure and one.failure.cause in ("executor", "write_set", "audit") for one in record.attempts
    )
    result, execution = await context.calls.call(
        "executor",
        settings_for(plan, "executor", contract, retry=retry),
        prompts.for_executor(context, contract, record, partial=tree != current.base),
        replace(job, timeout=timeout_for(plan, "executor", contract)),
        locks=contract.locks,
    )
    if not (session := result.agent) or session.ending == "finished":
        return result, execution
    # One that timed out or crashed is still audited, unless it changed nothing. Its own words stay out of the reason.
    if session.ending == "refused" or (result.capture and result.capture.tree == job.view.tree):
        left(context.state, reserve=False)  # If the budget is what ended it, that is no fault of the contract's.
        how = _ENDINGS.get(session.ending, f"{session.ending}, and changed nothing")
        if session.ending == "crashed" and session.outcome.exit_code == NOT_FOUND:
            how = (session.reason or "").removeprefix("it ").partition("\n")[0]
        result = replace(result, capture=None, fault=f"its agent {how}")
    return result, execution


def _starting_tree(context: "Context", record: Record, head: str) -> str:
    """The head with the last branch that failed its audit, or that of the contract which this one repairs."""
    earlier = [one for one in record.attempts if one.failure and one.failure.cause == "audit"]
    if not earlier and (mandate := record.terms.mandate) and mandate.repairs:
        earlier = context.state.contracts[mandate.repairs].attempts
    last = next((one for one in reversed(earlier) if one.branch), None)
    if last and not is_suspect(context.state, last):  # Work that gamed its audit is nothing to build on.
        with contextlib.suppress(Conflict, ShapeError):
            return merge(context.trees, last.base, head, _own_part(context, record, last))
    return head


def _own_part(context: "Context", record: Record, attempt: Attempt) -> str:
    """A repair may have a narrower write set than the branch that it starts from, and the rest would void it."""
    branch, writable = attempt.branch or attempt.base, context.rules.scopes[record.terms.id].writable
    if all(map(writable.covers, attempt.changed)):
        return branch
    changes = context.trees.diff(attempt.base, branch)
    return context.trees.edit(attempt.base, {one.path: one.new for one in changes if writable.covers(one.path)})
