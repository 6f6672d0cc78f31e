"""Starts each contract as soon as its paths and a place are free, until none is left."""

from collections import defaultdict

from ..scheduler.queue import ReadyQueue
from .attempt import attempt
from .audit import Auditor
from .context import Context
from .events import Skipped
from .expand import job_for
from .mergequeue import MergeQueue
from .retry import likeness
from .state import OPEN, Record
from .tasks import task_group

SAME_FAILURES = 5
"""An `each` is stopped when this many of its contracts end first, all failing the same way."""


class Dispatcher:
    def __init__(self, context: Context, auditor: Auditor) -> None:
        self._context, self._auditor = context, auditor
        self._merges = MergeQueue(context, auditor)
        self._queue = ReadyQueue(
            [job_for(context.rules.contracts[r.terms.id]) for r in context.state.with_status(*OPEN)]
        )
        self._taken: set[str] = set()
        self._in_places: set[str] = set()
        self._parked: set[str] = set()
        self._changed = context.changed
        self._first_failures: defaultdict[str, list[str | None]] = defaultdict(list)

    async def run(self) -> None:
        """Returns early if all that is left waits for a person."""
        self._block_orphans()
        async with task_group() as tasks:
            merging = tasks.create_task(self._merges.serve())
            while not self._queue.done:
                self._unpark()
                while len(self._in_places) < self._context.state.options.jobs and (name := self._queue.take()):
                    self._taken.add(name)
                    self._in_places.add(name)
                    tasks.create_task(self._carry(name))
                if not self._taken:
                    break
                await self._changed.wait()
                self._changed.clear()
            merging.cancel()

    async def _carry(self, name: str) -> None:
        def free_place() -> None:
            self._in_places.discard(name)
            self._changed.set()

        began = await attempt(
            self._context, self._auditor, self._merges, self._context.rules.contracts[name], free_place
        )
        self._taken.discard(name)
        record = self._context.state.contracts[name]
        if not began:
            self._parked.add(name)
        elif record.status == "pending":
            lost = any(past.failure and past.failure.cause == "conflict" for past in record.attempts)
            self._queue.retry(name, alone=lost)
        else:
            self._block(self._queue.finish(name, ok=record.status == "verified"))
            self._stop_if_hopeless(record)
        free_place()

    def _unpark(self) -> None:
        """A contract holds its paths while it waits for an answer, but no place."""
        if self._parked:
            answered = self._parked - {asked.contract for asked in self._context.state.open_questions()}
            self._parked -= answered
            for name in answered:
                self._queue.retry(name, alone=False)

    def _block(self, blocked: list[tuple[str, str]]) -> None:
        if blocked:
            reasons = {name: f"needs {need}, which did not land" for name, need in blocked}
            self._context.record(Skipped(tree=self._context.state.head, status="blocked", reasons=reasons))

    def _block_orphans(self) -> None:
        """The queue holds only open contracts, and knows nothing of those that failed in an earlier round."""
        state = self._context.state
        failed = {name for name, record in state.contracts.items() if record.status not in (*OPEN, "verified")}
        for record in state.with_status(*OPEN) if failed else ():
            needs = self._context.rules.contracts[record.terms.id].needs
            if record.status in OPEN and (need := next((need for need in needs if need in failed), None)):
                self._block([(record.terms.id, need), *self._queue.drop(record.terms.id)])

    def _stop_if_hopeless(self, record: Record) -> None:
        group, state = record.terms.group, self._context.state
        if not group or len(first := self._first_failures[group]) >= SAME_FAILURES:
            return
        first.append(self._likeness(record) if record.status != "verified" else None)
        if len(first) < SAME_FAILURES or None in first or len(set(first)) > 1:
            return
        reason = f"not run: the first {SAME_FAILURES} contracts of {group} all failed the same way"
        waiting = [r.terms.id for r in state.with_status("pending") if r.terms.group == group and not r.attempts]
        if waiting := [name for name in waiting if name not in self._taken]:
            self._context.record(Skipped(tree=state.head, status="cancelled", reasons=dict.fromkeys(waiting, reason)))
        for name in waiting:
            self._block(self._queue.drop(name))

    def _likeness(self, record: Record) -> str:
        execution = self._context.state.execution_at_fault(record.attempts[-1])
        output = self._context.ledger.output(execution.log if execution else None)
        return likeness(record.reason or "", output, record.terms.item or "")
