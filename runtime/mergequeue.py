"""The merge queue: lands audited branches on the head, in batches that pass the guards."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from ..scheduler.paths import PathIndex
from .audit import Auditor
from .blame import failure_of, first_broken
from .checks import BoundCheck
from .context import Context
from .events import Failure, Landed, Landing
from .merge import Conflict, merge
from .selection import differs
from .state import Attempt
from .tasks import gather
from .wording import some

RECHECKS, RECHECKS_FOR_AGENTS = 2, 8
"""How many landed contracts a branch rechecks because it touches their paths: the last in the plan.

Rechecking all would make a plan whose contracts share one file quadratic. The final gate covers the rest. The choice
must not depend on timing or on the number of jobs, since it decides what later contracts get to see.
"""


@dataclass(eq=False)
class _Entry:
    contract: str
    attempt: Attempt
    branch: str
    outcome: asyncio.Future[Failure | None]


class MergeQueue:
    def __init__(self, context: Context, auditor: Auditor) -> None:
        self._context, self._auditor = context, auditor
        self._waiting: list[_Entry] = []
        self._arrived = asyncio.Event()
        self._landed: PathIndex[int] = PathIndex()
        self._indexed = 0
        self._names: list[str] = []
        self._positions: dict[str, int] = {}

    async def land(self, contract: str) -> Failure | None:
        """Queue a contract's audited branch, and wait for it to land or lose."""
        attempt = self._context.state.contracts[contract].attempts[-1]
        assert attempt.branch
        entry = _Entry(contract, attempt, attempt.branch, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._arrived.set()
        return await entry.outcome

    async def serve(self) -> None:
        """Runs until cancelled. Branches that arrive while one batch is checked make the next."""
        while await self._arrived.wait():
            self._arrived.clear()
            batch, self._waiting = self._waiting, []
            while batch:
                batch = await self._try(batch)

    async def _try(self, batch: list[_Entry]) -> list[_Entry]:
        """Land a batch, or turn its culprits away and return the rest."""
        head = self._context.state.head
        batch, trees = self._stack(batch, head)
        if not batch:
            return []
        # Criteria are costly to judge, and wait for the final gate unless this work has broken them before.
        checks = {check: first for check, first in self._checks(batch, trees) if not check.judged}
        checks |= dict.fromkeys(self._broken_before(batch), 0)
        failing = await self._auditor.failing(checks, trees[-1], "merge")
        losers = await self._blame(batch, trees, {check: checks[check] for check in failing})
        for entry, failure in losers.items():
            _settle(entry, failure)
        if losers:
            return [entry for entry in batch if entry not in losers]
        landings = [
            Landing(contract=entry.contract, attempt=entry.attempt.number, tree=tree)
            for entry, tree in zip(batch, trees[1:], strict=True)
        ]
        self._context.record(Landed(tree=trees[-1], onto=head, landings=landings))
        for entry in batch:
            _settle(entry, None)
        return []

    def _stack(self, batch: list[_Entry], head: str) -> tuple[list[_Entry], list[str]]:
        """Merge branch after branch. Gives those that merged, and the head followed by the tree after each."""
        merged, trees = [], [head]
        for entry in batch:
            try:
                trees.append(merge(self._context.trees, entry.attempt.base, trees[-1], entry.branch))
                merged.append(entry)
            except Conflict as conflict:
                reason = f"conflicts in {some(conflict.paths)} with the work that landed before it"
                _settle(entry, Failure(cause="conflict", reason=reason))
        return merged, trees

    def _checks(self, batch: list[_Entry], trees: list[str]) -> Iterator[tuple[BoundCheck, int]]:
        """What must pass on the candidate, each with the first of the trees that it applies to."""
        rules = self._context.rules
        for check in (*rules.guards, *rules.lasting(self._touched(batch))):
            yield check, 0
        for position, entry in enumerate(batch, 1):
            if differs(self._context.trees, entry.branch, trees[-1], rules.scopes[entry.contract].declared):
                yield from ((check, position) for check in rules.checks_of[entry.contract])

    def _touched(self, batch: list[_Entry]) -> Iterator[str]:
        """Landed contracts that declared a path which the batch changes."""
        state, rules = self._context.state, self._context.rules
        if len(self._positions) != len(state.contracts):
            self._names = list(state.contracts)
            self._positions = {name: position for position, name in enumerate(self._names)}
        for landing in state.landings[self._indexed :]:
            for pattern in rules.scopes[landing.contract].declared.patterns:
                self._landed.add(pattern, self._positions[landing.contract])
        self._indexed = len(state.landings)
        for entry in batch:
            found = {position for path in entry.attempt.changed for position in self._landed.covering(path)}
            most = RECHECKS_FOR_AGENTS if rules.contracts[entry.contract].goal else RECHECKS
            yield from filter(state.is_met, (self._names[position] for position in sorted(found)[-most:]))

    def _broken_before(self, batch: list[_Entry]) -> list[BoundCheck]:
        """Checks of landed contracts that an earlier attempt of one in the batch broke."""
        state = self._context.state
        attempts = (attempt for entry in batch for attempt in state.contracts[entry.contract].attempts)
        keys = {attempt.failure.check for attempt in attempts if attempt.failure and attempt.failure.check}
        return [check for check in self._context.lasting_checks() if check.key in keys] if keys else []

    async def _blame(
        self, batch: list[_Entry], trees: list[str], failing: dict[BoundCheck, int]
    ) -> dict[_Entry, Failure]:
        if not failing:
            return {}
        width = max(1, self._context.places // len(failing))
        searches = (
            first_broken(self._auditor, check, trees, first, "merge", width) for check, first in failing.items()
        )
        losers: dict[_Entry, Failure] = {}
        for check, position in zip(failing, await gather(searches), strict=True):
            if position:
                entry, tree = batch[position - 1], trees[position]
                failure = failure_of(self._context, check, tree, entry.contract, alone=tree == entry.branch)
                losers.setdefault(entry, failure)
            # A check that fails on the head as well is left to the final gate, but nothing lands past a guard.
            elif position == 0 and check in self._context.rules.guards:
                reason = f"{check} no longer passes on the head, even without this work"
                return dict.fromkeys(
                    batch, Failure(cause="inconclusive", reason=reason, check=check.key, tree=trees[0])
                )
        return losers


def _settle(entry: _Entry, failure: Failure | None) -> None:
    if not entry.outcome.done():
        entry.outcome.set_result(failure)
