"""Finding the landing that broke a check."""

from collections.abc import Sequence

from .audit import Auditor
from .checks import BoundCheck
from .context import Context
from .events import Cause, Failure, Stage
from .tasks import gather

CONFIRMATIONS = 2
"""How many more times a check must fail on a tree before anyone is blamed for it."""


def probes(good: int, bad: int, width: int) -> list[int]:
    """Up to `width` positions that cut the span between a passing and a failing one into even parts."""
    parts = min(width + 1, bad - good)
    return [good + (bad - good) * part // parts for part in range(1, parts)]


async def first_broken(
    auditor: Auditor, check: BoundCheck, trees: Sequence[str], first: int, stage: Stage, width: int
) -> int | None:
    """Where in a row of trees, from `first` on, a check that failed on the last begins to fail.

    The failure there repeats, and the tree before it passes or lies before `first`. None means that the check is
    flaky: it passed on the last tree after all.
    """
    good, last = first - 1, len(trees) - 1
    while good < last:
        bad = last
        while positions := probes(good, bad, width):
            found = await gather(auditor.prove(check, trees[position], stage) for position in positions)
            passes = {position: evidence.verdict == "pass" for position, evidence in zip(positions, found, strict=True)}
            bad = min((position for position in positions if not passes[position]), default=bad)
            good = max((position for position in positions if position < bad), default=good)
        # An inconclusive check has been repeated already, and an agent's finding is not put to a vote.
        if check.judged or (await auditor.prove(check, trees[bad], stage)).verdict == "inconclusive":
            return bad
        again = await gather(auditor.run(check, trees[bad], stage) for _ in range(CONFIRMATIONS))
        if all(evidence.verdict != "pass" for evidence in again):
            return bad
        good = bad
    return None


def failure_of(context: Context, check: BoundCheck, tree: str, contract: str, *, alone: bool) -> Failure:
    """The failure of a contract that a check does not pass with. `alone`: no other work is merged in on `tree`."""
    evidence = context.state.evidence_for(check.key, tree)[-1]
    whose = f" of {check.owner.id}" if check.owner and check.owner.id != contract else ""
    cause: Cause = "inconclusive" if evidence.verdict == "inconclusive" else "audit" if alone else "conflict"
    # What fails the same way on a newer head is its own doing, as far as anyone can tell.
    *earlier, last = context.state.contracts[contract].attempts
    again = any(one.diff == last.diff and one.failure and one.failure.check == check.key for one in earlier)
    setting = "" if alone else "with its change, " if again else "merged with the work that landed before it, "
    return Failure(cause=cause, reason=f"{setting}{check}{whose} {evidence.detail}", check=check.key, tree=tree)
