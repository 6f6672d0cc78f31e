"""A snapshot shows its tree and nothing else, whichever short cut its files took."""

import fcntl
import glob
import os
import subprocess
import sys
import time

import pytest

from commandline import MEA, mea, plan_file
from mea.runtime.folder.statcache import is_racy
from mea.sandbox.files import remove
from projects import Folder, contract, on_disk, statuses
from waiting import until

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
        while run.poll() is None and not glob.glob(f"{mea_home}/*/*/snapshots/{moment}"):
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
    project.write(
        {
            ".gitignore": "*.o\n*.so",
            "lib.so": "",
            **dict.fromkeys(["same", "edited", "seen.o", "old.o", "new.o"], ""),
            **more,
        }
    )
    order = "[ seen.o -ot same -a old.o -ot same -a same -ot new.o -a new.o -ot edited -a edited -ot /tmp/now ]"
    check = f"touch /tmp/now && [ lib.so -ot same ] && {order} && git diff-index --quiet HEAD"
    build = contract("build", "echo > new.o", ["old.o", "new.o"])
    edit = contract("edit", "echo > edited", "edited", check, reads=["seen.o", "new.o"])
    assert project.run(build, edit).status == "completed"


GIT = """
clean() { test -z "$(git status --porcelain)"; git fsck --full --no-dangling; }
clean; test "$(git rev-list --all --count)" = 1
test "$(git cat-file --batch-all-objects --batch | grep -ac 'lost[ ]attempt')" = 0
echo edit >> same; git stash -q; git repack -qad; git stash pop -q
git commit -qam edit; git gc -q --prune=now; clean; git reset -q --hard HEAD~; clean
"""
LIBGIT2 = f"""
{sys.executable} -c 'import pygit2; it = pygit2.Repository("."); assert not it.status() and it.head.peel().tree["same"]'
"""


def use_git(project, git=GIT):
    """One slot moves through trees with more objects than the newest pack holds, and through one that is rejected."""
    project.write({"same": "same\n", "gone": "", "d/back": "back\n"})
    steps = {
        "many": "rm gone; echo > d/back; for n in $(seq 150); do echo $n > d/$n; done; yes | head -c 2000000 > big",
        "lost": "echo lost attempt > d/1",
        "fewer": "rm d/1?; echo back > d/back; mv big d/big",
        "last": "echo > same",
    }
    check = {"run": f"set -e{git}", "scratch": True}
    contracts = [contract(name, f"set -e{git}{step}", "**", check) for name, step in steps.items()]
    report = project.run(*contracts, jobs=1)
    failed = {one.id: one.output for one in report.contracts if one.status != "verified"}
    assert list(failed) == ["lost"], failed
    assert (project / "d/big").read_bytes() == b"y\n" * 1000000


@pytest.mark.parametrize("index", ["split", "whole"])
def test_git_works_in_each_snapshot_and_finds_no_other(project, snapshots, index, monkeypatch):
    if index == "whole":
        project.write({"crate/Cargo.toml": ""})
        use_git(project, LIBGIT2 + GIT)
    else:
        if newer := os.environ.get("MEA_TEST_GIT"):
            monkeypatch.setenv("PATH", f"{os.path.dirname(newer)}:{os.environ['PATH']}")
        use_git(project)


def test_a_large_file_brings_only_its_bytes_and_mode_to_its_audit(project, snapshots):
    marks = 'python3 -c \'import os; os.setxattr("d/a", "user.left", b"1"); os.utime("d/a", (2**31, 2**31))\''
    write = (
        f"mkdir d; yes | head -c 2000000 > d/a; cp d/a twin; cp d/a b; ln b link; {marks}; chmod 4550 d/a; chmod 500 d"
    )
    check = """
    set -e; test "$(stat -c %a:%h d/a twin b link | xargs)" = "550:1 600:1 644:1 644:1"; touch /tmp/now
    for file in d/a twin b link; do yes | head -c 2000000 | cmp - $file; test $file -ot /tmp/now; done
    python3 -c 'import os; assert not os.listxattr("d/a")'
    """
    first = contract("a", f"umask 22; {write}; chmod 600 twin", "**", check)
    spoil = contract("spoil", "echo >> twin; echo >> b", "**", "false")
    report = project.run(first, spoil, jobs=1)
    assert statuses(report) == {"a": "verified", "spoil": "failed"}, report.contracts[0].output


def test_a_mount_point_for_the_setup_is_no_change_even_if_its_package_moves(project, snapshots):
    project.commit({"p/a/list": "", "p/b/list": "", ".gitignore": "node_modules"})
    build = "for p in p/*; do mkdir $p/node_modules; touch $p/node_modules/x; done"
    setup = {"run": build, "inputs": "p/*/list", "outputs": "node_modules"}
    move = contract("a", "test -f p/a/node_modules/x && mv p/b p/c", "p", "test -f p/c/node_modules/x")
    assert project.run(move, plan={"setup": setup}).status == "completed"
    assert sorted(on_disk(project / "p")) == ["a", "a/list", "c", "c/list"]


def test_a_stored_file_that_a_power_cut_shortened_is_read_again(project, mea_home):
    project.write({"big": os.urandom(2 << 20)})
    until(lambda: not is_racy((project / "big").stat().st_ctime_ns, time.time_ns()))
    for _ in range(2):
        assert project.run(contract("c", "cp big copy", "copy"), apply=False).status == "completed"
        os.truncate(next(mea_home.glob("*/*/large/*")), 1 << 20)
        remove(next(mea_home.glob("*/*/snapshots/bases")))  # A base is not trusted after a boot.


def test_a_git_file_that_does_not_fit_is_an_error(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    script = f"from mea.sandbox.checkout import overwrite; {limit}; overwrite('index', bytes(200))"
    assert b"too large" in subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stderr
