"""A snapshot shows its tree and nothing else, whichever short cut its files took."""

import fcntl
import os
import subprocess

import pytest

from commandline import MEA, mea, plan_file
from projects import Folder, contract, on_disk

MANY = {f"t{n % 4}/m{n % 40}/l{n % 200}/{n}": f"{n}\n" for n in range(4000)}
"""Enough for helpers to write the first base while the project is read."""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("large") / "project").write(MANY | {"big": os.urandom(3 << 20)})


def bases(home):
    return [on_disk(state.with_name("files")) for state in home.glob("*/*/snapshots/bases/*/state")]


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_all_folders_have_one_mode(project, umask):
    project.write(MANY)
    alike = "test $(find . -name .git -prune -o -type d -printf '%m\\n' | sort -u) = " + f"{0o755 & ~umask:o}"
    plan = plan_file(project, contract("c", f"{alike} && echo > t1/m1/l1/1", "t1/m1/l1", alike))
    mea(project, "run", plan, umask=umask)


def test_two_first_runs_at_once_and_one_after_gc(large, mea_home):
    plan = plan_file(large, contract("c", "true", "none", "test -s big"))
    for _ in range(2):
        runs = [subprocess.Popen([*MEA, "run", plan], cwd=large, stdout=subprocess.DEVNULL) for _ in range(2)]
        assert [run.wait() for run in runs] == [0, 0]
        assert bases(mea_home) == [on_disk(large)]
        mea(large, "gc", "--older-than", "0s")
        assert not bases(mea_home)


@pytest.mark.parametrize("moment", ["scratch/*/files/*", "bases/0/objects"])
def test_a_first_run_that_is_killed_leaves_nothing_for_long(large, mea_home, moment):
    plan = plan_file(large, contract("c", "true", "none", "test -s big"))
    with subprocess.Popen([*MEA, "run", plan], cwd=large, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not any(mea_home.glob(f"*/*/snapshots/{moment}")):
            pass
        run.kill()
    mea(large, "run", plan)
    assert bases(mea_home) == [on_disk(large)]
    for folder in mea_home.glob("*/*/snapshots/scratch/*"):
        fcntl.flock(descriptor := os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # Until its helpers have ended.
        os.close(descriptor)
    mea(large, "gc")
    assert not list(mea_home.glob("*/*/snapshots/scratch/*"))


@pytest.mark.parametrize("more", [{}, MANY], ids=["small", "large"])
def test_a_product_is_newer_only_than_what_has_not_changed_since(project, snapshots, more):
    project.write({".gitignore": "*.o", **dict.fromkeys(["same", "edited", "seen.o", "old.o", "new.o"], ""), **more})
    order = "[ seen.o -ot same -a old.o -ot same -a same -ot new.o -a new.o -ot edited -a edited -ot /tmp/now ]"
    check = f'touch /tmp/now && {order} && test -z "$(git status --porcelain)"'
    build = contract("build", "echo > new.o", ["old.o", "new.o"])
    edit = contract("edit", "echo > edited", "edited", check, reads=["seen.o", "new.o"])
    assert project.run(build, edit).status == "completed"
