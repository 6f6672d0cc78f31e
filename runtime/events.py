"""What the ledger records. These types are a stored format: a field may be added with a default, and never changed."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

Role = Literal["user", "manager", "executor", "auditor", "runtime"]
RunStatus = Literal["running", "waiting", "completed", "failed", "blocked", "stopped", "cancelled", "interrupted"]
Status = Literal[
    "pending", "running", "observed", "verified", "failed", "inconclusive", "stale", "blocked", "cancelled"
]
Verdict = Literal["pass", "fail", "inconclusive"]
Stage = Literal["start", "audit", "merge", "gate", "apply"]
Cause = Literal[
    "executor",
    "write_set",
    "audit",
    "inconclusive",
    "conflict",
    "evicted",
    "lost",
    "interrupted",
    "absent",
    "withdrawn",
    "amended",
]
"""Why an attempt did not land, or did not stay.

`evicted`: it stood on a landing that was taken out. `lost`: its worker or sandbox failed. `interrupted`: its driver
ended. `absent`: an inquiry found that an earlier attempt had no effect. `withdrawn`: the run's work was taken back.
`amended`: the task changed.
"""
Purpose = Literal["run", "apply", "undo"]


class Data(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class Options(Data, kw_only=True):
    """How a run was asked for."""

    jobs: int
    """0 follows the size of the cluster."""
    sandbox: str = "auto"
    snapshots: Literal["auto", "overlay", "copy"] = "auto"
    image: str | None = None
    ray: str | None = None
    apply: bool = True
    atomic: bool = False
    reuse: bool = True
    max_rounds: int = 25
    max_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None


class Survey(Data, kw_only=True):
    """What the import found beside the starting tree; the fields are those of `project.Scan`."""

    private: str
    built: list[str]
    outputs: list[str]
    dependencies: list[str]
    hidden: list[str]
    rules: Any


class Mandate(Data, kw_only=True):
    """What the Manager meant a contract for."""

    round: int
    serves: list[str] = []
    cites: list[str] = []
    repairs: str | None = None


class Terms(Data, kw_only=True):
    """A contract, and what the fold must know to hold it to its checks."""

    id: str
    spec: dict[str, Any]
    checks: list[str]
    """Keys of the checks that must pass on its branch."""
    once: list[str] = []
    """Those of them that need not hold at the end."""
    effect: Literal["reversible", "compensable", "irreversible"] | None = None
    """Set if it may act outside the project."""
    needs: list[str] = []
    """Contracts, or whole groups."""
    group: str | None = None
    item: str | None = None
    mandate: Mandate | None = None


class Execution(Data, kw_only=True):
    """One command in one sandbox."""

    node: str
    started: float
    finished: float
    ending: str
    exit_code: int | None = None
    log: str | None = None
    """The digest of its output, which is kept beside the chain so that it can be erased."""
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    refused: list[str] = []
    """Hosts that the gateway did not let it reach."""
    in_setup: bool = False
    """The setup failed, so the command itself never started. All else here is about the setup."""
    agent_ending: str | None = None
    reply: str | None = None
    """An agent's last words and its trajectory are logs too. They are claims, and no part of the state."""
    trajectory: str | None = None


class Ruling(Data, kw_only=True):
    criterion: str
    verdict: Literal["pass", "fail", "unknown"]
    evidence: str


class Judgement(Data, kw_only=True):
    """What an agent Auditor found."""

    rulings: list[Ruling]
    integrity: Literal["clean", "suspect", "violation"]
    findings: list[str] = []


class Requirement(Data, kw_only=True):
    id: str
    text: str
    weight: float = 1
    hard: bool = True
    throughout: bool = False
    since: int
    """Only contracts from this round on count for it."""
    refutation: str | None = None


class Spending(Data, kw_only=True):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    seconds: float = 0
    rate_limits: int = 0


class Landing(Data, kw_only=True):
    contract: str
    attempt: int
    tree: str
    """The head with this landing on it."""
    settled: bool = False
    """It came back with the user's folder, so it is part of the starting tree and can't be taken out."""


class Failure(Data, kw_only=True):
    cause: Cause
    reason: str
    check: str | None = None
    tree: str | None = None
    """With `check`, where its evidence is."""


class Event(Data, kw_only=True, tag_field="type"):
    role: ClassVar[Role] = "runtime"
    tree: str
    """The tree that the event saw or made."""


class Opened(Event, kw_only=True):
    role = "user"
    run_id: str
    project: str
    options: Options
    plan: dict[str, Any]
    """The plan, less its contracts."""
    survey: Survey
    sandbox: str
    environment: str
    surroundings: str = ""
    """A digest of the host folders that checks see."""
    guards: list[str] = []
    end_guards: list[str] = []
    commit: str | None = None
    """What the user's git had checked out."""


class Resumed(Event, kw_only=True):
    """A new driver takes the run over. What the last one left running is over."""

    role = "user"
    session: int
    purpose: Purpose = "run"
    branch: str | None = None
    """For `apply`: a git branch to write, in place of the folder."""
    options: Options
    environment: str
    surroundings: str = ""
    survey: Survey | None = None
    terms: list[Terms] = []
    """Contracts whose checks have other keys now, since what they see has changed."""
    guards: list[str] = []
    end_guards: list[str] = []
    retry: list[str] = []
    """Contracts that did not land, and get another turn."""
    repeat: list[str] = []
    """Those of them that the user wants run even if they have acted outside before."""


