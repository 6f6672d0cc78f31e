"""What a run may still spend on agents, and each session's share of it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..events import Options
from ..state import State

if TYPE_CHECKING:
    from ..plans.models import Plan

RESERVE = 0.1
"""The part of each budget that only the final gate and the last audit may use."""

_FLAGS = {"tokens": "--max-tokens", "cost": "--max-cost", "seconds": "--max-time"}
_NOUNS = {"tokens": "tokens", "cost": "dollars", "seconds": "seconds"}


class OutOfBudgetError(Exception):
    """The run stops, with its progress kept. The message names the flag that gives it more."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """None is no limit."""

    tokens: float | None = None
    cost: float | None = None
    seconds: float | None = None


def with_budget(options: Options, plan: "Plan") -> Options:
    budget = {f"max_{kind}": value for kind, value in plan.budget or () if value is not None}
    return replace(options, **budget, **({"max_rounds": plan.task.max_rounds} if plan.task else {}))


def left(state: State, *, reserve: bool) -> Allowance:
    """Raises `OutOfBudgetError` if one is used up. With `reserve`, that may be spent too."""
    options, spending = state.options, state.spending.values()
    budgets = {"tokens": options.max_tokens, "cost": options.max_cost, "seconds": options.max_seconds}
    if not any(budgets.values()):
        return Allowance()
    spent = {
        "tokens": sum(one.input_tokens + one.output_tokens for one in spending),
        "cost": sum(one.cost or 0 for one in spending),
        "seconds": state.driven + time.time() - state.session_began,
    }
    rest = {}
    for kind, budget in budgets.items():
        if budget:
            rest[kind] = budget * (1 if reserve else 1 - RESERVE) - spent[kind]
            if rest[kind] <= 0:
                raise OutOfBudgetError(
                    f"its budget of {budget:,.12g} {_NOUNS[kind]} ran out; `mea resume {_FLAGS[kind]} N` raises it"
                )
    return Allowance(**rest)


def share(rest: Allowance, promised: list[Allowance], claimants: int) -> Allowance | None:
    """An equal part of what is not promised to sessions under way, or None if they have it all."""
    parts = {}
    for kind in ("tokens", "cost"):
        if (whole := getattr(rest, kind)) is not None:
            free = whole - sum(getattr(one, kind) for one in promised)
            if free <= whole / 100:
                return None
            parts[kind] = free / max(1, claimants)
    return Allowance(seconds=rest.seconds, **parts)
