"""The final gate: every guard and every landed contract's checks hold on the head, or a landing is taken out."""

from .audit import Auditor
from .blame import failure_of, first_broken
from .checks import BoundCheck
from .context import Context
from .events import Evicted, Eviction, Failure, Landing
from .merge import Conflict, merge
from .retry import status_after
from .tasks import gather
from .wording import some


async def gate(context: Context, auditor: Auditor) -> bool:
    """Whether the head passes. If not, the culprits are evicted, and the new head passes the guards."""
    rules = context.rules
    lasting = rules.lasting(landing.contract for landing in context.state.landings)
    culprits = await _culprits(context, auditor, [*rules.guards, *lasting])
    passed = not culprits
    while culprits:
        _evict(context, culprits)
        culprits = await _culprits(context, auditor, rules.guards)
    return passed


async def _culprits(context: Context, auditor: Auditor, checks: list[BoundCheck]) -> dict[str, Failure]:
    state = context.state
    failing = await auditor.failing(checks, state.head, "gate") if state.landings else []
    if not failing:
        return {}
    landed = [landing.contract for landing in state.landings]
    positions = {contract: position for position, contract in enumerate(landed, 1)}
    trees = [state.opened.tree, *(landing.tree for landing in state.landings)]
    width = max(1, state.opened.options.jobs // len(failing))
    firsts = {check: positions[check.owner.id] if check.owner else 1 for check in failing}
    searches = (first_broken(auditor, check, trees, first, "gate", width) for check, first in firsts.items())
    culprits: dict[str, Failure] = {}
    for check, position in zip(failing, await gather(searches), strict=True):
        if position:
            name, tree = landed[position - 1], trees[position]
            alone = tree == state.contracts[name].attempts[-1].branch
            culprits.setdefault(name, failure_of(context, check, tree, name, alone=alone))
    return culprits


def _evict(context: Context, culprits: dict[str, Failure]) -> None:
    """Lay the landings again without the culprits, and without whatever stood on their work."""
    state = context.state
    head, kept, evictions = state.opened.tree, [], []
    gone: dict[str, str] = {}
    changed: dict[str, str] = {}
    for landing in state.landings:
        name, record = landing.contract, state.contracts[landing.contract]
        attempt = record.attempts[-1]
        failure = culprits.get(name) or _stood_on(context, name, gone, changed)
        if not failure:
            try:
                head = (
                    merge(context.trees, attempt.base, head, attempt.branch or attempt.base) if gone else landing.tree
                )
                kept.append(Landing(contract=name, attempt=landing.attempt, tree=head))
                continue
            except Conflict as conflict:
                failure = Failure(
                    cause="evicted", reason=f"built on {some(conflict.paths)}, whose change was taken out"
                )
        gone[name] = gone[record.terms.group or name] = name
        changed.update(dict.fromkeys(attempt.changed, name))
        status = status_after(context.rules.contracts[name], record.attempts, failure)
        status = "stale" if status == "pending" else status
        evictions.append(Eviction(contract=name, attempt=landing.attempt, failure=failure, status=status))
    context.record(Evicted(tree=head, evictions=evictions, kept=kept))


def _stood_on(context: Context, name: str, gone: dict[str, str], changed: dict[str, str]) -> Failure | None:
    """`gone` maps evicted contracts and their groups, and `changed` their paths, to an evicted contract."""
    for need in context.state.contracts[name].terms.needs:
        if need in gone:
            return Failure(cause="evicted", reason=f"needs {gone[need]}, which was taken out")
    declared = context.rules.scopes[name].declared
    for path, other in changed.items():
        if declared.covers(path):
            return Failure(cause="evicted", reason=f"declared {path}, and the change of {other} to it was taken out")
    return None
