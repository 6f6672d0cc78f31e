import random
from itertools import product

import pytest

from mea.scheduler.forecast import WAITS_NAMED, Wait, forecast
from mea.scheduler.graph import Graph
from mea.scheduler.order import CycleError, stable_order
from mea.scheduler.paths import overlap
from mea.scheduler.queue import Job, ReadyQueue

PATTERNS = ["a", "a/x", "a/y", "a/**", "a/*.py", "a/x.py", "b/x", "b/y", "*/x", "c", "c?", "cd/e", "d", "e", "**/z"]


def take_all(queue):
    return list(iter(queue.take, None))


def touch(ours, theirs):
    return any(overlap(a, b) for a, b in product(ours, theirs))


def conflict(a, b):
    return bool(set(a.locks) & set(b.locks)) or any(
        touch(x.writes, y.writes + y.reads + y.shared) or touch(x.shared, y.reads) for x, y in ((a, b), (b, a))
    )


def random_jobs(rng, known):
    """A batch, written in one order and given in plan order."""
    jobs = []
    for _ in range(rng.randint(1, 10)):
        ids = [*known, *(job.id for job in jobs)]
        reads, writes, shared = (tuple(rng.sample(PATTERNS, rng.choice([0, 0, 0, 1, 2]))) for _ in range(3))
        if rng.random() < 0.4:
            reads, writes, shared = (), (), tuple(rng.sample(PATTERNS[:4], 2))
        needs = tuple(rng.sample([*ids, "outside"], rng.choice([0, 0, 1])))
        needs = jobs[-1].needs if jobs and rng.random() < 0.2 else needs
        jobs.append(Job(f"j{len(ids)}", needs, reads, writes, shared, ("db",) * (rng.random() < 0.1), rng.random()))
    rng.shuffle(jobs)
    left, ordered = list(jobs), []
    while left:
        ordered.append(next(job for job in left if not {other.id for other in left} & set(job.needs)))
        left.remove(ordered[-1])
    return jobs, ordered


class Model:
    """The queue's rules, stated over all pairs."""

    def __init__(self):
        self.jobs, self.running, self.alone, self.ran_alone, self.failed = {}, set(), set(), set(), set()

    def may_start(self, name):
        job, ids = self.jobs[name], list(self.jobs)
        if name in self.running or set(job.needs) & set(ids):
            return False
        if any(conflict(job, self.jobs[other]) for other in ids[: ids.index(name)]):
            return False
        rivals = self.running | self.ran_alone if name in self.alone else self.alone
        return not any(touch(job.shared, self.jobs[other].shared) for other in rivals - {name})

    def end(self, name):
        del self.jobs[name]
        for names in (self.running, self.alone, self.ran_alone):
            names.discard(name)

    def expect_blocked(self, pairs):
        for name, need in pairs:
            assert need in self.failed and need in self.jobs[name].needs
            self.failed.add(name)
            self.end(name)
        assert not any(self.failed & set(job.needs) for job in self.jobs.values())


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)])
def test_random_plans_start_each_job_exactly_when_the_rules_allow(seeds):
    for seed in seeds:
        rng, queue, model, known, batches = random.Random(seed), ReadyQueue(), Model(), [], 3
        while batches or not queue.done:
            move = rng.random()
            if batches and move < 0.2:
                jobs, ordered = random_jobs(rng, known)
                batches, known = batches - 1, known + [job.id for job in jobs]
                model.jobs.update((job.id, job) for job in ordered)
                model.expect_blocked(queue.add(jobs))
            elif move < 0.7:
                check_take(queue, model)
            else:
                end_something(rng, queue, model)
            assert queue.done == (not model.jobs)


def check_take(queue, model):
    name = queue.take()
    if name is None:
        assert not any(map(model.may_start, model.jobs))
        assert model.running or not model.jobs
    else:
        assert model.may_start(name)
        model.running.add(name)
        model.ran_alone |= {name} & model.alone


