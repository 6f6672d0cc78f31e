"""Turns a contract's commands into jobs for a worker, and a worker's results into what the ledger records."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ..adapters import shell
from ..sandbox.outer import outer_settings
from ..sandbox.snapshots import View
from ..scheduler.paths import PathSet
from ..scheduler.placement import Placement, WorkerLostError
from . import checks, livelogs
from .admission import features
from .builds import Recipe
from .checks import BoundCheck, limits_of
from .errors import MeaError
from .events import Execution, Options, Survey, Verdict
from .folder.ignore import IgnoreRules
from .hints import hint
from .plans.models import Contract, Plan, Setup
from .secrets import keys_for
from .views import Scope
from .wording import ends, quoted, some
from .worker import Job, Result, Site

_SHELL_SECONDS = 7 * 24 * 3600
_PREPARE_SECONDS = 300


class Jobs:
    def __init__(self, plan: Plan, options: Options, project: str, base: str, survey: Survey) -> None:
        rules, outputs, built = IgnoreRules.from_json(survey.rules), PathSet(survey.outputs), frozenset(survey.built)
        needs, recipe = features(plan, options), plan.setup and _recipe(plan.setup)
        self.site = Site(
            project,
            base,
            rules,
            outputs,
            options.sandbox,
            options.snapshots,
            options.image,
            needs,
            recipe,
            built,
            outer_settings(Path(project)),
        )
        self._plan, self._hidden = plan, survey.hidden

    async def prepare(self, placement: Placement[Job, Result], view: View) -> None:
        """Called before any other job of a session, with the head. Raises `MeaError` if the run can't start."""
        if not self._plan.setup:
            return
        try:
            result = await placement.submit(Job(shell.argv(":"), view, _PREPARE_SECONDS))
        except WorkerLostError:
            return  # The first job that needs the build makes it.
        if result.outcome is None:
            raise MeaError(result.fault)
        if result.in_setup:
            raise MeaError(
                f"On the project as it is, {self._setup_fault(result)}.\n"
                f"Nothing was run. The setup sees only its `inputs`.\n\n{ends(result.outcome.output)}"
            )

    def for_executor(self, command: str, contract: Contract, scope: Scope, view: View, env: Mapping[str, str]) -> Job:
        """A command that acts with the contract's rights: its `run`, or its `compensate`."""
        return Job(
            shell.quickest(command),
            view,
            contract.timeout,
            {**checks.EXECUTOR_ENV, **contract.env, **env},
            scope.mounts,
            limits=limits_of(contract),
            resources=contract.resources,
            image=contract.image,
            network=contract.network,
            secrets=keys_for(contract.secrets, self._plan),
            live=livelogs.name(contract.id),
        )

    def for_check(self, bound: BoundCheck, view: View, env: Mapping[str, str]) -> Job:
        check, owner = bound.check, bound.owner
        return Job(
            shell.quickest(check.run),
            view,
            check.timeout,
            {**(checks.SCRATCH_ENV if check.scratch else checks.READ_ONLY_ENV), **(owner.env if owner else {}), **env},
            bound.scope.mounts,
            keep_new=False,
            limits=limits_of(check, owner),
            resources=owner.resources if owner else {},
            image=owner.image if owner else None,
            network=check.network,
            live=owner and livelogs.name(owner.id),
        )

    def for_shell(self, command: str, contract: Contract | None, scope: Scope, view: View) -> Job:
        """A person's command, in the Executor's sandbox less its secrets."""
        contract = (contract or Contract(id="shell")).model_copy(update={"secrets": (), "timeout": _SHELL_SECONDS})
        return replace(self.for_executor(command, contract, scope, view, {}), argv=shell.argv(command), terminal=True)

    def executor_fault(self, command: str, contract: Contract, result: Result) -> str | None:
        """Why a command that did run has failed, if it has."""
        outcome = result.outcome
        assert outcome
        if result.in_setup:
            return self._setup_fault(result)
        if result.leaked:
            return f"{result.fault}, so its change is not kept"
        if result.agent and (result.capture or result.fault):
            return None if result.capture else result.fault
        if outcome.ending != "exited" or outcome.exit_code != 0:
            remedy = self._remedy(command, contract, result, read_only=False)
            return f"{quoted(command) if command else 'its agent'} {checks.ending(outcome, contract.timeout)}{remedy}"
        return None if result.capture else f"its change could not be captured: {result.fault}"

    def judge(self, bound: BoundCheck, result: Result, tampered: list[str]) -> tuple[Verdict, str]:
        """The verdict on one run of a check, and why it is no pass."""
        check, outcome = bound.check, result.outcome
        if outcome and result.in_setup:
            verdict = "inconclusive" if outcome.ending in ("timeout", "cancelled") else "fail"
            return verdict, f"could not run: {self._setup_fault(result)}"
        if outcome is None or (check.scratch and result.capture is None and outcome.ending == "exited"):
            return "inconclusive", f"could not run: {result.fault}"
        if tampered:
            return "fail", f"changed {some(tampered)} of the audited tree, an integrity violation"
        verdict = checks.verdict(check.run, outcome)
        if verdict == "pass":
            return verdict, ""
        remedy = self._remedy(check.run, bound.owner, result, read_only=not check.scratch)
        return verdict, checks.ending(outcome, check.timeout) + remedy

    def _remedy(self, command: str, contract: Contract | None, result: Result, *, read_only: bool) -> str:
        assert result.outcome
        declared = (*contract.reads, *contract.writes, *contract.shared) if contract else ()
        named = PathSet(filter(self.site.rules.names_outright, declared))
        return _refusals(result) or hint(command, result.outcome, self._hidden, named, read_only=read_only)

    def _setup_fault(self, result: Result) -> str:
        setup = self._plan.setup
        assert setup and result.outcome
        return f"the setup {quoted(setup.run)} {checks.ending(result.outcome, setup.timeout)}{_refusals(result)}"


def _recipe(setup: Setup) -> Recipe:
    argv, inputs = shell.argv(setup.run), PathSet(setup.inputs)
    return Recipe(argv, inputs, setup.outputs, setup.timeout, setup.env, setup.network, limits_of(setup))


def _refusals(result: Result) -> str:
    return f"; it was refused {some(result.refused)}, which its `network` does not allow" if result.refused else ""


def execution_of(result: Result, keep: Callable[[bytes], str | None]) -> Execution:
    """`keep` stores the output and names it."""
    outcome, session = result.outcome, result.agent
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
        refused=list(result.refused),
        in_setup=result.in_setup,
        agent_ending=session and session.ending,
        reply=session and keep(session.reply.encode(errors="replace")),
        trajectory=session and keep(session.trajectory),
    )
