"""Watches a session's model calls at the gateway, which sees the same for every agent: tokens, refusals and errors."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ...adapters.protocol import RETRIES, Prices
from ...adapters.wires import MODEL_PATHS, Response, may_pass, retry_after

PATIENCE = 60
"""Seconds that a session may wait on a failing provider."""

_MOST_FAILURES = 2 * RETRIES
"""In a row. Some agents repeat at two levels, or can't be told how often."""
_HOPELESS = (401, 402, 403)


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """All that the model read, with `cached_tokens` and `cache_write_tokens`."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None
    """Dollars, from the settings' prices or else the agent's own figure. None if there is neither."""
    calls: int = 0
    """Model calls that were answered."""
    rate_limits: int = 0
    """Answers with HTTP 429, whether or not the session got past them."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Tally:
    """A session's usage so far, for a caller that may not wait for its end."""

    usage: Usage = field(default_factory=Usage)
    name: str = field(default_factory=lambda: os.urandom(8).hex())
    """Finds its copy on a node."""


@dataclass(frozen=True, slots=True)
class ProviderError:
    status: int
    """200 if the error came inside a response."""
    retryable: bool
    retry_after: float | None
    """Seconds, as the provider asked."""
    message: str


def cost_of(usage: Usage, prices: Prices) -> float:
    fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    return (
        fresh * prices.input
        + usage.output_tokens * prices.output
        + usage.cached_tokens * (prices.input if prices.cached is None else prices.cached)
        + usage.cache_write_tokens * (prices.input if prices.cache_write is None else prices.cache_write)
    ) / 1e6


class Meter:
    """`tap` runs on the gateway's thread; read the rest once the passage is closed. `halt` ends the session."""

    def __init__(
        self,
        tally: Tally,
        prices: Prices | None,
        max_tokens: int | None,
        max_cost: float | None,
        halt: Callable[[], None],
    ) -> None:
        self.tally, tally.usage = tally, Usage(cost=0.0 if prices else None)
        self.last: Response | None = None
        self.error: ProviderError | None = None
        """Of the last call, or of the one that the session was ended for."""
        self.overspent: str | None = None
        self._prices, self._max_tokens, self._max_cost, self._halt = prices, max_tokens, max_cost, halt
        self._failures, self._failing_since, self._gave_up = 0, 0.0, False
        if any(limit is not None and limit <= 0 for limit in (max_tokens, max_cost)):
            self.overspent = "it had no budget left"
            halt()

    def has_halted(self) -> bool:
        """A sandbox takes a moment to die, and its agent would use that for more calls."""
        return bool(self.overspent) or self._gave_up

    def tap(self, method: str, path: str, status: int, headers: Mapping[str, str]) -> "_Call":
        # Agents also probe other paths, where a failure means nothing.
        counts = method == "POST" and path.partition("?")[0].endswith(MODEL_PATHS)
        wait = retry_after(headers.get("retry-after"))
        return _Call(lambda response: self._ended(response, status, wait) if counts else None)

    def _ended(self, response: Response, status: int, wait: float | None) -> None:
        self._count(response, status)
        if self._gave_up:
            return
        self.last = response
        if status < 300 and response.error is None:
            self.error, self._failures = None, 0
            return
        self.error = ProviderError(status, status < 300 or may_pass(status), wait, (response.error or "")[:1000])
        self._failing_since = self._failing_since if self._failures else time.monotonic()
        self._failures += 1
        waited = time.monotonic() - self._failing_since + (wait or 0)
        if status in _HOPELESS or self._failures >= _MOST_FAILURES or waited > PATIENCE:
            self._gave_up = True
            self._halt()

    def _count(self, response: Response, status: int) -> None:
        old = self.tally.usage
        new = Usage(
            old.input_tokens + response.input + response.cached + response.cache_write,
            old.output_tokens + response.output,
            old.cached_tokens + response.cached,
            old.cache_write_tokens + response.cache_write,
            calls=old.calls + (status < 300),
            rate_limits=old.rate_limits + (status == 429),
        )
        self.tally.usage = new = replace(new, cost=cost_of(new, self._prices) if self._prices else None)
        if self._max_tokens is not None and new.tokens > self._max_tokens:
            self.overspent = f"it passed its limit of {self._max_tokens:,} tokens"
        elif self._max_cost is not None and (new.cost or 0) > self._max_cost:
            self.overspent = f"it passed its limit of ${self._max_cost:g}"
        if self.overspent:
            self._halt()


class _Call(Response):
    def __init__(self, ended: Callable[[Response], None]) -> None:
        super().__init__()
        self._ended = ended

    def end(self) -> None:
        super().end()
        self._ended(self)
