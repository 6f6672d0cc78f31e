"""Times rival ways of doing one job, each from cold, and compares what they leave behind."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass

from mea.sandbox.files import remove

GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_NAME": "benchmark" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "benchmark@example.com" for who in ("AUTHOR", "COMMITTER")},
}


@dataclass(frozen=True)
class Contender:
    name: str
    argv: list[str]
    """Runs in a fresh copy of the project, with a fresh MEA_HOME and an empty folder in SCRATCH."""
    does_the_job: bool = True
    """False for a floor, which changes no file."""


@dataclass(frozen=True)
class Case:
    """The first contender is the one that the others are compared with."""

    name: str
    before: dict[str, str]
    after: dict[str, str]
    contenders: list[Contender]


Scenario = Callable[..., list[Case]]


def mea(*arguments):
    return [shutil.which("mea", path=sysconfig.get_path("scripts")) or "mea", *map(str, arguments)]


def environment(folder):
    """Bytecode is cached, as it is after an install, but not in the checkout."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    return kept | GIT_ENV | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}


def call(argv, cwd, env):
    done = subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{argv[0]} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def make_repository(root, files, env):
    """Packed, with a fresh index, as after a clone."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for step in ("init -q -b main", "add -A", "-c gc.auto=0 commit -q -m start", "repack -adq"):
        call(["git", *step.split()], root, env)


def read_files(root):
    paths = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.relative_to(root).parts)
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def time_once(case, contender, folder):
    trial, env = folder / "trial", environment(folder)
    root = trial / "project"
    shutil.copytree(folder / "template", root)
    (trial / "scratch").mkdir()
    call(["git", "update-index", "-q", "--refresh"], root, env)
    # Nobody pays for writing out what was made for them, or what another left.
    os.sync()
    began = time.perf_counter()
    call(contender.argv, root, env | {"MEA_HOME": str(trial / "home"), "SCRATCH": str(trial / "scratch")})
    seconds = time.perf_counter() - began
    if read_files(root) != (case.after if contender.does_the_job else case.before):
        sys.exit(f"{contender.name} left the wrong files in the case {case.name!r}")
    remove(trial)
    return seconds


def measure(case, rounds, folder):
    """Each contender's times. They take turns, so that a change in the machine's load falls on all of them."""
    make_repository(folder / "template", case.before, environment(folder))
    if not (folder / "bytecode").exists():
        time_once(case, case.contenders[0], folder)
    times = {contender.name: [] for contender in case.contenders}
    for number in range(1, rounds + 1):
        for contender in case.contenders:
            times[contender.name].append(time_once(case, contender, folder))
            print(f"{case.name}, round {number}: {contender.name} {times[contender.name][-1]:.2f} s", file=sys.stderr)
    remove(folder / "template")
    return times


def table(results):
    """Markdown, from each case's name to its times."""
    lines = ["| case | way | median | range | against mea |", "|---|---|--:|--:|--:|"]
    for case, times in results.items():
        ours = statistics.median(next(iter(times.values())))
        for name, seconds in times.items():
            median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f} s"
            lines.append(f"| {case} | {name} | {median:.2f} s | {spread} | {median / ours:.2f}x |")
    return "\n".join(lines)
