"""What a plan will do: its order, who waits for whom and why, and its critical path."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ...scheduler import forecast
from .expand import Item, jobs_for
from .models import Setup

_VERBS = {"reads": "reads", "writes": "writes", "shared": "shares"}


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Wait(_Model):
    on: str
    kind: Literal["needs", "conflict", "lock"]
    reason: str


class Step(_Model):
    """One contract. A long list of waits is cut to the latest in plan order, and `waits_for_more` is then set."""

    id: str
    group: str | None
    waits: tuple[Wait, ...]
    waits_for_more: bool


class Outline(_Model):
    """`contracts` is in plan order. The path and the count assume enough workers, and equally long contracts."""

    order: tuple[str, ...]
    contracts: tuple[Step, ...]
    critical_path: tuple[str, ...]
    most_at_once: int


def outline(items: Iterable[Item], setup: Setup | None = None) -> Outline:
    by_id = {item.contract.id: item for item in items}
    ahead = forecast.forecast(jobs_for([item.contract for item in by_id.values()], setup))
    waits = {wait: _explain(wait) for wait in set().union(*ahead.waits.values())}
    steps = tuple(
        Step(
            id=name,
            group=by_id[name].group,
            waits=tuple(waits[wait] for wait in ahead.waits[name]),
            waits_for_more=name in ahead.waits_for_more,
        )
        for name in ahead.order
    )
    return Outline(
        order=ahead.order, contracts=steps, critical_path=ahead.critical_path, most_at_once=ahead.most_at_once
    )


def _explain(wait: forecast.Wait) -> Wait:
    if wait.their_use is None:
        return Wait(on=wait.on, kind="needs", reason=f"needs {wait.on}")
    if wait.use == "locks":
        return Wait(on=wait.on, kind="lock", reason=f"locks {wait.path}, as does {wait.on}")
    reason = f"{_VERBS[wait.use]} {wait.path}, and {wait.on} {_VERBS[wait.their_use]} {wait.their_path}"
    return Wait(on=wait.on, kind="conflict", reason=reason)
