"""The course of a run, from its first guard to the user's folder."""

from .apply import NotAppliedError, apply
from .audit import Auditor
from .blame import first_broken
from .checks import BoundCheck
from .context import Context
from .dispatch import Dispatcher
from .errors import MeaError
from .events import Gated, RunStatus, Stage
from .gate import gate
from .home import RunFolder
from .project import Project
from .state import OPEN
from .views import Scope
from .wording import count, tail


async def drive(context: Context, project: Project, folder: RunFolder) -> tuple[RunStatus, str | None]:
    """Returns how the run ends, and why."""
    state, rules, auditor = context.state, context.rules, Auditor(context)
    await context.jobs.prepare(context.placement, context.views.for_check(Scope(), state.head, scratch=False))
    if not state.landings and (guard := await _first_failing(context, auditor, rules.guards, "start")):
        evidence = state.evidence_for(guard.key, state.head)[-1]
        raise MeaError(
            f"The {guard} does not pass on the project as it is: it {evidence.detail}.\n"
            'Nothing was run. If it is meant to pass only once the work is done, give it `when = "end"`.\n\n'
            + tail(context.ledger.output(evidence.execution.log), 40)
        )
    # This ends, since each failed gate uses up one of some contract's bounded reruns.
    while True:
        await Dispatcher(context, auditor).run()
        if await gate(context, auditor) and not state.with_status(*OPEN):
            break
    unverified = len(state.contracts) - len(state.landings)
    shortfall = f"{count(unverified, 'contract')} did not land" if unverified else None
    if not state.landings:
        return "failed", shortfall
    if guard := await _first_failing(context, auditor, rules.end_guards, "gate"):
        return "failed", f"on the final tree, {guard} {state.evidence_for(guard.key, state.head)[-1].detail}"
    context.record(Gated(tree=state.head))
    options = state.opened.options
    if unverified and (options.atomic or rules.end_guards):
        return "failed", f"{shortfall}, and this run applies all or nothing"
    if options.apply:
        try:
            await apply(context, auditor, project, folder)
        except NotAppliedError as error:
            return "blocked", str(error)
    return "failed" if unverified else "completed", shortfall


async def _first_failing(
    context: Context, auditor: Auditor, guards: list[BoundCheck], stage: Stage
) -> BoundCheck | None:
    """A guard that fails on the head, and not by chance."""
    head = context.state.head
    for guard in await auditor.failing(guards, head, stage):
        if await first_broken(auditor, guard, [head], 0, stage, 1) is not None:
            return guard
    return None
