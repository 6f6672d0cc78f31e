"""Who waits for whom, as a graph whose size follows the number of declared paths.

A job waits for every earlier job that conflicts with it. An edge for each such pair would be quadratic, so jobs wait
on gates instead. A gate opens once all the jobs that have joined a line so far have ended, and each gate of a line
builds on the one before. No job stands in for another, so dropping one never loosens the order among the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .anchors import AnchorIndex
from .job import Job
from .order import stable_order
from .paths import anchor

Use = Literal["reads", "writes", "shared", "locks"]

_CONFLICTS: dict[Use, tuple[Use, ...]] = {
    "reads": ("writes", "shared"),
    "writes": ("writes", "reads", "shared"),
    "shared": ("writes", "reads"),
    "locks": ("locks",),
}


class Node:
    """A job, or a gate. Nodes are numbered so that each comes after all that it waits for."""

    __slots__ = ("after", "ended", "number", "remaining", "waiting")

    def __init__(self, number: int, before: Iterable["Node"]) -> None:
        self.number = number
        self.after: list[Node] = []
        self.waiting = 0
        self.ended = False
        self.remaining = 0.0  # the cost of the longest path from here on
        for node in before:
            if not node.ended:
                node.after.append(self)
                self.waiting += 1


class Claim(NamedTuple):
    """A job's use of one pattern or lock."""

    task: "Task"
    use: Use
    what: str


class Gate(Node):
    __slots__ = ("claims", "earlier")

    def __init__(self, number: int, earlier: list["Gate"], claims: list[Claim]) -> None:
        super().__init__(number, [*earlier, *(claim.task for claim in claims)])
        self.earlier, self.claims = earlier, claims
        self.ended = not self.waiting


class Needs(Node):
    """The gate of all jobs with one `needs` tuple."""

    __slots__ = ("failed", "needed", "tasks")

    def __init__(self, number: int, needed: list["Task"]) -> None:
        super().__init__(number, needed)
        self.needed = needed
        self.tasks: list[Task] = []
        self.ended = not self.waiting
        self.failed = next((task.job.id for task in needed if task.failed), None)


class Task(Node):
    """A job's node."""

    __slots__ = ("behind", "failed", "job", "needs")

    def __init__(self, number: int, job: Job, needs: Needs | None, behind: dict[Gate, tuple[Use, str]]) -> None:
        super().__init__(number, [needs, *behind] if needs else behind)
        self.job, self.needs, self.behind = job, needs, behind
        self.failed = False
        if needs:
            needs.tasks.append(self)


class _Line:
    __slots__ = ("claims", "gates")

    def __init__(self) -> None:
        self.gates: list[Gate] = []
        self.claims: list[Claim] = []


class _Place:
    """All patterns with one anchor, or one lock.

    Of two places that overlap, the busier is the other's hub. Jobs at the other place do the bookkeeping for both:
    they wait on the hub's own line and join its line of visitors. So a job at `src/**` never walks all of `src`.
    """

    __slots__ = ("depth", "hubs", "own", "uses", "visitors")

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.uses = 0
        self.hubs: list[_Place] = []
        self.own: defaultdict[Use, _Line] = defaultdict(_Line)
        self.visitors: defaultdict[Use, _Line] = defaultdict(_Line)

    def lines_against(self, use: Use) -> Iterator[_Line]:
        for lines in (self.own, self.visitors, *(hub.own for hub in self.hubs)):
            if lines:
                yield from (lines[other] for other in _CONFLICTS[use] if other in lines)

    def join(self, claim: Claim) -> None:
        self.own[claim.use].claims.append(claim)
        for hub in self.hubs:
            hub.visitors[claim.use].claims.append(claim)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tasks: dict[str, Task] = {}
        self._anchors: AnchorIndex[_Place] = AnchorIndex()
        self._places: dict[str, _Place] = {}
        self._locks: defaultdict[str, _Place] = defaultdict(_Place)

    def add(self, jobs: Iterable[Job]) -> list[Task]:
        """Appends the jobs to the plan order, and returns them in that order."""
        jobs = list(jobs)
        ids = [job.id for job in jobs]
        for name, count in Counter(ids).items():
            if count > 1 or (name in self.tasks and not self.tasks[name].ended):
                raise ValueError(f"two jobs have the id {name!r}")
        order = stable_order(ids, [job.needs for job in jobs])
        first = len(self.nodes)
        self._find_places(jobs)
        needs: dict[int, Needs] = {}
        tasks = [self._append(jobs[at], needs) for at in order]
        for node in reversed(self.nodes[first:]):
            longest = max([later.remaining for later in node.after], default=0.0)
            node.remaining = longest + node.job.cost if isinstance(node, Task) else longest
        return tasks

    def _find_places(self, jobs: Sequence[Job]) -> None:
        pairs: list[tuple[_Place, list[_Place]]] = []
        for pattern, uses in Counter(path for job in jobs for path in (*job.reads, *job.writes, *job.shared)).items():
            if pattern not in self._places:
                names = anchor(pattern)
                place, others = self._anchors.add(names, _Place(len(names)))
                self._places[pattern] = place
                pairs.append((place, others))
            self._places[pattern].uses += uses
        for place, others in pairs:
            for other in others:
                busier = (place.uses, -place.depth) > (other.uses, -other.depth)
                hub, visitor = (place, other) if busier else (other, place)
                visitor.hubs.append(hub)
                for use, line in visitor.own.items():
                    hub.visitors[use].gates.append(self._gate(line))

    def _append(self, job: Job, needs: dict[int, Needs]) -> Task:
        if job.needs and id(job.needs) not in needs:
            needed = [self.tasks[name] for name in job.needs if name in self.tasks]
            needs[id(job.needs)] = gate = Needs(len(self.nodes), needed)
            self.nodes.append(gate)
        held = list(self._held_by(job))
        behind: dict[Gate, tuple[Use, str]] = {
            self._gate(line): (use, what) for place, use, what in held for line in place.lines_against(use)
        }
        task = self.tasks[job.id] = Task(len(self.nodes), job, needs.get(id(job.needs)), behind)
        self.nodes.append(task)
        for place, use, what in held:
            place.join(Claim(task, use, what))
        return task

    def _held_by(self, job: Job) -> Iterator[tuple[_Place, Use, str]]:
        for use in _CONFLICTS:
            places = self._locks if use == "locks" else self._places
            for what in getattr(job, use):
                yield places[what], use, what

    def _gate(self, line: _Line) -> Gate:
        """The gate behind everyone in the line."""
        if line.claims or len(line.gates) > 1:
            gate = Gate(len(self.nodes), line.gates, line.claims)
            self.nodes.append(gate)
            line.gates, line.claims = [gate], []
        return line.gates[0]
