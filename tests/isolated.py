"""Runs a command with no way out: its own network with loopback alone, its own processes, and a clean environment.

Ray and agents' programs are started only like this. When the command ends, all that it started dies with it.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
# The shell stays as process 1, to reap orphans and so that the command takes signals as usual.
_INSIDE = 'ip link set lo up && "$@"; exit $?'


def _prefix():
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *as_root, "-n", "-m", "-p", "-f", "--kill-child", "--mount-proc", "sh", "-c", _INSIDE, "sh"]


@functools.cache
def obstacle():
    """Why this machine can't isolate a command, or None."""
    for program in ("unshare", "ip"):
        if not shutil.which(program, path=_PATH):
            return f"`{program}` is not installed"
    trial = subprocess.run([*_prefix(), "true"], env={"PATH": _PATH}, capture_output=True, text=True)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def run(argv, home, *, env=None, cwd=None, timeout=300):
    """The finished process, with its output as text. It gets PATH, LANG, HOME and `env`, and no other variable."""
    if reason := obstacle():
        pytest.skip(f"needs a private network namespace: {reason}")
    Path(home).mkdir(parents=True, exist_ok=True)
    clean = {"PATH": _PATH, "LANG": "C.UTF-8", "HOME": home, **(env or {})}
    return subprocess.run(
        [*_prefix(), *map(str, argv)],
        env={name: str(value) for name, value in clean.items()},
        cwd=cwd or home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )


def python(code, home, *arguments, env=None, **options):
    """Run a snippet, which may import the tests' helpers, and fail the test if it fails."""
    env = {"PYTHONPATH": Path(__file__).parent, **(env or {})}
    done = run([sys.executable, "-P", "-c", code, *arguments], home, env=env, **options)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def call(function, home, *arguments, **options):
    """Run a top-level function of a test file. Its arguments arrive as strings."""
    code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    return python(code, home, function.__code__.co_filename, function.__name__, *arguments, **options)
