"""What a plan says. Validating a Plan merges its defaults into each contract and checks the whole."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from . import rules
from .agents import Agents, Budget
from .table import Table
from .values import (
    Amount,
    Command,
    Count,
    Each,
    Environment,
    Folders,
    Header,
    Hosts,
    Id,
    Ids,
    Mounts,
    Name,
    Names,
    Patterns,
    PatternsWithContents,
    Prefix,
    Resources,
    Seconds,
    Size,
    SmallSize,
    Text,
    Texts,
    Url,
    VariableName,
    VariableNames,
    as_list,
)

MAX_CONTRACTS = 200_000
MAX_WRITTEN_OUT = 256 * 2**20
"""How many characters a plan may grow by, through its defaults or through `each`."""
TOO_LARGE = (
    f"written out for each contract, it takes the plan over the limit of {MAX_WRITTEN_OUT >> 20} MiB; "
    "shorten its lists and texts, or split the plan"
)
STORED = "stored"
"""The context in which a plan from a ledger is read: it was checked then, and its contracts are kept apart."""


class Limited(Table):
    """What a command may use. None leaves it to the contract, and then to the sandbox."""

    memory: Size | None = None
    processes: Count | None = None
    disk: Size | None = None
    output: SmallSize | None = None
    cpus: Amount | None = None


class Check(Limited):
    """A command that the Auditor runs."""

    run: Command
    timeout: Seconds = 300
    once: bool = False
    scratch: bool = False
    network: Hosts = ()
    expires: Seconds | None = None


class Guard(Check):
    """A check of the whole plan: it must pass on every tree that lands, or with `when="end"` on the last."""

    when: Literal["always", "end"] = "always"


def _as_tables(value: Any) -> Any:
    """A bare command is short for a table with `run`."""
    tables = as_list(value)
    if not isinstance(tables, list | tuple):
        return tables
    return [{"run": table} if isinstance(table, str) else _as_dict(table) for table in tables]


def _as_dict(table: Any) -> Any:
    return {key: getattr(table, key) for key in table.model_fields_set} if isinstance(table, Table) else table


class Setup(Limited):
    """Builds dependencies once, for every role and node."""

    run: Command
    inputs: Patterns = ()
    outputs: Folders
    network: Hosts = ()
    env: Environment = Field(default_factory=dict)
    timeout: Seconds = 1800

    @field_validator("outputs")
    @classmethod
    def _outermost(cls, outputs: tuple[str, ...]) -> tuple[str, ...]:
        if not outputs:
            raise ValueError('name the folders that it builds, such as ["node_modules"]')
        named = set(outputs)
        return tuple(path for path in outputs if named.isdisjoint(map(str, PurePosixPath(path).parents)))


class Secret(Table):
    """What a name in `secrets` is for: one HTTP API, or with `plain` a variable that commands can read."""

    upstream: Url | None = None
    header: Header | None = None
    prefix: Prefix | None = None
    base_url: VariableName | None = None
    plain: bool = False


class Contract(Limited):
    """One bounded piece of work. What `[defaults]` may still supply is required only once it is part of a Plan."""

    id: Id
    run: Command | None = None
    goal: Text | None = None
    agent: Name | None = None
    model: Name | None = None
    writes: Patterns = ()
    reads: Patterns = ()
    shared: Patterns = ()
    needs: Ids = ()
    checks: Annotated[tuple[Check, ...], Field(fail_fast=True), BeforeValidator(_as_tables)] = ()
    criteria: Texts = ()
    review: Literal["second", "person"] | None = None
    each: Each = None
    exclude: PatternsWithContents = ()
    attempts: Count | None = None
    timeout: Seconds = 1800
    resources: Resources = Field(default_factory=dict)
    locks: Names = ()
    mounts: Mounts = ()
    env: Environment = Field(default_factory=dict)
    secrets: VariableNames = ()
    network: Hosts = ()
    idempotent: bool = False
    effect: Literal["reversible", "compensable", "irreversible"] | None = None
    compensate: Command | None = None
    image: Name | None = None
    hermetic: bool = False

    @property
    def acts_outside(self) -> bool:
        """Whether running it may change something that is not in the project."""
        return bool(self.compensate or self.effect == "irreversible" or (self.run and self.network))

    @property
    def tries(self) -> int:
        """How many attempts it gets."""
        return self.attempts or (1 if self.goal is None else 3)

    def as_text(self) -> str:
        """About as long as each copy of it is in a ledger."""
        return repr(self.model_dump(exclude_unset=True, exclude={"each", "exclude"}))


class Task(Table):
    """A request for a Manager to turn into contracts."""

    text: Text
    agent: Name | None = None
    model: Name | None = None
    max_rounds: Count = 25
    defaults: Contract | None = None
    """The plan's `[defaults]`, kept for the contracts to come."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"text": data} if isinstance(data, str) else data


