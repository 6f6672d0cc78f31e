"""The shape of a report."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..events import Cause, RunStatus, Stage, Status, Verdict


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _Ran(_Model):
    """One command in one sandbox. Times are Unix seconds."""

    node: str | None = None
    started: float
    finished: float | None = None
    ending: str | None = None
    exit_code: int | None = None
    log: str | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    refused: list[str] = []
    """Hosts that it was not allowed to reach."""
    agent_ending: str | None = None
    reply: str | None = None
    trajectory: str | None = None
    """Like `log`, these two name a log: an agent's last words, and its events as JSON Lines."""


class RulingReport(_Model):
    criterion: str
    verdict: str
    evidence: str


class EvidenceReport(_Ran):
    command: str
    verdict: Verdict
    detail: str
    stage: Stage
    tree: str
    environment: str
    expires: float | None
    integrity: str | None = None
    rulings: list[RulingReport] = []
    """From an agent Auditor."""


class AttemptReport(_Ran):
    """What it has of `_Ran` is about the Executor."""

    number: int
    inquiry: bool
    """Nothing ran: its checks were asked whether an earlier attempt took effect."""
    reused: str | None
    """Nothing ran: it has the result of this earlier run."""
    landed: float | None
    base: str
    branch: str | None
    changed: list[str]
    dropped: list[str]
    """Ignored paths that it wrote, which never land."""
    cause: Cause | None
    reason: str | None
    evidence: list[EvidenceReport]
    """Its audit, and the check that turned it away later, if one did."""


class ContractReport(_Model):
    id: str
    group: str | None
    status: Status
    reason: str | None
    output: str | None
    """The last lines from the command at fault."""
    needs: list[str]
    changed: list[str]
    """What landed."""
    evidence: list[EvidenceReport]
    """Its checks on the final tree."""
    attempts: list[AttemptReport]


class EffectReport(_Model):
    """A contract that may have acted outside the project."""

    contract: str
    kind: str
    executions: int
    outcome: Literal["stands", "unknown", "absent", "compensated", "compensation failed", "compensation unknown"]
    compensations: list[_Ran]


class QuestionReport(_Model):
    id: str
    text: str
    choices: list[str]
    contract: str | None
    asked: float
    open: bool
    answer: str | None
    expires: float | None


class RecoveryReport(_Model):
    """A resume, and the work that was lost before it."""

    at: float
    contracts: list[str]
    seconds: float


class RequirementReport(_Model):
    id: str
    text: str
    weight: float
    hard: bool
    status: str
    contracts: list[str]
    evidence: list[EvidenceReport]


class KnownReport(_Model):
    """A fact or an artifact. Its source is a contract, or `user-asserted`."""

    id: str
    text: str
    status: str
    source: str


class CostReport(_Model):
    calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    """Dollars, where the agent or the plan's prices give them."""
    seconds: float
    rate_limits: int


class Report(_Model):
    run_id: str
    status: RunStatus
    reason: str | None
    applied: bool
    sandbox: str
    project: str
    started: float
    finished: float | None
    start_tree: str
    tree: str
    """The head: the starting tree with all that has landed."""
    guards: list[EvidenceReport]
    flaky: list[str]
    """Checks that both passed and failed on one tree."""
    progress: list[tuple[float, int]]
    """Times, and how many contracts were verified from then on. It falls when a landing is taken out."""
    reruns: dict[Cause, int]
    effects: list[EffectReport]
    questions: list[QuestionReport]
    recoveries: list[RecoveryReport]
    branch: str | None
    """The git branch that holds the result, if one was asked for."""
    cost: dict[str, CostReport]
    task: str | None = None
    amendments: list[str] = []
    rounds: int = 0
    reply: str | None = None
    requirements: list[RequirementReport] = []
    facts: list[KnownReport] = []
    artifacts: list[KnownReport] = []
    contracts: list[ContractReport]

    def contract(self, contract_id: str) -> ContractReport:
        return {contract.id: contract for contract in self.contracts}[contract_id]
