import contextlib
import hashlib
import json
import os
import random
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from docker.context import ContextAPI

from commandline import document, plan_file
from engine import IMAGE, busybox
from mea.sandbox.backends import reclaim
from mea.sandbox.protocol import Launch, Limits, Outcome, SandboxError
from mea.sandbox.rig import bind_socket
from projects import contract
from waiting import until

DRIVER = """
import pathlib, sys
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Bind, Launch
state = pathlib.Path(sys.argv[1])
sandbox = open_sandbox("docker", state, "/project", image=sys.argv[2])
sandbox.run(Launch(("sh", "-c", sys.argv[3]), "/project", (Bind(str(state / "tree"), "/project", True),), 100))
"""
FOREVER = "while :; do echo >> beat; sleep 0.05; done"


def test_a_plan_runs_in_an_image_and_leaves_no_container(engine, project, mea_home):
    project.commit({"a": "old\n"})
    plan = plan_file(
        project, contract("a", "test -x /bin/busybox && echo new > a", ["a"], "grep -q new a && ! touch a")
    )
    report = document(project, "run", plan, "--image", IMAGE)
    assert (report["status"], report["sandbox"]) == ("completed", "docker")
    assert (project / "a").read_text() == "new\n"
    assert engine.containers(mea_home) == []


@pytest.mark.parametrize(
    ("choice", "name"), [("auto", "bwrap+docker"), pytest.param("docker", "docker", marks=pytest.mark.registry)]
)
def test_contracts_without_an_image_keep_the_hosts_toolchain(engine, project, choice, name):
    project.commit({"a": ""})
    inside = contract("inside", "! command -v git && echo 1 > one", ["one"], "! command -v git", image=IMAGE)
    outside = contract("outside", "git status && echo 2 > two", ["two"], "git --version")
    report = document(project, "run", plan_file(project, inside, outside), "--sandbox", choice)
    assert (report["status"], report["sandbox"]) == ("completed", name)


def test_auto_falls_back_to_docker_or_diagnoses_both(engine, open_rig, tmp_path, monkeypatch, capsys):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n")
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    rig = open_rig("auto", None)
    assert rig.sandbox.name == "docker" and "Docker is used" in capsys.readouterr().err
    rig.holds("git --version", "python3 -c 'import socket; socket.create_server((\"localhost\", 0))'")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(SandboxError, match=r"(?s)uid map: Permission denied.*Docker does not answer.*start Docker"):
        open_rig("auto", None)


@pytest.mark.parametrize(
    ("choice", "image", "message"),
    [
        ("docker:kata", IMAGE, "no runtime named 'kata'"),
        ("docker:", IMAGE, "no sandbox named"),
        ("bwrap", IMAGE, "needs Docker"),
        ("docker", "../../info", "not the name of an image"),
        ("docker", "mea-absent", "mea image build"),
    ],
)
def test_bad_choices(engine, open_rig, choice, image, message):
    with pytest.raises(SandboxError, match=message):
        open_rig(choice, image)


def test_an_image_without_a_shell_is_refused(engine, open_rig):
    engine.api.import_image_from_data(busybox(without=["sh"]), "mea-test-no-shell")
    with pytest.raises(SandboxError, match="needs /bin/sh"):
        open_rig(image="mea-test-no-shell")


def test_an_images_own_settings_gain_it_nothing(engine, open_rig):
    changes = ["USER 77", 'ENTRYPOINT ["false"]', "VOLUME /data", "WORKDIR /bin", "ENV KEPT=yes"]
    engine.api.import_image_from_data(busybox(), "mea-test-odd", changes=changes)
    rig = open_rig(image="mea-test-odd")
    rig.holds(f"[ $(id -u) = {os.getuid()} ]", "grep -q '^tmpfs /data ' /proc/mounts", '[ "$KEPT" = yes ]')
    rig.holds("! touch /bin/x", "! touch /dev/x", "[ $(ls /sys/class/net) = lo ]", "grep -q init /proc/1/comm")


def test_the_daemon_never_records_a_command_or_its_variables(engine, rig):
    until(lambda: not engine.containers(rig.state))  # The trial's is removed in the background.
    with ThreadPoolExecutor(1) as pool:
        script = "touch up; until [ -e go ]; do sleep 0.02; done; echo $KEY; : word-of-the-command"
        running = pool.submit(rig.launch, script, env={"KEY": "canary-value", "odd.name": "x"})
        rig.wait_for("up", running)
        described = json.dumps([engine.api.inspect_container(found) for found in engine.containers(rig.state)])
        (rig.tree / "go").touch()
    assert running.result().output == b"canary-value\n"
    assert "mea.owner" in described and "canary-value" not in described and "word-of" not in described


def test_launches_that_clear_up_after_one_fault_do_not_fail_each_other(engine, rig):
    engine.api.start(engine.api.create_container(IMAGE, "sleep 99", name=(name := f"left-{uuid.uuid4().hex}")))
    rig.sandbox._doubtful.add(name)
    with ThreadPoolExecutor(3) as pool:
        assert [outcome.exit_code for outcome in pool.map(rig.run, ["true"] * 3)] == [0] * 3
    assert not engine.api.containers(all=True, filters={"name": name})


