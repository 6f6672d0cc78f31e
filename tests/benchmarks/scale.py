"""How mea's cost grows, how close it comes to an ideal schedule, and what its less travelled paths take.

Each part prints Markdown rows. Times are of the whole command, and the median of --rounds.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import environment, make_repository, mea

from mea.runtime.home import runs
from mea.runtime.ledger import read_state
from mea.sandbox.files import remove

FILLER = "".join(f"setting_{line} = {line}\n" for line in range(40))


class Bench:
    """A project of `size` files with a state folder of its own."""

    def __init__(self, folder, size, rounds):
        self.folder, self.rounds = Path(tempfile.mkdtemp(dir=folder)), rounds
        self.root, self.paths = self.folder / "project", [f"src/p{n // 100}/m{n}.py" for n in range(size)]
        os.environ["MEA_HOME"] = str(self.folder / "home")
        self.env = environment(folder)
        files = {path: f"# {path}\nstate = 'old'\n{FILLER}" for path in self.paths}
        make_repository(self.root, files | {".gitignore": "node_modules/\n"}, self.env)
        self.peak = 0

    def close(self):
        remove(self.folder)

    def edits(self, count, **more):
        return [
            {"id": path, "run": f"sed -i s/old/new/ {path}", "writes": [path], "checks": [f"grep -q new {path}"]} | more
            for path in self.paths[:: len(self.paths) // count][:count]
        ]

    def plan(self, contracts, **keys):
        (path := self.folder / "plan.json").write_text(json.dumps({"contract": contracts, **keys}))
        return path

    def once(self, argv, status=0):
        began = time.perf_counter()
        with tempfile.TemporaryFile() as said:
            process = subprocess.Popen(
                argv, cwd=self.root, env=self.env, stdin=subprocess.DEVNULL, stdout=said, stderr=said
            )
            _, code, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(code)
            if process.returncode != status:
                said.seek(0)
                sys.exit(f"{argv} exited with {process.returncode}:\n{said.read().decode()[-2000:]}")
        self.peak = usage.ru_maxrss / 1024
        return seconds

    def median(self, argv, rounds=None):
        return statistics.median(self.once(argv) for _ in range(rounds or self.rounds))

    def run(self, contracts, *flags, jobs=2, rounds=None):
        """After a first run has imported the project. The folder is left as it is, so every round does the same."""
        self.once(mea("run", self.plan([{"id": "warm", "run": "true", "checks": "true"}])))
        return self.median(mea("run", self.plan(contracts), "-j", jobs, "--no-apply", *flags), rounds)


def row(what, figure):
    print(f"| {what} | {figure} |", flush=True)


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
    row("300 and 3,000 contracts", f"{few:.2f} s, {many:.1f} s: {many / few:.1f}x")
    row("one more contract", f"{(many - few) / 2700 * 1000:.1f} ms")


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


def paths(bench):
    with bench(5000) as one:
        row("100 edits on 5,000 files: overlay snapshots", f"{one.run(one.edits(100)):.2f} s")
        row("the same on warm copies", f"{one.run(one.edits(100), '--snapshots', 'copy'):.2f} s")
        row('the same with `writes = ["**"]`, so one at a time', f"{one.run(one.edits(100, writes=['**'])):.2f} s")
        chain = [work | {"needs": [last["id"]]} for last, work in zip(one.edits(100), one.edits(100)[1:], strict=False)]
        row("the same as a chain", f"{one.run([one.edits(100)[0], *chain]):.2f} s")
        call = f"from mea.runtime import run; run({str(one.plan(one.edits(100)))!r}, jobs=2, apply=False)"
        row("the same from Python", f"{one.median([sys.executable, '-c', call]):.2f} s")
        everything = {"id": "all", "run": "sed -i s/old/new/ src/*/*", "writes": ["src"], "checks": "true"}
        row("one contract that changes 5,000 files", f"{one.run([everything]):.2f} s")
        row("`mea apply` of that, and `mea undo`", f"{one.once(mea('apply')):.2f} s, {one.once(mea('undo')):.2f} s")
        big = {"id": "big", "run": "head -c 1G /dev/zero > big", "writes": ["big"], "checks": "test -s big"}
        row("one contract that writes 1 GB", f"{one.run([big], rounds=1):.2f} s, {one.peak:.0f} MB")
        for n in range(100_000):
            (package := one.root / f"node_modules/p{n // 100}").mkdir(parents=True, exist_ok=True)
            (package / f"{n}.js").touch()
        row("100 edits beside a `node_modules` of 100,000 files", f"{one.run(one.edits(100)):.2f} s")
        row("10 of those on warm copies", f"{one.run(one.edits(10), '--snapshots', 'copy', rounds=1):.1f} s")


PARTS = {part.__name__: part for part in (start_up, files, contracts, schedule, paths, guards, large_run)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mea-benchmark-") as folder:
        print("| what | figure |\n|---|---|")
        for name in settings.parts or PARTS:
            PARTS[name](lambda size: contextlib.closing(Bench(Path(folder).resolve(), size, settings.rounds)))


if __name__ == "__main__":
    main()
