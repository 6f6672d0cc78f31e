"""Turns a contract's commands into jobs for a worker, and a worker's results into what the ledger records."""

from collections.abc import Callable, Mapping

from ..adapters import shell
from ..sandbox.snapshots import View
from ..scheduler.paths import PathSet
from ..scheduler.placement import Placement
from . import checks
from .checks import BoundCheck
from .events import Execution, Options, Survey, Verdict
from .ignore import IgnoreRules
from .plan import Contract, Plan
from .views import Scope
from .wording import quoted, some
from .worker import Job, Result, Site


class Jobs:
    def __init__(self, plan: Plan, options: Options, project: str, base: str, survey: Survey) -> None:
        rules, outputs = IgnoreRules.from_json(survey.rules), PathSet(survey.outputs)
        self.site = Site(project, base, rules, outputs, options.sandbox, options.snapshots)
        self._hidden = survey.hidden

    async def prepare(self, placement: Placement[Job, Result], view: View) -> None:
        """Called before any other job of a session, with the head. Raises `MeaError` if the run can't start."""

    def for_executor(self, command: str, contract: Contract, scope: Scope, view: View, env: Mapping[str, str]) -> Job:
        """A command that acts with the contract's rights: its `run`, or its `compensate`."""
        return Job(
            shell.argv(command), view, contract.timeout, {**checks.EXECUTOR_ENV, **contract.env, **env}, scope.mounts
        )

    def for_check(self, bound: BoundCheck, view: View, env: Mapping[str, str]) -> Job:
        check, owner = bound.check, bound.owner
        env = {**(checks.SCRATCH_ENV if check.scratch else checks.READ_ONLY_ENV), **(owner.env if owner else {}), **env}
        return Job(shell.argv(check.run), view, check.timeout, env, bound.scope.mounts, keep_new=False)

    def executor_fault(self, command: str, contract: Contract, result: Result) -> str | None:
        """Why a command that did run has failed, if it has."""
        assert result.outcome
        if result.outcome.exit_code != 0:
            hint = checks.hint(command, result.outcome.output, self._hidden, read_only=False)
            return f"{quoted(command)} {checks.ending(result.outcome, contract.timeout)}{hint}"
        return None if result.capture else f"its change could not be captured: {result.fault}"

    def judge(self, bound: BoundCheck, result: Result, tampered: list[str]) -> tuple[Verdict, str]:
        """The verdict on one run of a check, and why it is no pass."""
        check, outcome = bound.check, result.outcome
        if outcome is None or (check.scratch and result.capture is None):
            return "inconclusive", f"could not run: {result.fault}"
        if tampered:
            return "fail", f"changed {some(tampered)} of the audited tree, an integrity violation"
        verdict = checks.verdict(check.run, outcome)
        if verdict == "pass":
            return verdict, ""
        hint = checks.hint(check.run, outcome.output, self._hidden, read_only=not check.scratch)
        return verdict, checks.ending(outcome, check.timeout) + hint


def execution_of(result: Result, keep: Callable[[bytes], str | None]) -> Execution:
    """`keep` stores the output and names it."""
    outcome = result.outcome
    if outcome is None:
        return Execution(node=result.node, started=result.started, finished=result.finished, ending="fault")
    return Execution(
        node=result.node,
        started=result.started,
        finished=result.finished,
        ending=outcome.ending,
        exit_code=outcome.exit_code,
        log=keep(outcome.output),
        cpu_seconds=outcome.cpu_seconds,
        peak_memory=outcome.peak_memory,
    )
