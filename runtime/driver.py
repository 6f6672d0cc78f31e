"""The course of a session: from the first guard to the user's folder, or back out of it."""

from typing import NoReturn

from .audit import Auditor
from .blame import first_broken
from .checks import BoundCheck, bind
from .context import Context
from .dispatch import Dispatcher
from .effects import compensate
from .errors import MeaError
from .events import Failure, Gated, RunStatus, Stage
from .folder.delivery import NotAppliedError, apply, learn_outcome, require_passing, undo
from .folder.project import Project
from .gate import gate
from .history import evict, relaid, take_out
from .roles.budget import OutOfBudgetError
from .state import OPEN, State
from .views import Scope
from .wording import UNDONE, count, tail

Ending = tuple[RunStatus, str | None]


async def drive(context: Context, project: Project, adopt: str | None = None) -> Ending:
    """Returns how the session ends, and why. `adopt` is the user's folder, if the run is to go on from there."""
    state, auditor = context.state, Auditor(context)
    try:
        await learn_outcome(context, project)
        if state.purpose == "undo":
            return await _undo(context, project)
        await _prepare(context, auditor, adopt)
        stopped = None
        # This ends, since each failed gate uses up a bounded rerun of some contract, and each refuted `done` a round.
        while True:
            if state.purpose == "run" and not stopped:
                stopped = await _work(context, auditor)
                if not stopped and (questions := state.open_questions()):
                    return "waiting", questions[0].text
                if not stopped and state.with_status(*OPEN) and not (state.task and state.task.verdict == "blocked"):
                    continue  # An answer came in as the dispatcher ended.
            if await gate(context, auditor):
                try:
                    if not await _is_concluded(context, auditor):
                        continue
                except OutOfBudgetError as error:
                    stopped = str(error)
                return await _deliver(context, auditor, project, stopped)
    except OutOfBudgetError as error:
        return "stopped", str(error)
    except NotAppliedError as error:
        return "blocked", str(error)


async def _work(context: Context, auditor: Auditor) -> str | None:
    """Run contracts, and the Manager if there is one. Returns why, if a budget stopped that."""
    try:
        await Dispatcher(context, auditor).run()
    except OutOfBudgetError as error:
        return str(error)
    return None


async def _is_concluded(context: Context, auditor: Auditor) -> bool:
    """False if the Manager said done and an end guard or the last audit says otherwise."""
    state = context.state
    if not (state.task and state.task.verdict == "done"):
        return True
    from .roles.manager import hand_back, prove_done

    guards = context.rules.end_guards if state.purpose == "run" else []
    guard = await _first_failing(context, auditor, guards, state.head, "gate")
    if guard and state.evidence_for(guard.key, state.head)[-1].verdict == "fail":
        hand_back(context, guard)
        return False
    return await prove_done(context, auditor)


async def _prepare(context: Context, auditor: Auditor, adopt: str | None) -> None:
    """Make sure that the tree which work starts from is sound."""
    state, start = context.state, adopt or context.state.head
    auditor.expire()
    await context.jobs.prepare(context.placement, context.views.for_check(Scope(), start, scratch=False))
    guards = context.rules.guards if adopt or not state.landings else []
    if guard := await _first_failing(context, auditor, guards, start, "start"):
        await _refuse(context, auditor, guard, start)
    if adopt:
        event = relaid(context, {}, adopt)
        if state.purpose == "apply":
            if event.evictions:
                raise NotAppliedError(f"{event.evictions[0].contract} {event.evictions[0].failure.reason}")
            checks = [*context.rules.guards, *context.lasting_checks()]
            await require_passing(context, auditor, checks, event.tree, [(state.start, adopt)])
        take_out(context, event)
    if adopt or state.session > 1:
        await gate(context, auditor, guards_only=True)


async def _refuse(context: Context, auditor: Auditor, guard: BoundCheck, start: str) -> NoReturn:
    """Explain a guard that fails on the starting tree."""
    evidence = context.state.evidence_for(guard.key, start)[-1]
    writing = bind(guard.check.model_copy(update={"scratch": True}), None, guard.scope)
    failure, _, hint = evidence.detail.partition("; ")
    remedy = 'If it is meant to pass only once the work is done, give it `when = "end"`.'
    if evidence.verdict == "fail" and (await auditor.prove(writing, start, "start")).verdict == "pass":
        remedy = "It passes where it may write beside its sources, so give it `scratch = true` (`--scratch`)."
    elif hint:
        failure, remedy = evidence.detail, ""
    raise MeaError(
        f"The {guard} does not pass on the project as it is: it {failure}.\nNothing was run. {remedy}\n\n"
        + tail(context.ledger.output(evidence.execution.log), 40)
    )


async def _deliver(context: Context, auditor: Auditor, project: Project, stopped: str | None) -> Ending:
    """The head has passed the gate. Take it to the user, unless the run is all or nothing and falls short."""
    state, rules = context.state, context.rules
    status, reason = ("stopped", stopped) if stopped else _outcome(state)
    has_result = bool(state.landings) or status == "completed"
    withheld = None
    if has_result and (guard := await _first_failing(context, auditor, rules.end_guards, state.head, "gate")):
        withheld = f"on the final tree, {guard} {state.evidence_for(guard.key, state.head)[-1].detail}"
    elif has_result:
        context.record(Gated(tree=state.head, landings=len(state.landings)))
        if status != "completed" and (state.options.atomic or (rules.end_guards and state.purpose == "run")):
            withheld = f"{reason}, and this run applies all or nothing"
    if withheld and state.purpose == "run" and not stopped:
        _withdraw(context, withheld)
    owing = await compensate(context)
    if has_result and not withheld:
        if state.branch:
            from .folder.branch import write_branch

            await write_branch(context, project, state.branch)
        elif state.options.apply or state.purpose == "apply":
            await apply(context, auditor, project)
    if owing:
        return "blocked", owing
    return "failed" if withheld and status == "completed" else status, stopped or withheld or reason


def _outcome(state: State) -> Ending:
    task = state.task
    if task and task.verdict == "blocked":
        return "blocked", task.reason
    # What the Manager planned may have failed and been done another way.
    owed = [record for record in state.contracts.values() if not record.terms.mandate or record.status in OPEN]
    short = sum(record.status != "verified" for record in owed)
    reason = f"{count(short, 'contract')} did not land" if short else None
    if state.with_status(*OPEN) or (task and not task.verdict):
        return "waiting" if state.open_questions() else "cancelled", reason or "the task is not done"
    return "failed" if short else "completed", reason


async def _undo(context: Context, project: Project) -> Ending:
    if context.state.applies:
        await undo(context, project)
    _withdraw(context, UNDONE)
    if owing := await compensate(context):
        return "blocked", owing
    return "cancelled", UNDONE


def _withdraw(context: Context, why: str) -> None:
    """Work that the user does not get must not leave its effects standing, nor count as verified without them."""
    compensable = [
        record.terms.id for record in context.state.with_status("verified") if record.terms.effect == "compensable"
    ]
    if compensable:
        evict(context, dict.fromkeys(compensable, Failure(cause="withdrawn", reason=f"withdrawn, since {why}")))


async def _first_failing(
    context: Context, auditor: Auditor, guards: list[BoundCheck], tree: str, stage: Stage
) -> BoundCheck | None:
    """A guard that fails on a tree, and not by chance."""
    for guard in await auditor.failing(guards, tree, stage):
        if await first_broken(auditor, guard, [tree], 0, stage, 1) is not None:
            return guard
    return None
