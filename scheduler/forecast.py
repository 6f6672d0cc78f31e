"""What the queue will do with some jobs, worked out without running them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from .graph import Claim, Gate, Graph, Needs, Node, Task, Use
from .job import Job

# Naming everyone that each job waits for would be quadratic, so only the latest in plan order are named.
WAITS_NAMED = 8


@dataclass(frozen=True, slots=True)
class Wait:
    """A job waits for job `on`: it needs it, or its `use` of `path` conflicts with that job's use of `their_path`."""

    on: str
    use: Use | Literal["needs"]
    path: str | None = None
    their_use: Use | None = None
    their_path: str | None = None


@dataclass(frozen=True, slots=True)
class Forecast:
    order: tuple[str, ...]
    waits: dict[str, tuple[Wait, ...]]  # up to WAITS_NAMED for each job, in plan order
    waits_for_more: frozenset[str]  # jobs that also wait for others, earlier than those named
    critical_path: tuple[str, ...]
    most_at_once: int  # with unlimited workers, if each job takes its cost


def forecast(jobs: Iterable[Job]) -> Forecast:
    graph = Graph()
    tasks = graph.add(jobs)
    waits = _waits(graph.nodes)
    return Forecast(
        order=tuple(task.job.id for task in tasks),
        waits={name: found[-WAITS_NAMED:] for name, found in waits.items()},
        waits_for_more=frozenset(name for name, found in waits.items() if len(found) > WAITS_NAMED),
        critical_path=_critical_path(tasks),
        most_at_once=_most_at_once(graph.nodes),
    )


def _waits(nodes: Sequence[Node]) -> dict[str, tuple[Wait, ...]]:
    """For each job the latest that it waits for, and one more if there is one."""
    claims: dict[Gate, dict[Task, Claim]] = {}
    needed: dict[Needs | None, list[Task]] = {None: []}
    waits: dict[str, tuple[Wait, ...]] = {}
    for node in nodes:
        if isinstance(node, Gate):
            found = {task: claim for gate in node.earlier for task, claim in claims[gate].items()}
            found.update((claim.task, claim) for claim in node.claims)
            claims[node] = {task: found[task] for task in _latest(found)}
        elif isinstance(node, Needs):
            needed[node] = _latest(node.needed)
        elif isinstance(node, Task):
            why = {
                task: Wait(task.job.id, use, what, claim.use, claim.what)
                for gate, (use, what) in node.behind.items()
                for task, claim in claims[gate].items()
            }
            why.update((task, Wait(task.job.id, "needs")) for task in needed[node.needs])
            waits[node.job.id] = tuple(why[task] for task in _latest(why))
    return waits


def _latest(tasks: Iterable[Task]) -> list[Task]:
    return sorted(set(tasks), key=lambda task: task.number)[-WAITS_NAMED - 1 :]


def _critical_path(choices: Sequence[Node]) -> tuple[str, ...]:
    path: list[str] = []
    while choices:
        node = max(choices, key=lambda node: node.remaining)
        if isinstance(node, Task):
            path.append(node.job.id)
        choices = node.after
    return tuple(path)


def _most_at_once(nodes: Sequence[Node]) -> int:
    starts = [0.0] * len(nodes)
    changes: list[tuple[float, int]] = []
    for node in nodes:
        start = end = starts[node.number]
        if isinstance(node, Task):
            end += node.job.cost
            changes += [(start, 1), (end, -1)]
        for later in node.after:
            starts[later.number] = max(starts[later.number], end)
    return max(accumulate(change for _, change in sorted(changes)), default=0)
