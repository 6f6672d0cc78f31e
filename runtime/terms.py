"""Contracts on their way into the ledger, and out of it again."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from .context import Rules
from .events import Terms
from .plans.expand import Item
from .plans.file import stored_plan
from .plans.models import Contract, Plan
from .state import State


def for_storing(plan: Plan) -> dict:
    return plan.model_dump(mode="json", exclude_defaults=True, exclude={"contracts"})


def restored_plan(state: State) -> tuple[Plan, list[Item]]:
    """The plan with its contracts as they were expanded. They were checked as a whole when the run began."""
    members: defaultdict[str, list[str]] = defaultdict(list)
    for name, record in state.contracts.items():
        members[record.terms.group or name].append(name)
    expanded: dict[tuple[str, ...], tuple[str, ...]] = {}
    items = []
    for name, record in state.contracts.items():
        terms = record.terms
        contract = Contract.model_validate({**terms.spec, "id": "contract"})
        if (needs := tuple(terms.needs)) not in expanded:
            expanded[needs] = tuple(member for need in needs for member in members.get(need) or [need])
        items.append(Item(contract.model_copy(update={"id": name, "needs": expanded[needs]}), terms.group, terms.item))
    plan = stored_plan(state.opened.plan)
    return plan.model_copy(update={"contracts": tuple(item.contract for item in items)}), items


def terms_for(items: Sequence[Item], rules: Rules) -> list[Terms]:
    """Needs are recorded by group, or one `each` that needs another would take room for every pair."""
    groups = {item.contract.id: item.group for item in items if item.group}
    sizes = Counter(groups.values())
    short: dict[int, list[str]] = {}
    terms = []
    for item in items:
        contract = item.contract
        if id(contract.needs) not in short:
            named = Counter(groups.get(need) for need in set(contract.needs))
            whole = {
                need: group for need in contract.needs if (group := groups.get(need)) and named[group] == sizes[group]
            }
            short[id(contract.needs)] = list(dict.fromkeys(whole.get(need, need) for need in contract.needs))
        terms.append(
            Terms(
                id=contract.id,
                spec=contract.model_dump(mode="json", exclude_unset=True, exclude={"id", "needs"}),
                effect=contract.effect
                or ("compensable" if contract.compensate else "reversible" if contract.acts_outside else None),
                needs=short[id(contract.needs)],
                group=item.group,
                item=item.item,
                **_keys(rules, contract.id),
            )
        )
    return terms


def rekeyed(state: State, rules: Rules) -> list[Terms]:
    """The terms of the contracts whose checks no longer have the keys that the ledger knows them by."""
    changed = [
        name
        for name, record in state.contracts.items()
        if record.terms.checks != [check.key for check in rules.checks_of[name]]
    ]
    return [replace(state.contracts[name].terms, **_keys(rules, name)) for name in changed]


def _keys(rules: Rules, name: str) -> dict[str, Any]:
    checks = rules.checks_of[name]
    lasting = {check.key for check in checks if not check.check.once}
    return {
        "checks": [check.key for check in checks],
        "once": [check.key for check in checks if check.key not in lasting],
    }
