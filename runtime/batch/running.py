"""Runs the jobs of a batch, each as an ordinary run, from one pool of places and one budget."""

import asyncio
import contextlib
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import MeaError
from ..events import Options
from ..grants import Grants, require
from ..home import RunFolder, make_project_state, project_root, project_state
from ..ledger import read_state
from ..plans.models import Plan
from ..reports.report import load_report
from ..resumption import Resumption
from ..session import Session, plain_errors
from ..tasks import gather
from . import clones
from .jobs import BadJob, BatchJob
from .results import JobResult, Results

MOST_OPEN = 64
"""How many runs are open at once. Each holds some files and processes."""
_TICK = 0.25


@dataclass(frozen=True)
class Budget:
    """Cost and tokens count all of the batch so far. Time counts from this start."""

    cost: float | None = None
    tokens: int | None = None
    seconds: float | None = None

    def spent(self, results: Collection[JobResult], seconds: float) -> str | None:
        """Why nothing more may run, if that is so."""
        if self.seconds is not None and seconds >= self.seconds:
            return "the batch's time ran out"
        if self.tokens is not None and sum(result.tokens for result in results) >= self.tokens:
            return f"the batch has used its {self.tokens:,} tokens"
        if self.cost is not None:
            costs = [result.cost for result in results]
            if None in costs:
                return "a model's price is unknown, so --max-cost can't be kept; use --max-tokens"
            if sum(filter(None, costs)) >= self.cost:
                return f"the batch has spent its ${self.cost:g}"
        return None


@dataclass(frozen=True)
class _Ready:
    job: BatchJob
    plan: Plan
    root: Path


