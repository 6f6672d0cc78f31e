"""Times tasks under mea and under lh-harness, with one instant fake `claude` in all roles, and prints Markdown tables.

A round is a Manager, an Executor that writes one file, and an Auditor. Its overhead is the slope between a short task
and a long one. Both tools run in a private network namespace, with a made-up key.
"""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Case, Contender, mea, measure, table
from run import positive

from mea.sandbox.files import remove

RIVAL = "lh-harness==0.1.8"
SHORT = 2
FILES_A_FOLDER = 100


def task_case(name, size, outputs, rival, seconds=0, together=False):
    before = {f"src/p{n // FILES_A_FOLDER}/m{n}.py": f"# module {n}\n" + "setting = 1\n" * 40 for n in range(size)}
    after = before | {f"out-{n}": f"{n}\n" for n in range(1, outputs + 1)}
    text = f"Write the files of JOB-{outputs}-{seconds}{'-together' if together else ''}"
    flags = ["--task", text, "--agent", "claude_code", "--max-rounds", str(outputs + 1), "--no-dashboard"]
    theirs = ["sh", "-c", '"$@" --workspace "$PWD" --runs-root "$SCRATCH"', "sh", rival, "run", *flags]
    contenders = [Contender("mea", mea("run", *flags)), *([Contender("lh-harness", theirs)] if rival else [])]
    return Case(name, before, after, contenders)


def slopes(short, long, rounds):
    """Milliseconds a round, for each tool."""
    return {name: 1000 * (statistics.median(long[name]) - statistics.median(short[name])) / rounds for name in long}


def compare(settings):
    folder, results = Path(settings.inside), {}

    def timed(name, *arguments, **options):
        results[name] = measure(task_case(name, *arguments, settings.rival, **options), settings.repeats, folder)
        return results[name]

    lines = ["| files | way | overhead of a round | against mea |", "|--:|---|--:|--:|"]
    for size in settings.files:
        short, long = (timed(f"{n} rounds, {size:,} files", size, n) for n in (SHORT, SHORT + settings.rounds))
        found = slopes(short, long, settings.rounds)
        lines += [f"| {size:,} | {name} | {ms:.0f} ms | {ms / found['mea']:.1f}x |" for name, ms in found.items()]
    name = f"{settings.subtasks} independent subtasks of {settings.seconds} s"
    timed(name, settings.files[0], settings.subtasks, seconds=settings.seconds, together=True)
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.release()}, Python {platform.python_version()}"
    print("\n".join([table(results), "", *lines, "", f"Repeats: {settings.repeats}. {machine}."]))


def installed(folder):
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", folder / "bin/python", RIVAL], check=True)
    return folder / "bin/lh-harness"


def isolate(settings):
    sys.path.append(str(Path(__file__).parents[1]))
    import isolated

    if reason := isolated.obstacle():
        sys.exit(f"Cannot make a private network namespace: {reason}")
    folder = Path(tempfile.mkdtemp(prefix="mea-benchmark-", dir=settings.dir)).resolve()
    try:
        rival = "" if settings.alone else os.path.abspath(settings.rival or installed(folder / "rival"))
        (programs := folder / "agent/bin").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("agent.sh"), programs / "claude")
        bwrap = os.path.dirname(shutil.which("bwrap") or "/usr/bin/bwrap")
        env = {"PATH": f"{programs}:/usr/bin:/bin:/usr/sbin:/sbin:{bwrap}", "ANTHROPIC_API_KEY": "sk-made-up"}
        argv = [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--rival", rival, "--inside", folder]
        done = isolated.run(argv, folder / "home", env=env, timeout=None)
    finally:
        remove(folder)
    print(done.stdout, end="")
    sys.exit(done.stderr if done.returncode else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", nargs="+", type=positive, default=[10, 20_000], help="sizes of the project")
    parser.add_argument("--rounds", type=positive, default=22, help="how many more the long task has than the short")
    parser.add_argument("--subtasks", type=positive, default=8)
    parser.add_argument("--seconds", type=positive, default=5, help="of each subtask")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--rival", help=f"the lh-harness program; by default uv installs {RIVAL} in a temporary folder")
    parser.add_argument("--alone", action="store_true", help="time only mea")
    parser.add_argument("--dir", help="where to work; its file system decides whether mea can use overlays")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    (compare if settings.inside else isolate)(settings)


if __name__ == "__main__":
    main()
