"""Decides how a session ended. The sandbox and the gateway are believed before the agent, and exit 0 proves nothing."""

from dataclasses import dataclass

from ...adapters.protocol import TOO_LONG, End, Event
from ...sandbox.protocol import Outcome
from ..wording import tail
from .meter import Meter, ProviderError


@dataclass(slots=True)
class Account:
    """What the adapter told."""

    end: End | None = None
    last: Event | None = None
    """The last message, tool call or tool result."""
    lost_line: bool = False
    """A line too long to read came after `last`."""
    outlived: bool = False
    """The program was still running when the adapter was done with it, so the way it left says nothing."""


def provider_error(account: Account, outcome: Outcome, meter: Meter) -> ProviderError | None:
    # Some agents take the part that arrived for the reply. When the sandbox is ended, it is mea that cuts it.
    left_by_itself = outcome.ending == "exited" or account.outlived
    if left_by_itself and not meter.error and meter.last and not meter.last.is_whole:
        return ProviderError(200, True, None, "its last answer broke off, or is not a model's")
    return meter.error


def ending_of(account: Account, outcome: Outcome, meter: Meter, *, cancelled: bool, timeout: float) -> End:
    """With the reply if it finished, and otherwise the reason."""
    end = account.end
    left = "exited" if account.outlived and outcome.ending in ("cancelled", "timeout") else outcome.ending
    if cancelled and outcome.ending == "cancelled":
        return End("cancelled", "it was cancelled")
    if meter.overspent:
        return End("over_budget", meter.overspent)
    if error := provider_error(account, outcome, meter):
        return End("provider_error", f"the provider failed (HTTP {error.status}): {error.message or 'no message'}")
    if left == "timeout":
        return End("timed_out", f"it timed out after {timeout:g} s")
    if left == "cancelled":
        return End("cancelled", "its sandbox was closed")
    if left != "exited":
        return End("crashed", f"it passed its limit on {left}")
    if (meter.last and meter.last.refused) or (end and end.ending == "refused"):
        return End("refused", "the model refused" + (f": {end.text}" if end and end.text else ""))
    if end and end.ending != "finished":
        return End(
            end.ending, f"{end.text}\n{tail(outcome.output, 5)}".strip() if end.ending == "crashed" else end.text
        )
    if not end or (outcome.exit_code != 0 and not account.outlived):
        how = f"exited with status {outcome.exit_code}" if outcome.exit_code else "ended without a reply"
        return End("crashed", f"it {how}\n{tail(outcome.output)}".strip())
    return _finish(end, account, meter)


def _finish(end: End, account: Account, meter: Meter) -> End:
    if account.lost_line:
        return End("crashed", TOO_LONG)
    if meter.last and meter.last.cut_short:
        return End("crashed", "the model's reply was cut off at its limit on tokens")
    if not end.text and account.last and account.last.failed:
        return End("tool_error", f"it gave up after a tool failed: {account.last.text}")
    return end
