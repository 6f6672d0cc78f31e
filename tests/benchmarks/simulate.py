"""Runs the real scheduler, ledger, merge queue and final gate against simulated workers on a virtual clock.

Each contract rewrites one file in 30 to 90 seconds and has a check of one second. A tenth of them need an earlier one.
Virtual time stands still while the driver computes, so its real CPU time is given apart.
"""

import argparse
import asyncio
import random
import resource
import selectors
import tempfile
import time
from pathlib import Path

from mea.runtime import Plan
from mea.runtime.context import Context, Rules
from mea.runtime.driver import drive
from mea.runtime.events import Ended, Opened, Options, Planned, Survey
from mea.runtime.folder.ignore import IgnoreRules
from mea.runtime.jobs import Jobs
from mea.runtime.ledger import Ledger
from mea.runtime.plans.expand import expand
from mea.runtime.terms import for_storing, terms_for
from mea.runtime.views import Views
from mea.runtime.worker import Result
from mea.sandbox.protocol import Outcome
from mea.sandbox.snapshots import Capture
from mea.sandbox.store import EMPTY, Entry, Store
from mea.sandbox.trees import Trees


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer whenever there is nothing to do."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, timeout):
        self.now += timeout
        return []

    def time(self):
        return self.now


class Workers:
    """A command is `SECONDS PATH`. Checks and Executors take their turns on the same workers."""

    def __init__(self, count, trees):
        self._free, self._trees = asyncio.Semaphore(count), trees
        self.busy = self.cpu = 0.0

    async def submit(self, job):
        seconds, path = job.argv
        async with self._free:
            started = asyncio.get_running_loop().time()
            await asyncio.sleep(float(seconds))
        self.busy += float(seconds)
        capture, began = None, time.thread_time()
        if job.view.writable:
            entry = Entry(0o100644, self._trees.store.put(path.encode()))
            capture = Capture(self._trees.edit(job.view.tree, {path: entry}))
        self.cpu += time.thread_time() - began
        return Result("simulated", "", started, started + float(seconds), Outcome("exited", 0, b""), capture)


def make_plan(count, guard):
    chance = random.Random(1)
    paths = [f"d{n // 2500}/d{n // 50 % 50}/f{n}" for n in range(count)]
    contracts = [
        {
            "id": f"c{n}",
            "run": f"{chance.uniform(30, 90):.3f} {path}",
            "writes": path,
            "checks": f"1 {path}",
            "needs": [f"c{chance.randrange(n)}"] if n and chance.random() < 0.1 else [],
        }
        for n, path in enumerate(paths)
    ]
    return Plan.model_validate({"contract": contracts, "guards": [f"{guard} guard"] if guard else []}), paths


def simulate(folder, contracts, workers, guard):
    """The figures, and the ledger's final state."""
    plan, paths = make_plan(contracts, guard)
    trees = Trees(Store(folder))
    start = trees.edit(EMPTY, dict.fromkeys(paths, Entry(0o100644, trees.store.put(b""))))
    began = time.process_time()
    survey = Survey(private=EMPTY, built=[], outputs=[], dependencies=[], hidden=[], rules=IgnoreRules().to_json())
    options, items = Options(jobs=workers, apply=False), expand(plan, lambda _paths: (), None)
    rules = Rules(Views(trees, "/project", start, survey, plan), plan, "simulated")
    for item in items:
        rules.add(item.contract)
    ledger = Ledger(folder / "ledger.db", trees.store.sync, lambda _lines: None)
    facts = {"run_id": "simulated", "project": "/project", "sandbox": "none", "environment": ""}
    guards = [check.key for check in rules.guards]
    ledger.record(Opened(tree=start, options=options, plan=for_storing(plan), survey=survey, guards=guards, **facts))
    ledger.record(Planned(tree=start, contracts=terms_for(items, rules)))
    pool, loop = Workers(workers, trees), VirtualLoop()
    context = Context(ledger, trees, rules, Jobs(plan, options, "/project", start, survey), pool)
    status, reason = loop.run_until_complete(drive(context, None))
    ledger.record(Ended(tree=ledger.state.head, status=status, reason=reason))
    ledger.close()
    trees.store.close()
    loop.close()
    cpu = time.process_time() - began - pool.cpu
    return {"use": pool.busy / (workers * loop.now), "virtual": loop.now, "cpu": cpu / contracts}, ledger.state


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--contracts", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--guard", type=float, default=10, help="seconds that the guard takes; 0 for none")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures, state = simulate(Path(folder), settings.contracts, settings.workers, settings.guard)
    print(f"Simulated: {len(state.landings):,} contracts {state.status} on {settings.workers:,} workers")
    print(f"Virtual time {figures['virtual']:,.0f} s; workers in use {figures['use']:.1%}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Real CPU time of the driver {figures['cpu'] * 1000:.2f} ms a contract; peak memory {peak:,.0f} MB")


if __name__ == "__main__":
    main()
