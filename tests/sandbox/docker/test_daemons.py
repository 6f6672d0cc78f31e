"""Daemons of other kinds: one that can't see our files, a rootless one, and one that stalls."""

import contextlib
import functools
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import engine as engines
import users
from commandline import document, plan_file
from engine import IMAGE
from mea.sandbox.backends import open_sandbox
from mea.sandbox.conformance import PROBES, examine
from mea.sandbox.docker import warm
from mea.sandbox.docker.stream import Stream
from mea.sandbox.files import remove
from mea.sandbox.protocol import Bind, Launch, Limits, SandboxError, Stop
from mea.sandbox.rig import Rig
from projects import contract
from waiting import until

AS_USER = """
import json, os, pathlib, sys
from mea.sandbox.backends import open_sandbox
from mea.sandbox.conformance import PROBES, examine
from mea.sandbox.files import remove
from mea.sandbox.protocol import Bind, Launch
opener = lambda state, project: open_sandbox("docker", state, project, image=sys.argv[1])
for probe in PROBES:
    if probe.name in sys.argv[2:]:
        assert (found := examine(probe, opener, pathlib.Path.cwd())).verdict == "pass", found
(tree := pathlib.Path("state/tree").absolute()).mkdir(parents=True)
sandbox = opener(tree.parent, "/project")
script = "mkdir -p d/e && echo x > d/e/f && chmod 0 d/e"
assert sandbox.run(Launch(("sh", "-c", script), "/project", (Bind(str(tree), "/project", True),), 60)).exit_code == 0
first, second = (sandbox.run(Launch(("sh", "-c", "echo $$"), "/", (Bind(str(tree), "/project"),), 60)) for _ in "12")
assert sandbox.daemon.rootless or int(second.output) == int(first.output) + 1, "the container was not used again"
sandbox.close()
assert os.getuid() == (tree / "d/e").stat().st_uid != 0
remove(tree)
assert not tree.exists()
print(sandbox.daemon.rootless, sandbox.sees_files)
"""


@pytest.fixture(scope="module")
def blind_engine(tmp_path_factory):
    hide = 'mount -t tmpfs none "$0" && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", hide, tmp_path_factory.getbasetemp()]
    with engines.started(wrapper=wrapper) as running:
        yield running


