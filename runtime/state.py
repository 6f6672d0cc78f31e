"""The state of a run: all that its ledger adds up to."""

from typing import Literal, NamedTuple

from msgspec import field

from .events import (
    Answered,
    Applying,
    Asked,
    Branched,
    Data,
    Decided,
    Evidence,
    Execution,
    Failure,
    Landing,
    Opened,
    Options,
    Purpose,
    Requirement,
    RunStatus,
    Spending,
    Status,
    Survey,
    Terms,
)

OPEN: tuple[Status, ...] = ("pending", "running", "observed", "stale")
"""The statuses of a contract whose outcome is still to come."""


class Compensation(Data, kw_only=True):
    began: float
    execution: Execution | None = None
    """None while it runs, and for good if its driver died meanwhile."""

    @property
    def succeeded(self) -> bool:
        return self.execution is not None and self.execution.exit_code == 0


class Attempt(Data, kw_only=True):
    number: int
    base: str
    began: float
    goal: int = 1
    inquiry: bool = False
    approval: str | None = None
    execution: Execution | None = None
    captured: tuple[str, str] | None = None
    reused: str | None = None
    branch: str | None = None
    diff: str | None = None
    changed: list[str] = []
    dropped: list[str] = []
    landed: float | None = None
    left_behind: bool = False
    """It was taken out of the run, and what it wrote stays in the user's folder."""
    failure: Failure | None = None
    ended: float | None = None
    """When it failed."""
    compensations: list[Compensation] = []

    @property
    def may_have_run(self) -> bool:
        return not (self.inquiry or (self.execution and self.execution.in_setup))


class Effect(NamedTuple):
    attempt: Attempt
    known: bool
    """False if the attempt was cut short, so that it may or may not have acted."""


class Record(Data, kw_only=True):
    """Where one contract stands."""

    terms: Terms
    status: Status = "pending"
    reason: str | None = None
    attempts: list[Attempt] = []
    turn: int = 0
    """How many attempts it had before the user last gave it another turn."""
    forgiven: int = 0
    """How many it had before the user last said to run it again, whatever those did outside."""
    last_event: str | None = None

    def span(self, number: int | None = None) -> tuple[str, str] | None:
        """The trees before and after one attempt, or else the last whose change was captured."""
        attempts = (one for one in reversed(self.attempts) if number in (None, one.number))
        return next(filter(None, ((one.base, one.branch) if one.branch else one.captured for one in attempts)), None)

    def standing_effect(self) -> Effect | None:
        """What it may have done outside that no compensation has taken back, and no inquiry has ruled out."""
        executed = next((attempt for attempt in reversed(self.attempts[self.forgiven :]) if attempt.may_have_run), None)
        if executed is None or any(compensation.succeeded for compensation in executed.compensations):
            return None
        inquiries = self.attempts[executed.number :]
        if any(inquiry.failure and inquiry.failure.cause == "absent" for inquiry in inquiries):
            return None
        ran = executed.execution is not None and not (executed.failure and executed.failure.cause == "lost")
        return Effect(executed, ran or any(inquiry.landed for inquiry in inquiries))

    @property
    def is_left_behind(self) -> bool:
        """Whether running it again would do its work twice, or write over what the user has made of it."""
        return any(attempt.left_behind and not attempt.compensations for attempt in self.attempts[self.forgiven :])

    @property
    def lasting(self) -> list[str]:
        return [key for key in self.terms.checks if key not in self.terms.once]


class Question(Data, kw_only=True):
    asked: Asked
    at: float
    answer: Answered | None = None
    withdrawn: bool = False


class Recovery(Data, kw_only=True):
    """A resume after a driver died or was cancelled."""

    at: float
    contracts: list[str]
    """Those whose Executor it cut short."""
    seconds: float
    """How long they had run by the last event."""


class Task(Data, kw_only=True):
    """The Manager's side of a run."""

    requirements: dict[str, Requirement] = field(default_factory=dict)
    rounds: list[Decided] = []
    amendments: list[str] = []
    planned_for: int = 0
    """The version of the goal that the requirements were last stated for."""
    news: list[str] = []
    """Contracts as they ended, and '' for anything else that the Manager must hear of."""
    seen: int = 0
    dropped: list[str] = []
    rejection: str | None = None
    idle: int = 0
    """Rounds since anything landed or the user spoke."""
    verdict: Literal["done", "blocked"] | None = None
    reason: str = ""
    audit: str | None = None
    """The key of the last audit, once it has passed."""


class State(Data, kw_only=True):
    opened: Opened
    began: float
    updated: float
    session_began: float
    driven: float = 0
    """Seconds that earlier sessions took."""
    options: Options
    survey: Survey
    environment: str
    surroundings: str
    guards: list[str]
    end_guards: list[str]
    start: str
    head: str
    delivered: str
    """The tree that the user's folder has had all changes up to. What is left to apply leads from it to the head."""
    purpose: Purpose = "run"
    branch: str | None = None
    status: RunStatus = "running"
    reason: str | None = None
    ended: float | None = None
    session: int = 1
    goal: int = 1
    contracts: dict[str, Record] = field(default_factory=dict)
    unverified: dict[str, int] = field(default_factory=dict)
    """For each group, how many of its contracts are not verified."""
    evidence: dict[str, list[Evidence]] = field(default_factory=dict)
    proved: dict[str, int] = field(default_factory=dict)
    """For each check and tree, which of its evidence is a pass that still counts."""
    landings: list[Landing] = []
    progress: list[tuple[float, int]] = []
    """How many contracts were verified, each time that changed."""
    gated: str | None = None
    applying: Applying | None = None
    applies: list[Applying] = []
    """The transactions that stand in the user's folder."""
    delivered_landings: list[Landing] = []
    undone: bool = False
    adopting: bool = False
    """A session has read the user's folder to go on from it, and the landings are yet to be laid on it."""
    branched: Branched | None = None
    questions: dict[str, Question] = field(default_factory=dict)
    recoveries: list[Recovery] = []
    task: Task | None = None
    spending: dict[str, Spending] = field(default_factory=dict)
    edited: list[str] = []
    """What the user changed in the folder before the run last went on from it."""
    edited_at: float = 0
    last_event: str | None = None

    def evidence_for(self, check: str, tree: str | None) -> list[Evidence]:
        return self.evidence.get(f"{check}@{tree}", [])

    def holds(self, check: str, tree: str | None) -> bool:
        return f"{check}@{tree}" in self.proved

    def proof(self, check: str, tree: str | None) -> Evidence | None:
        position = self.proved.get(key := f"{check}@{tree}")
        return None if position is None else self.evidence[key][position]

    def lapsed(self, now: float) -> list[Evidence]:
        """Passes that still count, though their time is up."""
        passes = (self.evidence[key][position] for key, position in self.proved.items())
        return [evidence for evidence in passes if evidence.expires is not None and evidence.expires <= now]

    @property
    def applied(self) -> bool:
        return bool(self.applies) and self.delivered == self.head

    @property
    def managed(self) -> set[str]:
        """The contracts that the Manager wrote."""
        return {name for name, record in self.contracts.items() if record.terms.mandate}

    def open_questions(self) -> list[Asked]:
        unanswered = (
            question.asked for question in self.questions.values() if not (question.answer or question.withdrawn)
        )
        return [asked for asked in unanswered if not asked.contract or self.contracts[asked.contract].status in OPEN]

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
