"""The tables of a plan that are about agents."""

from typing import Annotated, Literal

from pydantic import Field

from .table import Table
from .values import Amount, Command, Count, Environment, Name, Seconds, Text, Url, VariableName

Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Mcp(Table):
    """An MCP server, which is started inside the agent's sandbox."""

    command: Text
    args: tuple[str, ...] = ()
    env: Environment = Field(default_factory=dict)


class Prices(Table):
    """Dollars for a million tokens."""

    input: Price
    output: Price
    cached: Price | None = None
    cache_write: Price | None = None


class Role(Table):
    agent: Name | None = None
    model: Name | None = None
    retry_model: Name | None = None
    effort: Name | None = None
    timeout: Seconds | None = None
    mcp: dict[str, Mcp] | None = None
    base_url: Url | None = None
    key_env: VariableName | None = None
    command: Command | None = None
    wire: Literal["anthropic", "chat", "responses"] | None = None
    prices: Prices | None = None


class Agents(Role):
    """Its own keys are for every role."""

    manager: Role | None = None
    executor: Role | None = None
    auditor: Role | None = None
    second_auditor: Role | None = None


class Budget(Table):
    tokens: Count | None = None
    cost: Amount | None = None
    seconds: Seconds | None = None
