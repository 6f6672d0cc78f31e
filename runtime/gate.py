"""The final gate: every guard and every landed contract's checks hold on the head, or a landing is taken out."""

from .audit import Auditor
from .blame import failure_of, first_broken
from .checks import BoundCheck
from .context import Context
from .errors import MeaError
from .events import Failure
from .history import evict
from .retry import in_folder
from .tasks import gather


async def gate(context: Context, auditor: Auditor, *, guards_only: bool = False) -> bool:
    """Whether the head passes. If not, the culprits are evicted, and the new head passes the guards."""
    rules = context.rules
    auditor.expire()
    lasting = [] if guards_only else context.lasting_checks()
    culprits = await _culprits(context, auditor, [*rules.guards, *lasting])
    passed = not culprits
    while culprits:
        evict(context, culprits)
        culprits = await _culprits(context, auditor, rules.guards)
    return passed


async def _culprits(context: Context, auditor: Auditor, checks: list[BoundCheck]) -> dict[str, Failure]:
    state = context.state
    failing = await auditor.failing(checks, state.head, "gate") if state.landings else []
    if not failing:
        return {}
    landed = [landing.contract for landing in state.landings]
    positions = {contract: position for position, contract in enumerate(landed, 1)}
    trees = [state.start, *(landing.tree for landing in state.landings)]
    width = max(1, context.places // len(failing))
    firsts = {check: positions[check.owner.id] if check.owner else 0 for check in failing}
    searches = (first_broken(auditor, check, trees, first, "gate", width) for check, first in firsts.items())
    culprits: dict[str, Failure] = {}
    for check, position in zip(failing, await gather(searches), strict=True):
        if position == 0:
            raise MeaError(f"The {check} no longer passes even on the starting tree. Fix that, then `mea resume`.")
        if position:
            name, tree, settled = landed[position - 1], trees[position], state.landings[position - 1].settled
            alone = settled or tree == state.contracts[name].attempts[-1].branch
            failure = failure_of(context, check, tree, name, alone=alone)
            culprits.setdefault(name, in_folder(failure) if settled else failure)
    return culprits
