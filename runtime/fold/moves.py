"""What the rules of the fold share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .. import events as e
from ..state import OPEN, Record, State

Rule = TypeVar("Rule", bound=Callable[[State, Any, float], None])

RULES: dict[type, Callable[[State, Any, float], None]] = {}


def rule(function: Rule) -> Rule:
    """Have a function fold the type of its `event`. It must check the whole move before it changes anything."""
    RULES[function.__annotations__["event"]] = function
    return function


class IllegalMoveError(Exception):
    """The event can't follow from the state, which is left as it was."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise IllegalMoveError(rule)


def final_checks(state: State) -> list[str]:
    """All that must hold on the final tree."""
    lasting = (key for record in state.with_status("verified") for key in record.lasting)
    return list(dict.fromkeys([*state.guards, *state.end_guards, *lasting]))


def require_evidence(state: State, checks: Iterable[str], tree: str | None) -> None:
    require(all(state.holds(key, tree) for key in checks), f"a check has no passing evidence on tree {tree}")


def record_of(state: State, contract: str, *statuses: e.Status) -> Record:
    require(contract in state.contracts, f"there is no contract {contract!r}")
    record = state.contracts[contract]
    require(record.status in statuses, f"contract {contract!r} is {record.status}")
    return record


def current(state: State, about: e.AttemptEvent | e.Landing | e.Eviction, *statuses: e.Status) -> Record:
    """The contract that a result is about, unless the result is late."""
    record = record_of(state, about.contract, *statuses)
    require(about.attempt == len(record.attempts), f"attempt {about.attempt} of {about.contract!r} is over")
    require(not isinstance(about, e.AttemptEvent) or about.goal == state.goal, "the goal has changed")
    return record


def move(state: State, record: Record, status: e.Status, reason: str | None = None) -> None:
    if group := record.terms.group:
        state.unverified[group] += (record.status == "verified") - (status == "verified")
    record.status, record.reason = status, reason
    if (task := state.task) and status not in OPEN:
        task.news.append(record.terms.id)
        if status == "verified":
            task.idle = 0


def fail(state: State, record: Record, failure: e.Failure, status: e.Status, at: float) -> None:
    record.attempts[-1].failure, record.attempts[-1].ended = failure, at
    move(state, record, status, failure.reason)
