"""How mea's cost grows, and how close it comes to an ideal schedule. Times are of the whole command."""

import random
import sys

from bench import main, row
from edits import SCRIPT
from harness import mea

from mea.runtime.home import runs
from mea.runtime.ledger import read_state


def files(bench):
    times = []
    for size in (3000, 30_000):
        with bench(size) as one:
            times.append(one.run(one.edits(100)))
    row(
        "100 edits on 3,000 and on 30,000 files, second run",
        f"{times[0]:.2f} s, {times[1]:.2f} s: {times[1] / times[0]:.2f}x",
    )


def contracts(bench):
    with bench(3000) as one:
        few, many = one.run(one.edits(300)), one.run(one.edits(3000), rounds=1)
        (listing := one.folder / "list").write_text("file\n" * 500)
        floor = one.median(["bash", SCRIPT, listing, "2", "floor"]) / 500
    row("300 and 3,000 contracts", f"{few:.2f} s, {many:.1f} s: {many / few:.1f}x")
    more = (many - few) / 2700
    row("one more contract; two bare launches", f"{more * 1000:.1f} ms; {floor * 1000:.1f} ms: {more / floor:.2f}x")


def large_run(bench):
    with bench(10_000) as one:
        seconds = one.run(one.edits(10_000), rounds=1)
        row("10,000 contracts", f"{seconds:.0f} s, {one.peak:.0f} MB")
        row("`mea plan` of those", f"{one.median(mea('plan', one.folder / 'plan.json')):.2f} s")
        row("`mea report` of those", f"{one.median(mea('report')):.2f} s")


def schedule(bench):
    with bench(100) as one:
        seconds = one.run([{"id": f"c{n}", "run": "sleep 5", "checks": "true"} for n in range(64)], jobs=64)
        row("64 contracts of 5 s at `-j 64`", f"{seconds:.2f} s: {seconds / 5:.2f}x the ideal")
        chance = random.Random(1)
        lengths = [round(chance.uniform(0.5, 1.5), 2) for _ in range(500)]
        needs = [chance.sample(range(n), min(n, chance.randint(0, 2))) for n in range(500)]
        graph = [
            {"id": f"c{n}", "run": f"sleep {lengths[n]}", "checks": "true", "needs": [f"c{m}" for m in needs[n]]}
            for n in range(500)
        ]
        ends = []
        for length, earlier in zip(lengths, needs, strict=True):
            ends.append(length + max((ends[m] for m in earlier), default=0))
        # No schedule is shorter than the longest chain, or than all the work shared evenly.
        ideal, seconds = max(*ends, sum(lengths) / 32), one.run(graph, jobs=32, rounds=1)
        row("a random graph of 500 sleeping contracts at `-j 32`", f"{seconds:.1f} s: {seconds / ideal:.2f}x the ideal")


def guards(bench):
    for bad in (0, 3):
        with bench(300) as one:
            work = one.edits(300)
            for contract in random.Random(1).sample(work, bad):
                contract["run"] += f"; echo broken >> {contract['id']}"
            plan = one.plan(work, guards=["sleep 10; ! grep -rq broken src"])
            seconds = one.once(mea("run", plan, "-j", 2), status=bool(bad))
            state = read_state(runs(one.root)[0].ledger)
            count = sum(len(found) for key, found in state.evidence.items() if key.startswith(state.guards[0]))
            row(f"300 contracts, {bad} of them bad, with a 10 s guard", f"{count} guard runs, {seconds:.0f} s")


def start_up(bench):
    with bench(100) as one:
        one.run(one.edits(100), rounds=1)
        floor = one.median([sys.executable, "-c", "import pydantic"], 15)
        for command in ("--help", "report"):
            seconds = one.median(mea(command), 15)
            row(f"`mea {command}`", f"{seconds * 1000:.0f} ms: {seconds / floor:.1f}x `import pydantic`")


if __name__ == "__main__":
    main(__doc__, start_up, files, contracts, schedule, guards, large_run)