def end_something(rng, queue, model):
    idle = sorted(set(model.jobs) - model.running)
    if idle and rng.random() < 0.1:
        name = rng.choice(idle)
        ok, blocked = False, queue.drop(name)
    elif model.running:
        name, ok = rng.choice(sorted(model.running)), rng.random() < 0.8
        if rng.random() < 0.4:
            queue.retry(name, alone=ok)
            model.running.remove(name)
            model.alone |= {name} if ok else set()
            return
        blocked = queue.finish(name, ok)
    else:
        return
    model.end(name)
    model.failed |= set() if ok else {name}
    model.expect_blocked(blocked)


def test_a_need_listed_later_runs_first():
    queue = ReadyQueue([Job("a", needs=("b",), writes=("x",)), Job("b", writes=("x",))])
    assert take_all(queue) == ["b"]
    queue.finish("b", True)
    assert take_all(queue) == ["a"]


def test_the_longest_remaining_path_goes_first_but_never_before_an_earlier_batch():
    queue = ReadyQueue([Job("short"), Job("long", writes=("x",)), Job("next", reads=("x",))])
    queue.add([Job("late", cost=100)])
    assert take_all(queue) == ["long", "short", "late"]


def test_an_ended_id_can_be_added_again_and_a_live_one_cannot():
    queue = ReadyQueue([Job("a")])
    with pytest.raises(ValueError, match="two jobs"):
        queue.add([Job("a")])
    queue.finish(queue.take(), False)
    assert queue.add([Job("b", needs=("a",)), Job("a")]) == []
    assert take_all(queue) == ["a"]


def test_a_cycle_is_named_without_the_jobs_that_lead_to_it():
    with pytest.raises(CycleError, match="cycle: 'b' needs 'c' needs 'b'"):
        stable_order(["a", "b", "c"], [("b",), ("c",), ("b",)])


FIRST_HALF = tuple(f"a{n}" for n in range(500))


@pytest.mark.parametrize(
    "second",
    [
        lambda n: {"writes": ("src/f0.py",)},
        lambda n: {"reads": ("src/**",)},
        lambda n: {"reads": ("src/*.py",)},
        lambda n: {"writes": (f"src/f{n}.*",)},
        lambda n: {"writes": (f"src/*x{n}y*",)},
        lambda n: {"needs": FIRST_HALF},
    ],
)
def test_the_graph_grows_with_the_jobs_not_their_pairs(second):
    graph = Graph()
    graph.add(
        [Job(name, writes=(f"src/f{n}.py",)) for n, name in enumerate(FIRST_HALF)]
        + [Job(f"b{n}", **second(n)) for n in range(500)]
    )
    assert sum(len(node.after) for node in graph.nodes) < 10_000


def test_forecast():
    ahead = forecast(
        [Job("c", needs=("b",)), Job("a", writes=("src/a",)), Job("b", reads=("src/**",)), Job("d"), Job("e")]
    )
    assert ahead.order == ("a", "b", "c", "d", "e")
    assert ahead.waits["b"] == (Wait("a", "reads", "src/**", "writes", "src/a"),)
    assert ahead.waits["c"] == (Wait("b", "needs"),)
    assert (ahead.critical_path, ahead.most_at_once) == (("a", "b", "c"), 3)


def test_forecast_names_the_latest_true_waits():
    cut = 0
    for seed in range(60):
        rng = random.Random(seed)
        jobs = []
        for _ in range(3):
            jobs += random_jobs(rng, [job.id for job in jobs])[1]
        ahead = forecast(jobs)
        for at, job in enumerate(jobs):
            expected = [other.id for other in jobs[:at] if other.id in job.needs or conflict(job, other)]
            assert [wait.on for wait in ahead.waits[job.id]] == expected[-WAITS_NAMED:]
            assert (job.id in ahead.waits_for_more) == (len(expected) > WAITS_NAMED)
        cut += len(ahead.waits_for_more)
    assert cut
