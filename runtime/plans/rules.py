"""Rules that span several keys or contracts. Each raises ValueError with the place and the remedy."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ...scheduler.order import CycleError, stable_order
from ...scheduler.paths import PathSet, escape, literal_start
from ..secrets import WELL_KNOWN
from .placeholders import PLACEHOLDER
from .values import shown

if TYPE_CHECKING:
    from .models import Check, Contract, Plan

# Words from other tools that are spelled nothing like ours.
_SYNONYMS = {
    "name": "id",
    "cmd": "run",
    "command": "run",
    "prompt": "goal",
    "depends_on": "needs",
    "deps": "needs",
    "after": "needs",
    "retries": "attempts",
    "inputs": "reads",
    "outputs": "writes",
    "tasks": "contract",
    "jobs": "contract",
}
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*+"?|\\.|<<.*""", re.DOTALL)
_GIT_DIFF = r"git diff(?: HEAD| --cached| --staged| --diff-filter=\w+| -z)*"
_CHANGED_FILES = re.compile(
    rf"{_GIT_DIFF} --check(?: HEAD)?\Z|{_GIT_DIFF} --name-only(?: HEAD| -[^|;&]*)? *\| *xargs|pre-commit run\Z"
)
"""Commands that do nothing but look at what differs from the last commit."""


def nearest(word: str, known: Collection[str]) -> str | None:
    from difflib import get_close_matches

    # Capped, so that a typo in a huge plan is still refused quickly.
    spellings = {name[:200].lower(): name for name in list(known)[:2000]}
    return next((spellings[name] for name in get_close_matches(word[:200].lower(), spellings, n=1)), None)


def known_keys(table: Mapping[Any, Any], keys: Collection[str]) -> dict[str, Any]:
    """The table without its nulls, which mean "not given". An unknown key is refused."""
    for key in table:
        if key not in keys:
            raise ValueError(f"unknown key {shown(key)}; {_hint(str(key).lower(), keys)}")
    if "contract" in table and "contracts" in table:
        raise ValueError("both 'contract' and 'contracts' are given; put all contracts under 'contract'")
    return {key: value for key, value in table.items() if value is not None}


def _hint(key: str, keys: Collection[str]) -> str:
    if key in ("guards", "protect"):
        if key not in keys:
            return "it belongs to the whole plan, so move it to the top of the file, above the first [table]"
    elif _SYNONYMS.get(key) in keys:
        return f"did you mean {_SYNONYMS[key]!r}?"
    near = nearest(key, keys)
    return f"did you mean {near!r}?" if near else f"the keys here are {', '.join(keys)}"


def check_plan(plan: "Plan") -> None:
    if not (plan.contracts or plan.task):
        raise ValueError(
            "the plan has no contracts; add a [[contract]] with an id, a run or goal, and checks, or give a task"
        )
    if plan.task and (defaults := plan.task.defaults):
        if own := defaults.model_fields_set & {"run", "goal", "each", "needs", "shared"}:
            raise ValueError(f"[defaults]: {min(own)!r} is for the Manager to say in a plan with a task; remove it")
        if problem := _effect(defaults) or _undefined_secret(defaults, plan):
            raise ValueError(f"[defaults]{problem}")
    for number, guard in enumerate(plan.guards, 1):
        if guard.once:
            raise ValueError(f"guard {number}, key 'once': a guard can't be 'once'; make it a check of one contract")
        if problem := _pasted_space(guard.run) or _blind(guard):
            raise ValueError(f"guard {number}{problem}")
    protect = PathSet(plan.protect)
    for contract in plan.contracts:
        if problem := problem_with(contract, plan, protect):
            raise ValueError(f"contract {shown(contract.id)}{problem}")
    for name, secret in plan.secret.items():
        if secret.plain and secret.model_fields_set != {"plain"}:
            raise ValueError(f"secret {shown(name)}: a plain one is sent nowhere; remove 'plain' or the other keys")
        if not (secret.plain or secret.upstream or name in WELL_KNOWN):
            raise ValueError(f"secret {shown(name)}: add 'upstream' (its API's URL) or 'plain = true'")
    _check_needs(plan.contracts)


