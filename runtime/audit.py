"""The Auditor: runs a check on a tree in a fresh sandbox, and records the evidence."""

import asyncio
import time
from collections.abc import Iterable

from msgspec.structs import replace

from ..sandbox.snapshots import View
from ..scheduler.placement import WorkerLostError
from .checks import BoundCheck
from .context import Context
from .events import Evidence, Execution, Expired, Stage
from .selection import select
from .tasks import gather
from .worker import Result

TRIES = 3
"""How often a check runs in all while it stays inconclusive."""


class Auditor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: dict[tuple[str, str], asyncio.Lock] = {}
        self._by_basis: dict[tuple[str, str], Evidence] = {}
        self.recall(context.state.evidence[key][position] for key, position in context.state.proved.items())
        self._failures: dict[tuple[str, str], Evidence] = {}
        # An audit runs in its contract's own place among the jobs. The other stages share this many more.
        self._places = asyncio.Semaphore(context.places)

    async def prove(self, check: BoundCheck, tree: str, stage: Stage) -> Evidence:
        """Evidence for a check on a tree: what the ledger has, or else new."""
        key = check.key, tree
        try:
            async with self._running.setdefault(key, asyncio.Lock()):
                return self._known(check, tree, stage) or await self.run(check, tree, stage)
        finally:
            self._running.pop(key, None)

    async def failing(self, bound: Iterable[BoundCheck], tree: str, stage: Stage) -> list[BoundCheck]:
        """Those of the checks that don't pass on a tree. Of identical ones, the first stands for all."""
        distinct: dict[str, BoundCheck] = {}
        for check in bound:
            distinct.setdefault(check.key, check)
        state = self._context.state
        unproved = [check for check in distinct.values() if not state.holds(check.key, tree)]
        # No agent is asked while a command fails.
        for judged in (False, True):
            turn = [check for check in unproved if check.judged == judged]
            await gather((self.prove(check, tree, stage) for check in turn), limit=self._context.places)
            if failed := [check for check in turn if not state.holds(check.key, tree)]:
                return failed
        return []

    def recall(self, evidence: Iterable[Evidence]) -> None:
        """Passes from earlier sessions or runs, which may hold wherever they would rest on the same tree."""
        self._by_basis.update(((one.check, one.view), one) for one in evidence)

    def expire(self) -> None:
        """Stop counting the passes whose time is up, so that their checks run again."""
        if lapsed := self._context.state.lapsed(now := time.time()):
            pairs = [(evidence.check, evidence.tree) for evidence in lapsed]
            self._context.record(Expired(tree=self._context.state.head, evidence=pairs, at=now))
            for pair in pairs:
                self._failures.pop(pair, None)

    def _known(self, check: BoundCheck, tree: str, stage: Stage) -> Evidence | None:
        if passed := self._context.state.proof(check.key, tree):
            return passed
        if stage != "audit" and (failed := self._failures.get((check.key, tree))):
            return failed
        if _carries(check) and (same := self._by_basis.get((check.key, self._basis(check, tree)))):
            carried = replace(same, tree=tree, stage=stage, detail=f"unchanged since tree {same.tree[:10]}")
            self._context.record(carried)
            return carried
        return None

    def _view(self, check: BoundCheck, tree: str) -> View:
        return self._context.views.for_check(check.scope, tree, scratch=check.check.scratch)

    def _basis(self, check: BoundCheck, tree: str) -> str:
        """The tree that a verdict rests on: what a check sees, or for criteria the contract's declared paths."""
        return select(self._context.trees, tree, check.scope.declared) if check.judged else self._view(check, tree).tree

    async def run(self, check: BoundCheck, tree: str, stage: Stage) -> Evidence:
        """New evidence, whatever the ledger has."""
        for remaining in reversed(range(TRIES)):
            if stage == "audit":
                evidence = await self._run_once(check, tree, stage)
            else:
                async with self._places:
                    evidence = await self._run_once(check, tree, stage)
            self._context.record(evidence)
            if evidence.verdict != "pass":
                self._failures[check.key, tree] = evidence
            elif _carries(check):
                self._by_basis[check.key, evidence.view] = evidence
            if evidence.verdict != "inconclusive" or not remaining:
                return evidence
        raise AssertionError

    async def _run_once(self, bound: BoundCheck, tree: str, stage: Stage) -> Evidence:
        context, check, view = self._context, bound.check, self._view(bound, tree)
        began, judgement = time.time(), None
        try:
            if bound.judged:
                from .roles.auditor import consult

                result, execution = await consult(context, bound, view, tree, stage)
            else:
                job = context.jobs.for_check(bound, view, {})
                result, execution = await context.submit(job, bound.owner.locks if bound.owner else ())
        except WorkerLostError as error:
            result = Result("", "", began, time.time(), fault=str(error))
            execution = Execution(node="", started=began, finished=result.finished, ending="lost")
        if result.agent:
            from .roles.auditor import judge

            verdict, detail, judgement = judge(bound, result)
        else:
            tampered = context.views.tampered(view, result.capture) if result.capture else []
            verdict, detail = context.jobs.judge(bound, result, tampered)
        return Evidence(
            tree=tree,
            check=bound.key,
            command=check.run,
            stage=stage,
            verdict=verdict,
            detail=detail,
            view=self._basis(bound, tree),
            environment=result.environment,
            execution=execution,
            expires=check.expires and time.time() + check.expires,
            judgement=judgement,
        )


def judges_findings(check: BoundCheck) -> bool:
    """Whether the verdict is about one attempt's report, and not about the tree alone."""
    return check.judged and check.check.once


def _carries(check: BoundCheck) -> bool:
    """Whether a pass holds on every tree on which the contract's own paths are the same."""
    if check.judged:
        return not judges_findings(check)
    return check.scope.hermetic and not (check.check.expires or check.check.network)