class Batch:
    """`beside` is where relative paths start, and `work` where clones go."""

    def __init__(
        self, results: Results, options: Options, beside: Path, work: Path, tell: Callable[[JobResult], None]
    ) -> None:
        self.now: dict[str, JobResult] = {}
        """Every job's result so far, in the batch's order."""
        self.unapplied: list[str] = []
        """The jobs that an earlier start completed without applying them, as this one would."""
        self._results, self._options, self._beside, self._work, self._tell = results, options, beside, work, tell
        self._queues: defaultdict[Path, list[_Ready]] = defaultdict(list)
        self._plans: dict[str, tuple[Plan, str]] = {}
        self._open: dict[str, Session] = {}
        self._advanced: set[str] = set()
        self._stopped: str | None = None

    def admit(self, entries: Sequence[BatchJob | BadJob], accepts: Callable[[str, Grants], bool], failed: bool) -> int:
        """Settle what is wrong or finished, and queue the rest, whose number it returns. `failed` ones go again."""
        for entry in entries:
            if isinstance(entry, BadJob):
                self.now[entry.id] = JobResult(id=entry.id, status="error", reason=entry.reason)
                continue
            try:
                with plain_errors():
                    self._admit(entry, accepts, failed)
            except MeaError as error:
                # An earlier run stays on record, so that it is not repeated once this is put right.
                earlier = self._results.latest.get(entry.id) or JobResult(id=entry.id, status="error")
                self.now[entry.id] = earlier.ended("error", str(error))
        return sum(map(len, self._queues.values()))

    def _admit(self, job: BatchJob, accepts: Callable[[str, Grants], bool], failed: bool) -> None:
        plan, asked = self._plan(job)
        if job.project:
            root = project_root(self._beside / os.path.expanduser(job.project))
        else:
            root = clones.folder_for(job, self._work)
        result = self._results.latest.get(job.id)
        if not result or (result.asked, result.project) != (asked, str(root)):
            result = JobResult(id=job.id, status="pending", project=str(root), asked=asked)
        if result.status != "completed" and (folder := _run_of(result)):
            # It may have been resumed or answered on its own.
            result = result.with_report(load_report(folder, evidence=False))
        elif result.status == "error" and result.applied and result.verified == result.contracts:
            result = result.ended("completed", None)  # `mea gc` has since removed its run.
        elif not result.applied and (folder := _run_of(result)):
            result = self._as_applied_since(result, folder)
        self.now[job.id] = result
        if result.status != "completed" and (failed or result.status != "failed"):
            remedy = "If you trust it with them, add `--accept-grants`."
            require(plan, root, "Its plan", lambda grants: accepts(job.id, grants), remedy)
            self._queues[root].append(_Ready(job, plan, root))

    def _as_applied_since(self, result: JobResult, folder: RunFolder) -> JobResult:
        """For a job that completed with `--no-apply`. Its work may have been turned down, so it is left to a person."""
        state, reason = read_state(folder.ledger), None
        if self._options.apply and state.head != state.delivered and not state.branched:
            self.unapplied.append(result.id)
            reason = f"not applied, since it ran with --no-apply; `mea apply {folder.id}` writes it"
        return result.model_copy(update={"applied": state.applied, "reason": reason})

    def _plan(self, job: BatchJob) -> tuple[Plan, str]:
        """Many jobs usually share one file."""
        if not isinstance(job.plan, str):
            return job.load(self._beside), job.digest
        if job.plan not in self._plans:
            plan = job.load(self._beside)
            digest = hashlib.sha256(ascii(plan.model_dump(exclude_defaults=True)).encode()).hexdigest()
            self._plans[job.plan] = plan, digest[:12]
        return self._plans[job.plan]

    async def run(self, budget: Budget) -> None:
        """Whatever is under way when the budget runs out, or this is cancelled, can be resumed."""
        # With no number of jobs, the pool is the cluster, which Ray shares out.
        began, pool = time.monotonic(), asyncio.Semaphore(jobs) if (jobs := self._options.jobs) else None

        def spent() -> str | None:
            if budget.cost is not None or budget.tokens is not None:
                self._count()
            self._stopped = self._stopped or budget.spent(self.now.values(), time.monotonic() - began)
            return self._stopped

        async def in_turn(queue: list[_Ready]) -> None:
            """Each job of a project starts from what the one before it applied."""
            for ready in queue:
                if not spent():
                    await self._carry(ready, pool)

        with self._connection():
            working = asyncio.ensure_future(
                gather(map(in_turn, self._queues.values()), min(jobs or MOST_OPEN, MOST_OPEN))
            )
            try:
                while not (await asyncio.wait([working], timeout=_TICK))[0] and not spent():
                    pass
            finally:
                working.cancel()
                await asyncio.wait([working])
        if not working.cancelled():
            working.result()
        for name, result in self.now.items():
            if self._stopped and result.status == "pending":
                self.now[name] = result.ended("pending", self._stopped)

    def _connection(self) -> contextlib.AbstractContextManager[object]:
        """So that Ray is started or joined once, not for each job."""
        if not (self._options.ray and self._queues):
            return contextlib.nullcontext()
        from ..cluster.connection import connected

        return connected(self._options.ray)

    def _count(self) -> None:
        while self._advanced:
            if (session := self._open.get(name := self._advanced.pop())) and session.folder and session.state:
                self.now[name] = self.now[name].with_report(load_report(session.folder, session.state, evidence=False))

    async def _carry(self, ready: _Ready, pool: asyncio.Semaphore | None) -> None:
        name, ending = ready.job.id, None
        try:
            with plain_errors():
                await self._drive(ready, pool)
        except MeaError as error:
            ending = "error", str(error)
        except asyncio.CancelledError:
            ending = "stopped" if self._stopped else "cancelled", self._stopped
            raise
        except Exception as error:  # Not even a fault of mea's own may stop the other jobs.
            ending = "error", f"mea failed on this job: {error!r}"
        finally:
            self._advanced.add(name)
            self._count()
            self._open.pop(name, None)
            if ending and self.now[name].status != "completed":
                self.now[name] = self.now[name].ended(*ending)
            self._results.add(self.now[name])
            self._tell(self.now[name])

    async def _drive(self, ready: _Ready, pool: asyncio.Semaphore | None) -> None:
        name, options = ready.job.id, self._options
        if ready.job.git:
            await clones.clone(ready.job, ready.root, self._beside)
        result = self.now[name]
        session = self._open[name] = Session(ready.root, lambda *_: self._advanced.add(name), pool)
        if folder := _run_of(result):
            how = Resumption(failed=result.status == "failed", jobs=options.jobs, ray=options.ray or "")
            return await session.resume(folder, how)
        # On record before it begins, so that no death of this process leads to a second run.
        folder = RunFolder.create(make_project_state(ready.root))
        self.now[name] = result.model_copy(update={"run_id": folder.id, "status": "running", "reason": None})
        self._results.add(self.now[name])
        return await session.start(ready.plan, options, folder=folder)


def _run_of(result: JobResult) -> RunFolder | None:
    if not (result.project and result.run_id):
        return None
    folder = RunFolder(project_state(result.project) / "runs" / result.run_id)
    return folder if folder.ledger.exists() else None