class Plan(Table):
    """Contracts and the rules over all of them. `defaults` is accepted as a key, and merged into the contracts."""

    guards: Annotated[tuple[Guard, ...], Field(fail_fast=True), BeforeValidator(_as_tables)] = ()
    protect: PatternsWithContents = ()
    setup: Setup | None = None
    task: Task | None = None
    agents: Agents | None = None
    budget: Budget | None = None
    secret: dict[VariableName, Secret] = Field(default_factory=dict)
    # Validated as a contract, so that a mistake in it is reported there. It is not dumped: the contracts hold it all.
    defaults: Contract | None = Field(default=None, exclude=True, repr=False)
    contracts: tuple[Contract, ...] = Field(default=(), validation_alias=AliasChoices("contract", "contracts"))

    @classmethod
    def _keys(cls) -> Mapping[str, object]:
        return {"contract": None, **cls.model_fields}

    @property
    def demands(self) -> tuple[Contract, ...]:
        """All that may ask something of the host: the contracts, and the defaults for a Manager's."""
        return (*self.contracts, self.task.defaults) if self.task and self.task.defaults else self.contracts

    @field_validator("defaults", mode="before")
    @classmethod
    def _name_defaults(cls, defaults: Any) -> Any:
        if not isinstance(defaults, Mapping):
            return defaults
        if "id" in defaults:
            raise ValueError("'id' can't have a default; give each contract its own")
        return {**defaults, "id": "defaults"}

    @field_validator("contracts", mode="before")
    @classmethod
    def _list_contracts(cls, contracts: Any) -> Any:
        contracts = [contracts] if isinstance(contracts, Contract) else as_list(contracts)
        if isinstance(contracts, list | tuple) and len(contracts) > MAX_CONTRACTS:
            raise ValueError(f"{len(contracts):,} contracts are over the limit of {MAX_CONTRACTS:,}; split the plan")
        return contracts

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        if self.defaults is not None:
            defaults = _as_dict(self.defaults)
            if len(self.defaults.as_text()) * len(self.contracts) > MAX_WRITTEN_OUT:
                raise ValueError(f"[defaults]: {TOO_LARGE}")
            merged = tuple(_with_defaults(contract, defaults) for contract in self.contracts)
            # Frozen to its users, but not yet theirs.
            object.__setattr__(self, "contracts", merged)
            if self.task:
                object.__setattr__(self, "task", self.task.model_copy(update={"defaults": self.defaults}))
            object.__setattr__(self, "defaults", None)
        if info.context != STORED:
            rules.check_plan(self)
        return self


def _with_defaults(contract: Contract, defaults: Mapping[str, Any]) -> Contract:
    own = set(contract.model_fields_set)
    # One plan may hold both kinds of contract, so defaults for the other kind are passed over.
    if own & {"run", "goal"}:
        own |= {"run", "goal"}
    update = {key: value for key, value in defaults.items() if key not in own}
    if "needs" in update:
        update["needs"] = tuple(need for need in update["needs"] if need != contract.id)
    if contract.each is None and "each" not in update:
        update.pop("exclude", None)
    return contract.model_copy(update=update)
