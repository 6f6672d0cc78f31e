"""What the stages of one run share."""

import asyncio
import contextlib
import functools
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..sandbox.trees import Trees
from ..scheduler.placement import Placement
from .checks import BoundCheck, bind
from .errors import MeaError
from .events import Execution
from .jobs import Jobs, execution_of
from .ledger import Ledger, digest
from .plans.models import Contract, Plan
from .reuse import Reuse
from .state import State
from .views import Scope, Views
from .worker import Job, Result

if TYPE_CHECKING:
    from .roles.calls import Calls

_LEAST_ROOM = 1 << 20


class Rules:
    """The plan as the runtime uses it: contracts with their scopes, and checks by key."""

    def __init__(self, views: Views, plan: Plan, run_id: str) -> None:
        self.views, self.plan, self._run_id = views, plan, run_id
        self.contracts: dict[str, Contract] = {}
        self.scopes: dict[str, Scope] = {}
        self.checks_of: dict[str, list[BoundCheck]] = {}
        bound = [(guard.when, bind(guard, None, Scope())) for guard in plan.guards]
        self.guards = [check for when, check in bound if when == "always"]
        self.end_guards = [check for when, check in bound if when == "end"]

    def add(self, contract: Contract) -> None:
        scope = self.views.scope(contract)
        if contract.acts_outside:
            # So its checks get the key as well, to ask the other side about it.
            contract = contract.model_copy(update={"env": contract.env | self.identity(contract.id)})
        self.contracts[contract.id], self.scopes[contract.id] = contract, scope
        self.checks_of[contract.id] = bound = [bind(check, contract, scope) for check in contract.checks]
        if contract.criteria or contract.review == "second":
            from .roles.auditor import criteria_of

            bound.extend(criteria_of(self.plan, contract, scope))

    def identity(self, contract: str) -> dict[str, str]:
        """Variables that are the same for every attempt of a contract, in every session of the run."""
        return {"MEA_IDEMPOTENCY_KEY": digest(os.fsencode(f"{self._run_id}\0{contract}"))}

    def lasting(self, contracts: Iterable[str]) -> list[BoundCheck]:
        return [bound for name in contracts for bound in self.checks_of[name] if not bound.check.once]


class Context:
    def __init__(
        self,
        ledger: Ledger,
        trees: Trees,
        rules: Rules,
        jobs: Jobs,
        placement: Placement[Job, Result],
        image_id: Callable[[str], str] = str,
    ) -> None:
        self.ledger, self.trees, self.rules, self.views = ledger, trees, rules, rules.views
        self.record = ledger.record
        self.jobs, self.placement = jobs, placement
        self.reuse = Reuse(trees, rules.plan, rules.views.rules, image_id)
        self.pool: contextlib.AbstractAsyncContextManager[object] = contextlib.nullcontext()
        """Held around each job, for runs that share their workers."""
        self.changed = asyncio.Event()
        """Set when there may be something new to start."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @functools.cached_property
    def calls(self) -> "Calls":
        """Loaded on first use, so that a run without agents does not wait for their code."""
        from .roles.calls import Calls

        return Calls(self)

    @property
    def state(self) -> State:
        return self.ledger.state

    def lasting_checks(self) -> list[BoundCheck]:
        """Those of the landed contracts that must still hold at the end."""
        return self.rules.lasting(landing.contract for landing in self.state.landings)

    @property
    def places(self) -> int:
        """How many contracts may run at once."""
        return self.state.options.jobs or self.placement.width()

    async def submit(self, job: Job, locks: Iterable[str] = ()) -> tuple[Result, Execution]:
        """Run a job. The ready queue keeps contracts with one lock apart; this also keeps their later checks apart."""
        async with contextlib.AsyncExitStack() as held:
            for name in sorted(set(locks)):
                await held.enter_async_context(self._locks[name])
            await held.enter_async_context(self.pool)
            result = await self.placement.submit(job)
        if result.fault or (result.outcome and result.outcome.exit_code):
            self._require_room()
        return result, execution_of(result, self.ledger.keep)

    def _require_room(self) -> None:
        """A full disk would fail contract after contract, through no fault of theirs."""
        if shutil.disk_usage(folder := self.ledger.path.parent).free < _LEAST_ROOM:
            raise MeaError(f"The disk of {folder} is full. Make room, perhaps with `mea gc`, then `mea resume`.")

    async def synced(self) -> None:
        await asyncio.wrap_future(self.ledger.synced())
