"""Containers that serve several launches. The conformance suite shows that nothing carries; these show the reuse."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from mea.runtime import checks
from mea.sandbox.docker.warm import changeable
from mea.sandbox.protocol import Limits, Outcome, SandboxError
from waiting import until

WHERE = "echo $$"


def is_new(outcome):
    """The first command in a container is its process 2, or near it: runc's own threads take a few numbers."""
    return int(outcome.output.split()[0]) < 20


def age(rig, **env):
    assert rig.run("for n in $(seq 30); do (:); done", **env).exit_code == 0


def test_a_clean_container_is_used_again_and_a_touched_one_is_not(engine, rig):
    age(rig)
    assert rig.run("setsid sleep 99 & echo a > file; head -c 300000 /dev/zero; exit 7").exit_code == 7
    assert not is_new(rig.run(f"{WHERE}; touch /tmp/x; rm /tmp/x"))
    assert is_new(rig.run(WHERE))
    age(rig)
    assert rig.run("sleep 9", timeout=0.05).ending == "timeout"
    assert is_new(rig.run(WHERE))
    until(lambda: len(engine.containers(rig.state)) == 1)


def test_an_auditor_never_gets_an_executors_container(rig):
    age(rig, **checks.EXECUTOR_ENV)
    assert is_new(rig.run(WHERE, **checks.SCRATCH_ENV))
    assert is_new(rig.run(WHERE, rig.snapshot(writable=False), **checks.EXECUTOR_ENV))
    assert not is_new(rig.run(WHERE, **checks.EXECUTOR_ENV))


def test_a_launch_can_ask_for_a_container_to_itself(rig):
    age(rig)
    assert is_new(rig.launch(WHERE, alone=True))


def test_a_command_cannot_reach_process_1(rig):
    age(rig)
    reach = [f"! true {way} /proc/1/{name}" for way in "<>" for name in ("mem", "fd/0", "fd/1")]
    rig.holds("kill -9 1", "true < /proc/$$/mem", *reach, "! cat /proc/1/environ")
    assert not is_new(rig.run(WHERE))


def test_each_launch_is_measured_alone(rig):
    heavy = rig.run("dd if=/dev/zero of=/dev/null bs=40M count=50")
    light = rig.run(":")
    assert light.cpu_seconds < heavy.cpu_seconds / 2 and light.peak_memory < 20 << 20 < heavy.peak_memory


def test_orphans_are_reaped_while_the_command_runs(rig):
    orphans = "for n in $(seq 100); do (true &); done"
    gone = "until set -- /proc/[0-9]*; [ $# -le 3 ]; do sleep 0.01; done"
    assert rig.launch(f"{orphans}; {gone}") == Outcome("exited", 0, b"")


@pytest.mark.registry
def test_a_flood_is_ended(rig):
    flood = "( n=0; while [ $n -lt 1100 ]; do sleep 50 & n=$((n + 1)); done ); sleep 50"
    assert rig.launch(flood, limits=Limits(processes=1024)).ending == "processes"


def test_a_container_that_is_killed_is_replaced_when_idle_and_a_fault_when_busy(engine, rig):
    def kill():
        (found,) = until(lambda: len(found := engine.containers(rig.state)) == 1 and found)
        os.kill(engine.api.inspect_container(found)["State"]["Pid"], signal.SIGKILL)
        engine.api.wait(found)

    age(rig)
    kill()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(rig.run, "touch up; sleep 50")
        rig.wait_for("up", running)
        kill()
        with pytest.raises(SandboxError, match="stopped while its command ran"):
            running.result()


def test_what_can_change_is_read_from_the_mounts():
    points = {"/": "ro", "/proc": "rw", "/tmp": "rw", "/tmp/a\\040b/p": "rw", "/tmp/a\\040b/p/d/e": "ro", "/x/y": "ro"}
    table = "".join(f"1 1 0:1 / {point} {access},nosuid - tmpfs none rw\n" for point, access in points.items())
    assert changeable(table.encode(), ["/tmp/a b/p"]) == ["/dev/pts/ptmx", "/tmp", "/tmp/a b"]