def problem_with(contract: "Contract", plan: "Plan", protect: PathSet) -> str | None:
    """As the end of a sentence about the contract."""
    problem = _incomplete(contract) or _stray_placeholder(contract) or forbidden_write(contract, protect)
    commands = (contract.run, contract.compensate, *(check.run for check in contract.checks))
    problem = problem or _pasted_space(*filter(None, commands)) or _blind(*contract.checks)
    return problem or _effect(contract) or _undefined_secret(contract, plan)


def _pasted_space(*commands: str) -> str | None:
    """Web pages hold these. To a shell one is part of a word, which would make `test -f name` always pass."""
    for command in commands:
        if "\xa0" in command and "\xa0" in _QUOTED.sub("", command):
            return f": {shown(command)} holds a no-break space; type a plain one, or put it in quotes"
    return None


def _blind(*checks: "Check") -> str | None:
    """Such a check would pass whatever the work is."""
    for check in checks:
        if found := _CHANGED_FILES.match(check.run.strip()):
            return (
                f": {shown(found[0])} would see no change, since a check runs on a clean checkout of the result; "
                "give it files, with {item} or `git ls-files`, or use a plain `git diff` at the end of 'run'"
            )
    return None


def _effect(contract: "Contract") -> str | None:
    if contract.effect == "compensable" and not contract.compensate:
        return ": its effect is compensable, but nothing undoes it; add 'compensate' (a command)"
    if contract.compensate and contract.effect not in (None, "compensable"):
        return f", key 'compensate': an effect that is {contract.effect} has none; remove it or 'effect'"
    return None


def _undefined_secret(contract: "Contract", plan: "Plan") -> str | None:
    for name in contract.secrets:
        if name not in plan.secret and name not in WELL_KNOWN:
            return (
                f", key 'secrets': mea doesn't know what {name} is for; add a table [secret.{name}] with 'upstream' "
                "(its API's URL), or with 'plain = true' to let commands read it"
            )
    return None


def _incomplete(contract: "Contract") -> str | None:
    if contract.run is None and contract.goal is None:
        return ": it has nothing to do; add 'run' (a shell command) or 'goal' (a task for an agent)"
    if contract.run is not None and contract.goal is not None:
        return ": it has both 'run' and 'goal'; keep one"
    if not contract.checks and not contract.criteria:
        return ": it has no checks, so nothing could verify it; add 'checks' (commands) or 'criteria' (statements)"
    if contract.exclude and contract.each is None:
        return ", key 'exclude': it only takes items out of 'each'; add 'each' or remove it"
    return None


def _stray_placeholder(contract: "Contract") -> str | None:
    if contract.each is None:
        for key in ("writes", "reads", "shared"):
            for pattern in getattr(contract, key):
                if found := PLACEHOLDER.search(pattern):
                    return f", key {key!r}: {found[0]} is filled in only with 'each'; add 'each' or name the path"
    return None


def forbidden_write(contract: "Contract", protect: PathSet) -> str | None:
    """Names a write pattern that `protect` leaves no room for, as the end of a sentence about the contract."""
    for key in ("writes", "shared") if protect else ():
        for pattern in getattr(contract, key):
            if PLACEHOLDER.search(pattern):
                continue
            start = literal_start(pattern)
            plain = escape(start) == pattern
            if pattern in protect.patterns or protect.covers_all(start) or (plain and protect.covers(start)):
                return f", key {key!r}: 'protect' forbids all of {shown(pattern)}; remove it from one of the two"
    return None


def _check_needs(contracts: tuple["Contract", ...]) -> None:
    numbers: dict[str, int] = {}
    for number, contract in enumerate(contracts):
        if (first := numbers.setdefault(contract.id, number)) != number:
            raise ValueError(
                f"contract {shown(contract.id)}, key 'id': duplicate id, used by contracts {first + 1} and "
                f"{number + 1}; rename one"
            )
    for contract in contracts:
        for need in contract.needs:
            if need not in numbers:
                near = nearest(need, numbers)
                hint = f"did you mean {shown(near)}?" if near else "add that contract or remove the need"
                raise ValueError(f"contract {shown(contract.id)}, key 'needs': unknown id {shown(need)}; {hint}")
    try:
        stable_order([contract.id for contract in contracts], [contract.needs for contract in contracts])
    except CycleError as error:
        raise ValueError(f"contract {shown(error.ids[0])}, key 'needs': {error}; remove one of these needs") from None