def test_a_context_is_honoured_and_an_unknown_one_refused(engine, open_rig, tmp_path, monkeypatch):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.json").write_text('{"currentContext": "other"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
    ContextAPI.create_context("other", host=engine.host)
    assert ContextAPI.get_current_context().Host.endswith(engine.host)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.delenv("DOCKER_HOST")
    open_rig().holds("[ -x /bin/busybox ]")
    monkeypatch.setenv("DOCKER_CONTEXT", "misspelt")
    with pytest.raises(SandboxError, match="no context named 'misspelt'"):
        open_rig()


def test_ports_carry_large_and_parallel_streams_in_a_bare_image(rig):
    data = random.Random(0).randbytes(3_000_000)
    (rig.tree / "data").write_bytes(data)

    def echo():
        with server.accept()[0] as peer, peer.makefile("rb") as incoming:
            peer.sendall(incoming.read()[::-1])

    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor(4) as pool:
        bind_socket(server, path := str(rig.state / "s"))
        server.listen()
        server.settimeout(60)
        for _ in range(4):
            pool.submit(echo)
        script = "for n in 1 2 3 4; do nc localhost 80 < data | sha256sum & done; wait; nc localhost 81 < /dev/null"
        outcome = rig.launch(script, ports={80: path, 81: str(rig.state / "nobody")})
    assert outcome.output.decode() == f"{hashlib.sha256(data[::-1]).hexdigest()}  -\n" * 4


def test_a_reader_that_stalls_does_not_hold_up_the_timeout(rig):
    reader, writer = os.pipe()
    outcome = rig.launch("yes", stdout=writer, timeout=0.5)
    os.close(reader)
    os.close(writer)
    assert outcome.ending == "timeout"


def test_a_terminal(engine, tmp_path):
    ours, theirs = os.openpty()
    (tmp_path / "tree").mkdir()
    driver = DRIVER.replace(", 100)", ", 100, terminal=True)")
    argv = [sys.executable, "-c", driver, tmp_path, IMAGE, "test -t 0 && echo ready && read a && echo $a > typed"]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs) as process:
        os.close(theirs)
        seen = b""
        while b"ready" not in seen:
            seen += os.read(ours, 1000)
        os.write(ours, b"hello\r")
    os.close(ours)
    assert (process.returncode, (tmp_path / "tree/typed").read_text()) == (0, "hello\n")


@pytest.mark.needs("runsc")
def test_gvisor(engine, open_rig):
    rig = open_rig("docker:runsc")
    outcome = rig.launch("dmesg | grep -c 'Starting gVisor'; echo x > file; exit 3")
    assert outcome == Outcome("exited", 3, b"1\n") and (rig.tree / "file").read_text() == "x\n"


@contextlib.contextmanager
def driver(state, script):
    (state / "tree").mkdir(parents=True, exist_ok=True)
    with subprocess.Popen([sys.executable, "-c", DRIVER, state, IMAGE, script]) as process:
        try:
            until((state / "tree/beat").exists)
            yield process
        finally:
            process.kill()


def test_a_killed_driver_takes_its_container_along_even_if_the_command_resists(engine, tmp_path):
    with driver(tmp_path, f"kill -STOP -1; {FOREVER}"):
        assert engine.containers(tmp_path)
    until(lambda: not engine.containers(tmp_path) and os.listdir(tmp_path / "docker") == ["lock"])


def test_leftovers_are_reclaimed_and_nobody_elses(engine, rig):
    foreign = engine.api.create_container(IMAGE, "true", labels={"mea.owner": "another-machine"})
    with ThreadPoolExecutor(1) as pool:
        living = pool.submit(rig.launch, "touch up; until [ -e go ]; do sleep 0.02; done")
        rig.wait_for("up", living)
        with driver(rig.state, FOREVER) as process:
            for heir in psutil.Process(process.pid).children():
                heir.kill()
        # With no process of mea's left, the container still stops.
        until(lambda: sorted(found["State"] for found in engine.containers(rig.state)) == ["exited", "running"])
        assert reclaim(rig.state) == 1
        assert [found["State"] for found in engine.containers(rig.state)] == ["running"]
        (rig.tree / "go").touch()
    assert living.result().exit_code == 0
    engine.api.remove_container(foreign)


def test_reclaiming_loads_no_sdk_when_nothing_is_left(tmp_path):
    script = (
        "import pathlib, sys; from mea.sandbox.backends import reclaim; state = pathlib.Path(sys.argv[1]);"
        "assert reclaim(state) == 0; (state / 'docker').mkdir(); assert reclaim(state) == 0;"
        "assert 'docker' not in sys.modules; import mea.sandbox.docker.backend;"
        "assert not {'mea.sandbox.kernel', 'mea.sandbox.bwrap'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_a_memory_limit_that_docker_refuses(rig):
    with pytest.raises(SandboxError, match="Raise `memory`"):
        rig.sandbox.run(Launch(("true",), "/", (), 60, limits=Limits(memory=1000)))
