"""Which job may start now. Pure: the caller runs the jobs and says how they end."""

from collections import Counter, deque
from collections.abc import Iterable
from functools import lru_cache
from heapq import heappop, heappush

from . import paths
from .graph import Graph, Needs, Node, Task
from .job import Job

__all__ = ["Blocked", "Job", "ReadyQueue"]

# For each job that can no longer run: its id, and the need that failed or was itself blocked.
Blocked = list[tuple[str, str]]

# Earlier batches go first, so no stream of added jobs can starve one; then the longest remaining path; then plan order.
_Entry = tuple[int, float, int, Task]

_overlap = lru_cache(maxsize=4096)(paths.overlap)


class ReadyQueue:
    """Jobs that conflict run in plan order, each holding its paths until it finishes. Others run at once."""

    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        self._graph = Graph()
        self._entries: dict[Task, _Entry] = {}  # every job that has not ended
        self._ready: list[_Entry] = []
        self._taken: set[Task] = set()
        self._alone: set[Task] = set()
        self._alone_next: dict[Task, None] = {}  # those of them that wait to be taken, oldest first
        self._sharing: set[Task] = set()  # taken, or alone and between two tries
        self._in_use: Counter[str] = Counter()  # their shared patterns
        self._reserved: Counter[str] = Counter()  # the shared patterns of jobs that must run alone
        self._held_back: dict[str, list[_Entry]] = {}  # ready jobs, by the reserved pattern that stopped them
        self.add(jobs)

    @property
    def done(self) -> bool:
        """Whether every job has finished, been dropped or been blocked."""
        return not self._entries

    def add(self, jobs: Iterable[Job]) -> Blocked:
        """Appends jobs to the plan order. The id of a job that has ended may be used again."""
        batch = len(self._graph.nodes)
        tasks = self._graph.add(jobs)
        for task in tasks:
            self._entries[task] = (batch, -task.remaining, task.number, task)
            if not task.waiting:
                heappush(self._ready, self._entries[task])
        blocked: Blocked = []
        for task in tasks:
            if task.needs and task.needs.failed is not None and not task.ended:
                blocked += [(task.job.id, task.needs.failed), *self._fail(task)]
        return blocked

    def take(self) -> str | None:
        """A job to start now, or None if none can start until another finishes."""
        task = self._next_alone() or self._next_ready()
        if task is None:
            return None
        self._taken.add(task)
        if task.job.shared and task not in self._sharing:
            self._sharing.add(task)
            self._in_use.update(task.job.shared)
        return task.job.id

    def finish(self, id: str, ok: bool) -> Blocked:
        """Ends a taken job and releases its paths."""
        task = self._give_back(id)
        if not ok:
            return self._fail(task)
        self._end(task)
        return []

    def drop(self, id: str) -> Blocked:
        """Withdraws a job that isn't running, as if it had failed. One that has already ended stays as it is."""
        task = self._graph.tasks[id]
        if task in self._taken:
            raise ValueError(f"job {id!r} is running; finish it instead")
        return [] if task.ended else self._fail(task)

    def retry(self, id: str, alone: bool = False) -> None:
        """Puts a taken job back, still holding its paths. Once `alone`, it has its shared paths to itself for good."""
        task = self._give_back(id)
        if task not in self._alone:
            self._stop_sharing(task)
            if not (alone and task.job.shared):
                heappush(self._ready, self._entries[task])
                return
            self._alone.add(task)
            self._reserved.update(task.job.shared)
        self._alone_next[task] = None

    def _give_back(self, id: str) -> Task:
        task = self._graph.tasks[id]
        if task not in self._taken:
            raise ValueError(f"job {id!r} is not running")
        self._taken.remove(task)
        return task

    def _next_alone(self) -> Task | None:
        # These wait only for jobs that have started, never for each other's reservations, so they can't deadlock.
        for task in self._alone_next:
            if task in self._sharing or _first_overlap(self._in_use, task) is None:
                del self._alone_next[task]
                return task
        return None

    def _next_ready(self) -> Task | None:
        self._held_back = {pattern: heap for pattern, heap in self._held_back.items() if heap}
        heaps = [self._ready, *(heap for pattern, heap in self._held_back.items() if pattern not in self._reserved)]
        while heap := min(filter(None, heaps), key=lambda heap: heap[0], default=None):
            entry = heappop(heap)
            task = entry[-1]
            if task.ended:
                continue
            reserved = _first_overlap(self._reserved, task)
            if reserved is None:
                return task
            heappush(self._held_back.setdefault(reserved, []), entry)
        return None

    def _stop_sharing(self, task: Task) -> None:
        if task in self._sharing:
            self._sharing.remove(task)
            _release(self._in_use, task)

    def _fail(self, first: Task) -> Blocked:
        blocked: Blocked = []
        first.failed = True
        failing = deque([first])
        while failing:
            task = failing.popleft()
            for gate in task.after:
                if isinstance(gate, Needs) and gate.failed is None:
                    gate.failed = task.job.id
                    for other in gate.tasks:
                        if not other.failed:
                            other.failed = True
                            blocked.append((other.job.id, task.job.id))
                            failing.append(other)
            self._end(task)
        return blocked

    def _end(self, task: Task) -> None:
        del self._entries[task]
        self._stop_sharing(task)
        if task in self._alone:
            self._alone.remove(task)
            self._alone_next.pop(task, None)
            _release(self._reserved, task)
        opened: list[Node] = [task]
        while opened:
            node = opened.pop()
            node.ended = True
            for later in node.after:
                later.waiting -= 1
                if later.waiting:
                    continue
                if not isinstance(later, Task):
                    opened.append(later)
                elif not later.failed:
                    heappush(self._ready, self._entries[later])


def _first_overlap(patterns: Iterable[str], task: Task) -> str | None:
    return next((pattern for own in task.job.shared for pattern in patterns if _overlap(own, pattern)), None)


def _release(counts: Counter[str], task: Task) -> None:
    for pattern in task.job.shared:
        counts[pattern] -= 1
        if not counts[pattern]:
            del counts[pattern]
