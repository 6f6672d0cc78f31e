"""Starts each contract as soon as its paths and a place are free, until none is left."""

from collections import defaultdict

from ..scheduler.order import stable_order
from ..scheduler.queue import ReadyQueue
from .attempt import attempt
from .audit import Auditor
from .context import Context
from .events import Failed, Failure, Skipped
from .mergequeue import MergeQueue
from .plans.expand import jobs_for
from .retry import likeness
from .roles.budget import OutOfBudgetError, left
from .state import OPEN, Record
from .tasks import task_group

SAME_FAILURES = 5
"""An `each` is stopped when this many of its first contracts all fail the same way, and none has landed."""


class Dispatcher:
    def __init__(self, context: Context, auditor: Auditor) -> None:
        self._context, self._auditor = context, auditor
        self._merges = MergeQueue(context, auditor)
        self._queue = ReadyQueue()
        self._queued: set[str] = set()
        self._taken: set[str] = set()
        self._in_places: set[str] = set()
        self._parked: set[str] = set()
        self._deciding = False
        self._out_of_rounds: OutOfBudgetError | None = None
        self._spent: OutOfBudgetError | None = None
        self._changed = context.changed
        self._untried: defaultdict[str, list[Record]] = defaultdict(list)
        """The contracts of each `each`, but for those that the user has given another turn."""
        for record in context.state.contracts.values():
            if record.terms.group and not record.turn:
                self._untried[record.terms.group].append(record)

    async def run(self) -> None:
        """Returns early if the rest waits for a person. Raises `OutOfBudgetError` once nothing is under way."""
        self._enqueue()
        for group in list(self._untried):
            self._stop_if_hopeless(group)
        async with task_group() as tasks:
            merging = tasks.create_task(self._merges.serve())
            while True:
                self._unpark()
                while name := self._next():
                    self._taken.add(name)
                    self._in_places.add(name)
                    tasks.create_task(self._carry(name))
                if self._manager_is_due():
                    self._deciding = True
                    tasks.create_task(self._decide())
                if not (self._taken or self._deciding):
                    break
                await self._changed.wait()
                self._changed.clear()
            merging.cancel()
        if error := self._spent or self._out_of_rounds:
            raise error

    def _enqueue(self) -> None:
        state, rules = self._context.state, self._context.rules
        jobs = jobs_for([rules.contracts[name] for name in state.contracts], rules.plan.setup)
        # The order is that of the whole plan. Among the rest alone, one whose needs have landed would move up.
        in_order = (jobs[at] for at in stable_order([job.id for job in jobs], [job.needs for job in jobs]))
        new = [job for job in in_order if state.contracts[job.id].status in OPEN and job.id not in self._queued]
        self._queued.update(job.id for job in new)
        self._block(self._queue.add(new))
        self._block_orphans()

    def _next(self) -> str | None:
        state, places = self._context.state, self._context.places
        # Under a task nothing starts until the Manager has planned for the goal as it is now.
        if self._spent or len(self._in_places) >= places or (state.task and state.task.planned_for != state.goal):
            return None
        return self._queue.take()

    def _manager_is_due(self) -> bool:
        if not self._context.state.task or self._deciding or self._spent or self._out_of_rounds:
            return False
        from .roles.manager import is_due

        return is_due(self._context.state)

    async def _decide(self) -> None:
        from .roles.manager import decide

        try:
            await decide(self._context)
        except OutOfBudgetError as error:
            # With the rounds used up, the contracts that were planned still run.
            self._out_of_rounds = error
        self._deciding = False
        self._enqueue()
        self._changed.set()

    async def _carry(self, name: str) -> None:
        def free_place() -> None:
            self._in_places.discard(name)
            self._changed.set()

        context, record = self._context, self._context.state.contracts[name]
        try:
            if record.status != "observed" and context.state.options.max_seconds:
                left(context.state, reserve=False)
            went_on = await attempt(context, self._auditor, self._merges, context.rules.contracts[name], free_place)
        except OutOfBudgetError as error:
            self._spent, went_on = error, False
            if record.status == "running":
                last, failure = record.attempts[-1], Failure(cause="interrupted", reason="the budget ran out")
                context.record(
                    Failed(
                        tree=last.base,
                        contract=name,
                        attempt=last.number,
                        goal=last.goal,
                        failure=failure,
                        status="pending",
                    )
                )
        self._taken.discard(name)
        if not went_on:
            self._parked.add(name)
        elif record.status == "pending":
            lost = any(past.failure and past.failure.cause == "conflict" for past in record.attempts)
            self._queue.retry(name, alone=lost)
        else:
            self._queued.remove(name)  # It is open again if the Manager takes out what it stood on.
            self._block(self._queue.finish(name, ok=record.status == "verified"))
            self._stop_if_hopeless(record.terms.group)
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

    def _stop_if_hopeless(self, group: str | None) -> None:
        """The first in the plan decide, not the first to end: failures tend to be quicker than work."""
        state, first = self._context.state, self._untried.get(group or "", [])[:SAME_FAILURES]
        if sum(record.status in ("failed", "inconclusive") for record in first) < SAME_FAILURES:
            return
        members = self._untried.pop(group or "")
        if len(set(map(self._likeness, first))) > 1 or any(
            record.terms.group == group for record in state.with_status("verified")
        ):
            return
        reason = f"not run: the first {SAME_FAILURES} contracts of {group} all failed the same way"
        waiting = [record.terms.id for record in members if record.status == "pending" and not record.attempts]
        if waiting := [name for name in waiting if name not in self._taken]:
            self._context.record(Skipped(tree=state.head, status="cancelled", reasons=dict.fromkeys(waiting, reason)))
        for name in waiting:
            self._block(self._queue.drop(name))

    def _likeness(self, record: Record) -> str:
        execution = self._context.state.execution_at_fault(record.attempts[-1])
        output = self._context.ledger.output(execution.log if execution else None)
        return likeness(record.reason or "", output, record.terms.item or "")
