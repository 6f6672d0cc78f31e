"""Calling on an agent: within the budget, at a pace that the provider takes, and with its cost in the ledger."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...adapters.protocol import Role, Settings
from ..agents.access import resolve
from ..agents.meter import Usage
from ..agents.run import AgentRequest
from ..errors import MeaError
from ..events import Execution, Spending, Spent
from ..worker import Job, Result
from .budget import Allowance, left, share

if TYPE_CHECKING:
    from ..context import Context

TRIES = 5
"""Sessions in all while the provider fails in a way that may pass."""
FIRST_PAUSE = 2.0
LONGEST_PAUSE = 120.0


class Calls:
    def __init__(self, context: "Context") -> None:
        self._context = context
        self._promised: list[Allowance] = []
        self._width = math.inf
        self._freed = asyncio.Condition()

    async def call(
        self,
        role: Role,
        settings: Settings,
        prompt: str,
        job: Job,
        *,
        schema: Mapping[str, Any] | None = None,
        locks: tuple[str, ...] = (),
        reserve: bool = False,
    ) -> tuple[Result, Execution]:
        """A provider's failure is never the result: it is waited out, or stops the run with `MeaError`."""
        for tried in range(1, TRIES + 1):
            async with self._turn(reserve) as allowance:
                tokens = math.ceil(allowance.tokens) if allowance.tokens else None
                access = resolve(settings, max_cost=allowance.cost)
                request = AgentRequest(
                    role, settings, prompt, access, schema, max_tokens=tokens, max_cost=allowance.cost
                )
                timeout = min(job.timeout, allowance.seconds or math.inf)
                result, execution = await self._session(request, replace(job, timeout=timeout), locks)
            if not (error := result.agent and result.agent.error):
                return result, execution
            if not error.retryable or tried == TRIES:
                reason = result.agent and result.agent.reason
                raise MeaError(
                    f"The {role}'s agent, {settings.agent}, has stopped the run: {reason}\n"
                    "No work is blamed for this. `mea resume` goes on."
                )
            pause = error.retry_after or FIRST_PAUSE * 2 ** (tried - 1) * random.uniform(0.75, 1.25)
            await asyncio.sleep(min(pause, LONGEST_PAUSE))
        raise AssertionError

    @contextlib.asynccontextmanager
    async def _turn(self, reserve: bool) -> AsyncIterator[Allowance]:
        state = self._context.state
        async with self._freed:
            while True:
                rest = left(state, reserve=reserve)
                claimants = len(state.with_status("running")) - len(self._promised) if rest.tokens or rest.cost else 1
                if len(self._promised) < self._width and (allowance := share(rest, self._promised, claimants)):
                    break
                await self._freed.wait()
            self._promised.append(allowance)
        try:
            yield allowance
        finally:
            self._promised.remove(allowance)
            async with self._freed:
                self._freed.notify_all()

    async def _session(self, request: AgentRequest, job: Job, locks: tuple[str, ...]) -> tuple[Result, Execution]:
        began = time.time()
        try:
            result, execution = await self._context.submit(replace(job, agent=request), locks)
        except asyncio.CancelledError:
            # An amendment or a cancellation refuses the result, but the provider has been paid.
            if request.tally.usage.calls:
                self._account(request.role, request.tally.usage, began, time.time() - began)
            raise
        if session := result.agent:
            self._account(request.role, session.usage, execution.started, session.seconds)
        return result, execution

    def _account(self, role: Role, usage: Usage, began: float, seconds: float) -> None:
        """A rate limit halves the sessions at once, and each session without one allows one more."""
        self._width = max(1, len(self._promised) // 2) if usage.rate_limits else self._width + 1
        counts = {name: getattr(usage, name) for name in ("input_tokens", "output_tokens", "cost", "rate_limits")}
        spending = Spending(calls=1, seconds=seconds, **counts)
        self._context.record(Spent(tree=self._context.state.head, by=role, spending=spending, at=began))
