import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from mea.sandbox import cgroups
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Launch, Limits

DRIVER = """
import pathlib
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Launch
sandbox = open_sandbox("bwrap", pathlib.Path("state"), "/no/project")
sandbox.run(Launch(("sh", "-c", "echo up; sleep 99"), "/", (), 99, on_output=lambda _: print(flush=True)))
"""


def folders_of(pid):
    return cgroups.own_folders(Path(f"/proc/{pid}/cgroup").read_text(), Path("/proc/self/mountinfo").read_text())


def test_own_folders():
    mounts = (
        "1 0 0:1 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /other /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n"
        "3 0 0:3 / /sys/fs/cgroup/unified rw shared:1 - cgroup2 cgroup2 rw\n"
    )
    found = cgroups.own_folders("2:pids:/box\n1:cpu,cpuacct:/box/a\n0::/a:b.scope\n", mounts)
    assert found == {"cpu": "/sys/fs/cgroup/cpu,cpuacct/a", "": "/sys/fs/cgroup/unified/a:b.scope"}


@pytest.mark.parametrize("launcher_too", [False, True])
def test_groups_are_below_our_own_and_go_after_a_killed_driver(tmp_path, launcher_too):
    ours = folders_of("self")
    with subprocess.Popen([sys.executable, "-c", DRIVER], cwd=tmp_path, stdout=subprocess.PIPE) as driver:
        try:
            driver.stdout.readline()
            family = psutil.Process(driver.pid).children(recursive=True)
            made = {name: Path(path) for name, path in folders_of(family[-1].pid).items() if path != ours[name]}
            if launcher_too:
                family[0].kill()
        finally:
            driver.kill()
    assert all(path.parents[1] == Path(ours[name]) for name, path in made.items())
    assert made or not os.access(f"{ours.get('memory')}/tasks", os.W_OK)
    deadline = time.monotonic() + 30
    while any(path.parent.exists() for path in made.values()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
        if launcher_too:
            open_sandbox("bwrap", tmp_path / "state", "/no/project").close()


def test_a_lane_takes_new_limits_and_a_fraction_of_a_processor(tmp_path):
    hog = ("dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1")
    with contextlib.closing(open_sandbox("bwrap", tmp_path, "/no/project")) as sandbox:
        assert sandbox.run(Launch(("true",), "/", (), 60, limits=Limits(memory=32 << 20, cpus=0.5))).exit_code == 0
        assert sandbox.run(Launch(hog, "/", (), 60)).exit_code == 0
        assert sandbox.run(Launch(hog, "/", (), 60, limits=Limits(memory=32 << 20))).ending == "memory"
        began = time.monotonic()
        busy = sandbox.run(Launch(("sh", "-c", "while :; do :; done"), "/", (), 0.6, limits=Limits(cpus=0.2)))
        share = 0.2 if "cgroups" in sandbox.features else 1
        assert 0 < busy.cpu_seconds < share * (time.monotonic() - began) + 0.1


@pytest.fixture
def unified(tmp_path, monkeypatch):
    """A stand-in for a delegated version 2 group: plain files, which each new folder gets too."""
    mkdir = os.mkdir

    def furnish(folder):
        files = dict.fromkeys(["cgroup.procs", "cgroup.subtree_control", "memory.max", "pids.max", "cpu.max"], "")
        files |= {
            "cgroup.controllers": "cpu memory pids",
            "memory.events": "oom 0\noom_kill 0\n",
            "pids.events": "max 0",
        }
        for name, text in files.items():
            Path(folder, name).write_text(text)

    def make(name, *, dir_fd):
        mkdir(name, dir_fd=dir_fd)
        furnish(f"/proc/self/fd/{dir_fd}/{name}")

    mkdir(folder := tmp_path / "scope")
    furnish(folder)
    monkeypatch.setattr(os, "mkdir", make)
    return folder


def test_version_2_with_delegation(unified):
    (unified / "cgroup.procs").write_text(str(os.getpid()))
    groups = cgroups.Groups({"": str(unified)}, os.getpid(), 1 << 30)
    group = cgroups.Group(groups)
    group.limit(1 << 26, 10, 1.5)
    group.admit(77)
    (lane,) = unified.glob("mea-sandboxes-*/*/")
    written = [(lane / name).read_text() for name in ("memory.max", "pids.max", "cpu.max", "cgroup.procs")]
    assert written == [str(1 << 26), "12", "150000 100000", "77"]
    assert (unified / "mea-driver/cgroup.procs").read_text() == str(os.getpid())
    assert (unified / "cgroup.subtree_control").read_text() == "+memory +pids +cpu"
    assert group.tripped() is None
    (lane / "memory.events").write_text("oom 1\noom_kill 1\n")
    assert group.tripped() == "memory"


def test_a_version_2_group_that_others_share_is_left_alone(unified):
    (unified / "cgroup.procs").write_text(f"{os.getpid()}\n{os.getppid()}\n")
    assert not cgroups.Groups({"": str(unified)}, os.getpid(), 1 << 30)
    assert not list(unified.glob("*/"))
