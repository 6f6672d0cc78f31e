"""What follows a failure. Decided from the ledger alone."""

import re
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from .events import Cause, Failure
from .state import Record

if TYPE_CHECKING:
    from .plans.models import Contract

RERUNS = 3
"""How often a contract runs again for each of the causes that are not its own fault."""

_OWN: tuple[Cause, ...] = ("executor", "write_set", "audit")


def is_unrepeatable(contract: "Contract") -> bool:
    return contract.acts_outside and not contract.idempotent


def status_after(
    contract: "Contract", record: Record, failure: Failure
) -> Literal["pending", "failed", "inconclusive"]:
    """The contract's status once its last attempt has met `failure`."""
    *before, last = record.attempts[min(record.turn, len(record.attempts) - 1) :]
    if failure.cause == "inconclusive":
        return "inconclusive"
    if failure.cause == "amended" or (record.is_left_behind and failure.cause in _OWN):
        return "failed"
    ended = "inconclusive" if failure.cause == "lost" else "failed"
    # After `lost` it is not executed again, but inquired into.
    if failure.cause == "withdrawn" or (is_unrepeatable(contract) and failure.cause not in ("lost", "absent")):
        return ended
    causes = [attempt.failure.cause for attempt in before if attempt.failure]
    if failure.cause in _OWN:
        own = sum(cause in _OWN for cause in causes)
        return "pending" if own + 1 < contract.tries else ended
    lost_before = (attempt for attempt in before if attempt.failure and attempt.failure.cause == "conflict")
    if failure.cause == "conflict" and any(attempt.diff == last.diff for attempt in lost_before):
        return ended
    return "pending" if causes.count(failure.cause) < RERUNS else ended


def in_folder(failure: Failure) -> Failure:
    """The failure of a contract whose work has been applied."""
    reason = f"its work was applied, but now {failure.reason}; `mea resume --repeat` with its id runs it again"
    return replace(failure, reason=reason)


def likeness(reason: str, output: bytes, item: str) -> str:
    """A failure with its item and numbers left out, to tell when the items of an `each` all fail the same way."""
    text = reason + "\n" + output[-300:].decode(errors="replace").rstrip().rpartition("\n")[2]
    folder, _, name = item.rpartition("/")
    for part in filter(None, (item, name, name.rpartition(".")[0], folder)):
        text = re.sub(rf"'?(?<![^\W_]){re.escape(part)}(?![^\W_])'?", "", text)
    return re.sub(r"\d+", "", text)
