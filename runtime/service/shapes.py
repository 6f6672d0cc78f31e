"""What the service answers, beside the report. They are plain dicts, since a large run has tens of thousands."""

from typing import Any, Literal

from typing_extensions import TypedDict

from ..events import RunStatus, Status
from ..reports.summaries import Summary


class Problem(TypedDict):
    error: str


class Run(Summary):
    queued: bool
    error: str | None


class Page(TypedDict):
    runs: list[Run]
    next: str | None


class Unstarted(TypedDict):
    """The report of a run that waits for its turn, or that could not start."""

    run_id: str
    status: RunStatus
    queued: bool
    reason: str | None
    applied: bool
    project: str
    contracts: list[Any]


class BatchEntry(TypedDict):
    id: str
    run_id: str | None
    error: str | None


class Batch(TypedDict):
    jobs: list[BatchEntry]


class Row(TypedDict):
    id: str
    group: str | None
    status: Status
    reason: str | None
    attempts: int
    seconds: float | None


class Span(TypedDict):
    """A stretch of the timeline. `contract` is a position in the run's list, and `end` is null while it lasts."""

    kind: Literal["manage", "execute", "audit", "merge", "gate"]
    start: float
    end: float | None
    failed: bool
    node: str | None
    contract: int | None
    label: str | None


class Overview(TypedDict):
    """All that the dashboard shows of a run at first. `report` lacks its contracts, which `rows` stand for."""

    run: Run
    seq: int
    now: float
    actions: list[str]
    report: dict[str, Any] | None
    rows: list[Row]
    spans: list[Span]


class Wait(TypedDict):
    on: int
    kind: str
    reason: str


class Graph(TypedDict):
    """Contracts are named by their position in the run's list."""

    waits: list[list[Wait]]
    critical_path: list[int]


class Detail(TypedDict):
    position: int
    spec: dict[str, Any]
    report: dict[str, Any]


class Diff(TypedDict):
    changed: list[str]
    patch: str
    cut: bool


class Log(TypedDict):
    text: str


class About(TypedDict):
    projects: list[str]
    agents: list[str]
    runs_at_once: int
