"""Which agent plays a role, and how: the contract's choice, then the role's table, then the one for all roles."""

from collections.abc import Iterator
from typing import Any, Literal

from ...adapters.protocol import McpServer, Prices, Settings
from ..errors import MeaError
from ..plans.models import Contract, Plan

Part = Literal["manager", "executor", "auditor", "second_auditor"]

_SECONDS = 300
OF_ONE_AGENT = ("model", "retry_model", "effort", "command", "wire", "prices", "base_url", "key_env")
_OF_ONE_MODEL = ("prices",)


def _table(plan: Plan, part: Part, contract: Contract | None) -> dict[str, Any]:
    """A later table that names another agent, or another model, drops what belonged to the earlier one."""
    agents, task = plan.agents, plan.task
    own = {"agent": contract.agent, "model": contract.model} if contract else {}
    roles = ("auditor", part) if part == "second_auditor" else (part,)
    tables = [
        dict(agents or ()),
        {"agent": task.agent, "model": task.model} if task else {},
        *(dict(getattr(agents, role, None) or ()) for role in roles),
    ]
    # A contract's agent audits it only if the plan names no other.
    tables = [*tables, own] if part == "executor" or not any(table.get("agent") for table in tables) else tables
    merged: dict[str, Any] = {}
    for table in tables:
        given = {key: value for key, value in table.items() if value is not None}
        for key, belongings in (("agent", OF_ONE_AGENT), ("model", _OF_ONE_MODEL)):
            if key in given and merged.get(key, given[key]) != given[key]:
                merged = {name: value for name, value in merged.items() if name not in belongings}
        merged |= given
    return merged


def settings_for(plan: Plan, part: Part, contract: Contract | None = None, *, retry: bool = False) -> Settings:
    table = _table(plan, part, contract)
    if "agent" not in table:
        whom = f"The {part.replace('_', ' ')}" + (f" of contract {contract.id!r}" if contract else "")
        raise MeaError(f"{whom} has no agent. Name one with `--agent`, or with `agent` in the plan's [agents].")
    servers = (McpServer(name, one.command, one.args, one.env) for name, one in table.get("mcp", {}).items())
    return Settings(
        table["agent"],
        table.get("retry_model") if retry and "retry_model" in table else table.get("model"),
        mcp=tuple(servers),
        prices=Prices(**dict(table["prices"])) if "prices" in table else None,
        **{key: table.get(key) for key in ("effort", "base_url", "key_env", "command", "wire")},
    )


def timeout_for(plan: Plan, part: Part, contract: Contract | None = None) -> float:
    chosen = _table(plan, part, contract).get("timeout")
    if part == "executor" and contract:
        return chosen if chosen and "timeout" not in contract.model_fields_set else contract.timeout
    return chosen or _SECONDS


def in_use(plan: Plan) -> Iterator[Settings]:
    """The settings of every role that the plan may call on."""
    if plan.task:
        yield from (settings_for(plan, part, plan.task.defaults) for part in ("executor", "auditor", "second_auditor"))
        yield settings_for(plan, "manager")
    for contract in plan.contracts:
        if contract.goal:
            yield settings_for(plan, "executor", contract)
        if contract.criteria:
            yield settings_for(plan, "auditor", contract)
        if contract.review == "second":
            yield settings_for(plan, "second_auditor", contract)