class Planned(Event, kw_only=True):
    role = "manager"
    contracts: list[Terms]


class AttemptEvent(Event, kw_only=True):
    contract: str
    attempt: int
    goal: int = 1


class Started(AttemptEvent, kw_only=True):
    inquiry: bool = False
    """Nothing is executed: the checks are asked whether an earlier attempt took effect."""
    approval: str | None = None
    """The question whose answer allows it."""


class Executed(AttemptEvent, kw_only=True):
    """The Executor's sandbox is dead. This changes no status."""

    role = "executor"
    execution: Execution
    captured: tuple[str, str] | None = None
    """What it was shown and what it left, so that a change that is refused can still be looked at."""
    reused: str | None = None
    """The earlier run whose result stands in for running the command."""


class Observed(AttemptEvent, kw_only=True):
    """The change is captured as the branch `tree`, and lies within the write set."""

    changed: list[str] = []
    dropped: list[str] = []
    diff: str


class Evidence(Event, kw_only=True):
    role = "auditor"
    check: str
    """A digest of the check's whole definition."""
    command: str
    stage: Stage
    verdict: Verdict
    detail: str = ""
    view: str
    """The tree as the check saw it: less for a hermetic contract, more for one that reads ignored files."""
    environment: str
    execution: Execution
    expires: float | None = None
    judgement: Judgement | None = None


class Expired(Event, kw_only=True):
    """Passes that no longer count, each as its check and tree."""

    evidence: list[tuple[str, str]]
    at: float


class Failed(AttemptEvent, kw_only=True):
    failure: Failure
    status: Literal["pending", "failed", "inconclusive"]


class Landed(Event, kw_only=True):
    onto: str
    landings: list[Landing]


class Eviction(Data, kw_only=True):
    contract: str
    attempt: int
    failure: Failure
    status: Literal["stale", "failed", "inconclusive", "cancelled"]


class Evicted(Event, kw_only=True):
    """Landings are taken out, and the others are laid again to give the head `tree`."""

    evictions: list[Eviction]
    kept: list[Landing]
    start: str | None = None
    """The user's folder, if the run takes it as its new starting tree."""
    edited: list[str] = []
    """What the user had changed there."""


class Skipped(Event, kw_only=True):
    """Contracts that will not run, each with the reason."""

    status: Literal["blocked", "cancelled"]
    reasons: dict[str, str] = field(default_factory=dict)


class Gated(Event, kw_only=True):
    """Every guard and every lasting check holds on the head."""

    landings: int = 0


class Applying(Event, kw_only=True):
    """The user's folder is about to go from `before` to `tree`. The journal will tell whether it did."""

    before: str
    journal: str
    undo: bool = False


class Applied(Event, kw_only=True):
    """The transaction has ended, with all its changes made or none."""

    journal: str
    made: bool = True


class Branched(Event, kw_only=True):
    name: str
    commit: str


class Asked(Event, kw_only=True):
    """The run needs a person."""

    question: str
    text: str
    choices: list[str] = []
    contract: str | None = None
    binding: str | None = None
    """For an approval: a digest of the contract's action, its target and its inputs."""


class Answered(Event, kw_only=True):
    role = "user"
    question: str
    text: str
    approved: bool = False
    expires: float | None = None


class Compensating(AttemptEvent, kw_only=True):
    pass


class Compensated(AttemptEvent, kw_only=True):
    role = "executor"
    execution: Execution


class Spent(Event, kw_only=True):
    by: Literal["manager", "executor", "auditor"]
    spending: Spending
    at: float


class Decided(Event, kw_only=True):
    """One round of the Manager. Its contracts and its question follow as events of their own."""

    role = "manager"
    round: int
    goal: int
    seen: int
    """How much of the task's news it was shown."""
    action: Literal["execute", "ask", "blocked", "done", "rejected"]
    note: str = ""
    requirements: list[Requirement] = []
    retire: list[str] = []
    drop: list[str] = []
    wake_after: list[str] = []
    execution: Execution | None = None


class Reviewed(Event, kw_only=True):
    """What the runtime made of the Manager's rounds: done is proved or refuted, or the task is stuck."""

    round: int
    check: str | None = None
    passed: bool = False
    refuted: dict[str, str] = field(default_factory=dict)
    missing: Requirement | None = None
    stuck: str | None = None


class Amended(Event, kw_only=True):
    role = "user"
    goal: int
    text: str


class Ended(Event, kw_only=True):
    status: RunStatus
    reason: str | None = None


AnyEvent = (
    Opened
    | Resumed
    | Planned
    | Started
    | Executed
    | Observed
    | Evidence
    | Failed
    | Landed
    | Evicted
    | Skipped
    | Gated
    | Expired
    | Applying
    | Applied
    | Branched
    | Asked
    | Answered
    | Compensating
    | Compensated
    | Spent
    | Decided
    | Reviewed
    | Amended
    | Ended
)


class Line(Data, kw_only=True):
    """An event as the ledger holds it."""

    id: str
    """A digest of the event, the session and the goal, so that one delivered twice counts once."""
    parent: str | None
    """The last event about the same contract, or else about the run."""
    role: Role
    at: float
    event: AnyEvent