@pytest.fixture
def blind(blind_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", blind_engine.host)
    return blind_engine


@pytest.mark.parametrize("name", ["host_is_hidden", pytest.param("ports", marks=pytest.mark.registry)])
def test_conformance_on_a_daemon_that_cannot_see_the_state(blind, tmp_path, name):
    (probe,) = (probe for probe in PROBES if probe.name == name)
    found = examine(probe, functools.partial(open_sandbox, "docker", image=IMAGE), tmp_path)
    assert found.verdict == "pass", found.detail


def test_files_are_copied_in_and_changes_back(blind, project, mea_home):
    project.commit({"keep": "kept\n", "gone": "", "d/old": "old\n"})
    script = "cat keep > copy && chmod +x copy && ln copy hard && rm gone && rm -r d && ln -s /etc d"
    script += " && echo > $(printf 'n\\377')"
    plan = plan_file(project, contract("a", script, ["copy", "hard", "gone", "d", "n*"], "grep -q kept hard"))
    assert document(project, "run", plan, "--image", IMAGE)["status"] == "completed"
    assert sorted(os.listdir(project)) == [".git", "copy", "d", "hard", "keep", "n\udcff"]
    assert (project / "hard").read_text() == "kept\n" and os.access(project / "copy", os.X_OK)
    assert os.readlink(project / "d") == "/etc"
    assert blind.containers(mea_home) == blind.volumes(mea_home) == []


def test_times_and_second_names_come_back(blind, project):
    project.commit({"lib/x.log": "kept\n"}).commit({".gitignore": "*.log\n"})
    script = "mv lib pkg && ln -s nowhere pkg/one && ln pkg/one pkg/two"
    setup = {"run": "mkdir built && touch -d 2001-06-01 built/old", "outputs": ["built"]}
    check = "test $(date -r built/old +%Y) = 2001"
    plan = plan_file(project, contract("a", script, ["lib", "pkg"], check), setup=setup)
    assert document(project, "run", plan, "--image", IMAGE)["status"] == "completed"
    assert project.read("pkg/x.log") == "kept\n" and os.readlink(project / "pkg/two") == "nowhere"


def test_the_work_of_a_command_that_was_told_to_stop_comes_back(blind, open_rig):
    """That is how an agent ends when it lingers after its reply, or has spent its share."""
    rig = open_rig()
    launch = Launch(("sh", "-c", "echo done > work; echo up; sleep 100"), "/", (rig.snapshot(),), 100)
    with contextlib.closing(Stop()) as stop:
        launch = replace(launch, cwd=str(rig.project), on_output=lambda _: stop.set())
        assert rig.sandbox.run(launch, stop).ending == "cancelled"
    assert (rig.tree / "work").read_text() == "done\n"


def test_two_mounts_may_share_a_file(blind, open_rig, tmp_path):
    for name in ("monday", "tuesday"):
        (tmp_path / name).mkdir()
    (tmp_path / "monday/data").write_text("same")
    os.link(tmp_path / "monday/data", tmp_path / "tuesday/data")
    rig, days = open_rig(), [Bind(str(tmp_path / name), f"/{name}") for name in ("monday", "tuesday")]
    rig.holds("grep -q same /monday/data", "grep -q same /tuesday/data", mounts=(rig.snapshot(), *days))


def test_a_filler_is_ended_on_the_daemons_disk(blind, open_rig, tmp_path):
    rig = open_rig()
    assert rig.sandbox.sees_files is False
    (tmp_path / "input").write_text("given")
    rig.holds(
        "grep -q given /input", "! echo > /input", mounts=(rig.snapshot(), Bind(str(tmp_path / "input"), "/input"))
    )
    for tail in ("sleep 50", "true"):
        assert rig.launch(f"head -c 9000000 /dev/zero > f; {tail}", limits=Limits(disk=1 << 20)).ending == "disk"
        assert os.listdir(rig.tree) == []


@pytest.fixture
def seen(blind):
    """A rig in a folder that even this daemon can see, so that its containers are warm."""
    folder = engines.private_folder()
    (tree := folder / "state/tree").mkdir(parents=True)
    yield lambda: Rig(open_sandbox("docker", tree.parent, "/project", image=IMAGE), tree.parent, Path("/project"), tree)
    remove(folder)


@pytest.mark.parametrize("opener", ["seen", pytest.param("open_rig", marks=pytest.mark.registry)])
def test_a_stalled_daemon_gives_a_fault_and_no_second_container(blind, opener, request, monkeypatch):
    def stall(_):
        """Only now is each wait cut to a hundredth, so that a busy daemon is never taken for a stalled one."""
        rig.sandbox._api.timeout /= 100
        for stream in streams:
            if stream.fileno() >= 0 and (seconds := stream._socket.gettimeout()):
                stream.wait_at_most(seconds / 100)
        os.kill(blind.pid, signal.SIGSTOP)

    streams = []
    monkeypatch.setattr(warm, "Stream", lambda attached: streams.append(Stream(attached)) or streams[-1])
    monkeypatch.setenv("MEA_DOCKER_TIMEOUT", "100")
    rig = request.getfixturevalue(opener)()
    until(lambda: not blind.containers(rig.state))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(rig.launch, "echo up; sleep 100", on_output=stall)
        try:
            with pytest.raises(SandboxError, match="daemon stalled"):
                running.result()
            with pytest.raises(SandboxError, match="stalled when asked to remove"):
                rig.launch("touch again")
        finally:
            os.kill(blind.pid, signal.SIGCONT)
    assert rig.sandbox._api.timeout == 1
    created = blind.api.events(since=1, until=int(time.time()) + 1, filters={"event": "start"}, decode=True)
    assert sum(event["Actor"]["Attributes"].get("mea.state") == str(rig.state) for event in created) == 2
    rig.sandbox.close()
    until(lambda: not blind.containers(rig.state) and not blind.volumes(rig.state))
    assert os.listdir(rig.tree) == []


@pytest.mark.parametrize("probes", [("disk_limit",), pytest.param(("writes", "leftovers"), marks=pytest.mark.registry)])
def test_rootful_output_belongs_to_an_ordinary_user(tmp_path, probes):
    with engines.started(f"--group={users.GID}") as running:
        done = users.run_python(AS_USER, IMAGE, *probes, folder=tmp_path, env={"DOCKER_HOST": running.host})
    assert done.stdout == "False True\n", done.stderr


ROOTLESS = """
set -e
echo "tester:x:$1:$2::/:/bin/sh" | cat /etc/passwd - > passwd
echo tester:200000:65536 > subid
for pair in passwd:passwd subid:subuid subid:subgid; do mount --bind ${pair%:*} /etc/${pair#*:}; done
uid=$1 gid=$2
shift 2
exec setpriv --reuid $uid --regid $gid --clear-groups \\
    rootlesskit --copy-up=/run --propagation=rslave sh -c 'rm -f /run/docker /run/containerd; exec "$@"' sh "$@"
"""


@pytest.mark.parametrize(
    "probes",
    [("writes", "memory_limit"), pytest.param(("privileges", "ports", "process_limit"), marks=pytest.mark.registry)],
)
def test_rootless_output_belongs_to_the_user(probes):
    if engines.missing() or not (shutil.which("rootlesskit") and shutil.which("newuidmap")):
        pytest.skip("needs root, and Debian's docker.io, rootlesskit and uidmap")
    folder = engines.private_folder()
    os.chown(folder, users.UID, users.GID)
    (work := folder / "work").mkdir()
    wrapper = ["unshare", "--mount", "--net", "sh", "-c", ROOTLESS, "sh", str(users.UID), str(users.GID)]
    with engines.started(wrapper=wrapper, folder=folder) as running:
        done = users.run_python(AS_USER, IMAGE, *probes, folder=work, env={"DOCKER_HOST": running.host})
    assert done.stdout == "True True\n", done.stderr
