"""The command that explains a plan."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import MeaError
from ..wording import count, some
from . import flags, output
from .output import Row, column, padded
from .running import plan_path

if TYPE_CHECKING:
    from ..plans.models import Plan
    from ..plans.outline import Outline, Step

_MOST = 60
_MOST_OF_A_GROUP = 5
_MOST_WAITS = 3


def plan(
    plan: flags.PlanFile,
    project: flags.Project = ".",
    limit: flags.Limit = None,
    everything: flags.Everything = False,
    as_json: flags.Json = False,
) -> None:
    """Check a plan, and show its order, conflicts and critical path.

    Nothing is run. It also says what would keep `mea run` from starting on this machine.
    """
    from ...sandbox.store import Store
    from ...sandbox.trees import Trees
    from ..folder.project import Project
    from ..folder.survey import survey
    from ..grants import Grants, is_accepted
    from ..home import home, make_project_state, project_root
    from ..plans.file import load_plan
    from ..plans.outline import outline
    from ..session import plain_errors

    loaded, root = load_plan(plan_path(plan, project)), project_root(project)
    state = make_project_state(root)
    with plain_errors(), contextlib.closing(Store(state)) as store:
        trees = Trees(store)
        _, items = survey(Project(root, trees, state, skip=home()), trees, loaded, limit)
    ahead, grants = outline(items, loaded.setup), Grants.of(loaded, root)
    accepted, obstacle = is_accepted(grants, root), _obstacle(loaded, str(root))
    if as_json:
        output.show_json(
            ahead.model_dump() | {"grants": grants.to_json() | {"accepted": accepted}, "obstacle": obstacle}
        )
    else:
        output.show([*_order(ahead, everything), [], *_totals(ahead, len(loaded.guards), everything)])
        if grants:
            title: Row = ["Grants, accepted:"] if accepted else [("Grants, not yet accepted:", "warn")]
            output.show([title, *([f"  {line}"] for line in grants.lines())])
        if obstacle:
            output.show([[("It can't start here yet:", "bad")], *([f"  {line}"] for line in obstacle.splitlines())])


def _obstacle(plan: "Plan", project: str) -> str | None:
    """No mistake in the plan, which may be meant for another machine, sandbox or environment."""
    from ..admission import admit, choose_sandbox
    from ..session import plain_errors

    options = flags.Running().options(plan)
    try:
        with plain_errors(), contextlib.closing(choose_sandbox(plan, options, project)) as sandbox:
            admit(plan, options, project, sandbox)
    except MeaError as error:
        return str(error)
    return None


def _order(ahead: "Outline", everything: bool) -> Iterator[Row]:
    steps = ahead.contracts if everything else _sample(ahead.contracts)
    numbers = {name: number for number, name in enumerate(ahead.order, 1)}
    digits, width = len(str(len(numbers))), column(step.id for step in steps)
    last = 0
    for step in steps:
        yield from _gap(numbers[step.id] - last - 1, digits)
        last = numbers[step.id]
        waits = [wait.reason for wait in (step.waits if everything else step.waits[-_MOST_WAITS:])]
        if step.waits_for_more or len(waits) < len(step.waits):
            waits.append("and waits for more")
        first = waits[0] if waits else ("ready at once", "faint")
        yield [(f"{last:>{digits}}  ", "faint"), (padded(step.id, width), "strong"), first]
        yield from ([" " * (digits + width + 4), wait] for wait in waits[1:])
    yield from _gap(len(numbers) - last, digits)


def _sample(steps: "tuple[Step, ...]") -> "list[Step]":
    """The first steps, with only a few of each group if the plan is long."""
    seen: dict[str, int] = {}
    kept = []
    for step in steps:
        seen[name] = seen.get(name := step.group or step.id, 0) + 1
        if len(steps) <= _MOST or seen[name] <= _MOST_OF_A_GROUP:
            kept.append(step)
    return kept[:_MOST]


def _gap(hidden: int, digits: int) -> Iterator[Row]:
    if hidden:
        yield [(f"{'':{digits}}  and {hidden:,} more (--all shows them)", "faint")]


def _totals(ahead: "Outline", guards: int, everything: bool) -> Iterator[Row]:
    size = count(len(ahead.order), "contract") + (f" and {count(guards, 'guard')}" if guards else "")
    yield [("The plan is valid", "good"), f": {size}. Up to {ahead.most_at_once:,} can run at once."]
    if len(path := ahead.critical_path) > 1:
        yield [f"Critical path ({len(path):,} in a row): ", some(path, sys.maxsize if everything else 10)]
