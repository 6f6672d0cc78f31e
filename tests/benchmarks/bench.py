"""A generated project with a state folder of its own, and the timing of whole commands in it."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import environment, make_repository, mea

from mea.sandbox.files import remove

FILLER = "".join(f"setting_{line} = {line}\n" for line in range(40))


class Bench:
    """A project of `size` files, `width` to a folder."""

    def __init__(self, folder, rounds, size, width=100):
        self.folder, self.rounds = Path(tempfile.mkdtemp(dir=folder)), rounds
        self.root, self.paths = self.folder / "project", [f"src/p{n // width}/m{n}.py" for n in range(size)]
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


def main(about, *parts):
    """Each part is given a way to make benches, and prints Markdown rows."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", help=f"by default all of: {', '.join(named)}")
    parser.add_argument("--rounds", type=int, default=3)
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mea-benchmark-") as folder:
        print("| what | figure |\n|---|---|")
        for name in settings.parts or named:
            named[name](lambda *shape: contextlib.closing(Bench(Path(folder).resolve(), settings.rounds, *shape)))
