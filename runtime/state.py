"""The state of a run: all that its ledger adds up to."""

from msgspec import field

from .events import Applied, Data, Evidence, Execution, Failure, Landing, Opened, RunStatus, Status, Terms

OPEN: tuple[Status, ...] = ("pending", "running", "observed", "stale")
"""The statuses of a contract whose outcome is still to come."""


class Attempt(Data, kw_only=True):
    number: int
    base: str
    began: float
    execution: Execution | None = None
    captured: tuple[str, str] | None = None
    branch: str | None = None
    diff: str | None = None
    changed: list[str] = []
    dropped: list[str] = []
    landed: float | None = None
    failure: Failure | None = None


class Record(Data, kw_only=True):
    """Where one contract stands."""

    terms: Terms
    status: Status = "pending"
    reason: str | None = None
    attempts: list[Attempt] = []
    last_event: str | None = None

    @property
    def lasting(self) -> list[str]:
        return [key for key in self.terms.checks if key not in self.terms.once]


class State(Data, kw_only=True):
    opened: Opened
    began: float
    head: str
    status: RunStatus = "running"
    reason: str | None = None
    ended: float | None = None
    session: int = 1
    goal: int = 1
    contracts: dict[str, Record] = field(default_factory=dict)
    unverified: dict[str, int] = field(default_factory=dict)
    """For each group, how many of its contracts are not verified."""
    evidence: dict[str, list[Evidence]] = field(default_factory=dict)
    landings: list[Landing] = []
    gated: str | None = None
    applied: Applied | None = None
    last_event: str | None = None

    def evidence_for(self, check: str, tree: str | None) -> list[Evidence]:
        return self.evidence.get(f"{check}@{tree}", [])

    def holds(self, check: str, tree: str | None) -> bool:
        return any(evidence.verdict == "pass" for evidence in self.evidence_for(check, tree))

    def execution_at_fault(self, attempt: Attempt) -> Execution | None:
        """The command whose output explains a failed attempt."""
        failure = attempt.failure
        if failure and failure.check and (evidence := self.evidence_for(failure.check, failure.tree)):
            return evidence[-1].execution
        return attempt.execution if failure and failure.cause == "executor" else None

    def is_met(self, need: str) -> bool:
        if need in self.contracts:
            return self.contracts[need].status == "verified"
        return self.unverified.get(need) == 0

    def with_status(self, *statuses: Status) -> list[Record]:
        return [record for record in self.contracts.values() if record.status in statuses]
