"""Ray takes seconds to start, so each test runs several scenarios, in a namespace with no way out."""

import asyncio
import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

import isolated
from mea.runtime import MeaError, run_async
from projects import Folder, Signal, contract, on_disk, statuses

# Otherwise Ray looks for a route to a public address, to learn this machine's own.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "made-up-token"}
IMPATIENT = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1500",
    "RAY_health_check_failure_threshold": "3",
}
FILES = {
    "notes": "one\n\n\n\ntwo\n",
    "old/file": "old\n",
    "data/large": bytes(range(256)) * 30_000,
    "psutil.py": "raise SystemExit('a worker imported the project')\n",
}
CONTRACTS = [
    contract("top", "sed -i s/one/1/ notes", shared=["notes"], checks="grep 1 notes"),
    contract("bottom", "sed -i s/two/2/ notes", shared=["notes"], checks="grep 2 notes"),
    contract("move", "mv old new && ln -s file new/link && chmod +x new/file", ["old", "new"], "test -x new/link"),
    contract("double", "cat data/large data/large > data/double", ["data/double"], "test -s data/double"),
    contract("sum", "cksum data/double > sum", ["sum"], "cksum data/double | cmp - sum", needs=["double"]),
    contract("variables", "env | sort > variables", ["variables"]),
    contract("stray", "touch elsewhere", ["here"]),
    contract("false", "touch claim", ["claim"], "false"),
]


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def processes(text=""):
    """The others in this namespace, found by their command line."""
    found = psutil.process_iter(["cmdline"])
    others = [process for process in found if process.pid not in (1, os.getpid()) and process.info["cmdline"]]
    return [process for process in others if " ".join(process.info["cmdline"]).startswith(text)]


def ray_folders():
    return set(Path("/tmp").glob("mea-ray-*"))


def same_as_embedded(project, ray):
    """Returns the report of the run on Ray."""
    outcomes = []
    for place in (None, ray):
        subprocess.run(["find", project.path, "-mindepth", "1", "-delete"], check=True)
        report = project.write(FILES).run(*CONTRACTS, guards=["test -f notes"], ray=place)
        outcomes.append((statuses(report), report.tree, on_disk(project)))
    assert outcomes[0][0] == outcomes[1][0], report
    assert outcomes[0] == outcomes[1], project.read("variables")
    assert [name for name, status in statuses(report).items() if status != "verified"] == ["stray", "false"]
    assert "RAY" not in project.read("variables")
    return report


def nodes_of(report):
    return {attempt.node for found in report.contracts for attempt in found.attempts}


def all_at_once_then_killed(folder, ray):
    """More jobs than cores meet in one worker. Killing it costs each of them one recorded rerun, and no other."""
    project, gate, jobs = Folder(folder / "killed"), Signal(folder / "gate"), os.cpu_count() + 3
    command = f"sleep 999 & {gate.wait}; echo once >> {{item}}"
    each = contract("job", command, ["{item}"], each=[f"f{n}" for n in range(jobs)], mounts=gate.mounts)

    def waiting():
        return {process.pid for process in processes("sleep 999")}

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(project.run, each, jobs=jobs, ray=ray)
        try:
            first = until(lambda: len(found := waiting()) == jobs and found)
            (worker,) = processes("ray::_Actor")
            worker.kill()
            until(lambda: len(found := waiting()) == jobs and not found & first)
        finally:
            gate.give()
    for found in running.result().contracts:
        assert (found.status, [attempt.cause for attempt in found.attempts]) == ("verified", ["lost", None])
        assert project.read(found.changed[0]) == "once\n"


def cancelled(folder, ray):
    async def cancel():
        plan = {"contract": [contract("slow", "sleep 999")]}
        task = asyncio.create_task(run_async(plan, Folder(folder / "cancelled").path, ray=ray))
        await asyncio.to_thread(until, lambda: processes("sleep 999"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert not processes("sleep 999")


def handlers():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), faulthandler.is_enabled()


def on_local(folder):
    folder, before = Path(folder), handlers()
    project = Folder(folder / "project")
    os.chdir(project.path)
    (node,) = nodes_of(same_as_embedded(project, "local"))
    assert len(bytes.fromhex(node)) == 28
    assert not processes()

    from mea.runtime.clusterlink import connected

    with connected("local"):
        import ray

        all_at_once_then_killed(folder, "local")
        cancelled(folder, "local")
        assert ray.is_initialized()
        assert not ray.get_runtime_context().runtime_env.get("working_dir")
        listening = {found.laddr.ip for found in psutil.net_connections() if found.status == "LISTEN"}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
        assert not [process for process in processes() if "dashboard.py" in " ".join(process.info["cmdline"])]
        stranger = f"from ray._raylet import GcsClient; GcsClient('{ray.get_runtime_context().gcs_address}')"
        tried = subprocess.run([sys.executable, "-P", "-c", stranger], env=os.environ | TOKEN, capture_output=True)
        assert b"AuthenticationError" in tried.stderr, tried
    assert not processes()
    assert handlers() == before
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_our_own_instance(tmp_path):
    long = tmp_path / "t".ljust(149 - len(str(tmp_path)), "t")
    long.mkdir()
    before = ray_folders()
    done = isolated.call(on_local, tmp_path / "user", tmp_path, env={"MEA_HOME": tmp_path / "state", "TMPDIR": long})
    assert (done.stdout, done.stderr) == ("", "")
    assert not list(long.iterdir())
    assert ray_folders() <= before


@contextlib.contextmanager
def head_apart(state, *hidden):
    """A head that keeps its state in `state`, and to which the `hidden` folders are empty."""
    hide = "".join(f"mount -t tmpfs none '{path}' && " for path in hidden)
    with subprocess.Popen(
        ["unshare", "-m", "sh", "-c", hide + 'exec "$0" -m mea.runtime.clusterhead', sys.executable],
        env=os.environ | {"MEA_HOME": str(state)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as head:
        yield head.stdout.readline().strip()


SECOND_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig
params = RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=80 << 20,
    include_log_monitor=False, resource_isolation_config=ResourceIsolationConfig(),
)
print(Node(params, head=False).node_id, flush=True)
sys.stdin.read()
"""


def second_node_falls_silent(folder, address):
    """Ray gives one job to each core of two nodes. The second node's job runs again on the first."""
    import ray

    project, gate = Folder(folder / "silent"), Signal(folder / "gate")
    jobs = int(ray.cluster_resources()["CPU"]) + 1
    each = contract("job", f"sleep 999 & {gate.wait}; echo once >> {{item}}", ["{item}"], mounts=gate.mounts)
    with (
        subprocess.Popen(
            [sys.executable, "-c", SECOND_NODE, address],
            env=os.environ | {"MEA_HOME": str(folder / "second")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as second,
        ThreadPoolExecutor(1) as thread,
    ):
        node = second.stdout.readline().strip()
        running = thread.submit(project.run, each | {"each": [f"f{n}" for n in range(jobs)]}, jobs=jobs, ray=address)
        try:
            until(lambda: len(processes("sleep 999")) == jobs)
            silent = psutil.Process(second.pid).children(recursive=True)
            for process in silent:
                process.suspend()
        finally:
            gate.give()
        report = running.result()
        for process in silent:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    causes = sorted([attempt.cause or "" for attempt in found.attempts] for found in report.contracts)
    assert causes == [[""]] * (jobs - 1) + [["lost", ""]]
    assert node not in nodes_of(report)
    assert {project.read(f"f{n}") for n in range(jobs)} == {"once\n"}


def on_an_address(folder):
    folder = Path(folder)
    project, state = Folder(folder / "private/project"), folder / "node"
    with head_apart(state, folder / "private") as address:
        os.environ["RAY_AUTH_TOKEN"] = "wrong"
        with pytest.raises(MeaError, match="RAY_AUTH_TOKEN"):
            project.run(CONTRACTS[-1], ray=address)
        os.environ.update(TOKEN)

        import ray

        report = same_as_embedded(project, address)
        assert not ray.is_initialized()
        assert len(list(state.glob("projects/*/large/*"))) == 2

        # From here on the connection is the calling program's.
        ray.init(address, logging_level="CRITICAL", log_to_driver=False)
        assert nodes_of(report) == {node["NodeID"] for node in ray.nodes()}
        cancelled(folder, address)
        until(lambda: not processes("ray::_Actor") and ray.available_resources() == ray.cluster_resources())
        assert not list(state.glob("projects/*/snapshots/scratch/*"))

        second_node_falls_silent(folder, address)

        state.rename(folder / "moved")
        state.touch()
        with pytest.raises(MeaError, match=r"Ray node \w+: Can't keep state in"):
            project.run(CONTRACTS[-1], ray=address)
        assert ray.is_initialized()
        ray.shutdown()


def test_a_node_that_shares_no_files(tmp_path):
    env = {"MEA_HOME": tmp_path / "private/state", **TOKEN, **LOOPBACK, **IMPATIENT}
    isolated.call(on_an_address, tmp_path / "user", tmp_path, env=env)


def driver_killed(folder):
    code = "import projects as p; p.Folder('project').run(p.contract('slow', 'sleep 999'), ray='local')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder) as driver:
        until(lambda: processes("sleep 999"))
        driver.kill()
    until(lambda: not processes())


def test_a_killed_driver_leaves_nothing_behind(tmp_path):
    before = ray_folders()
    isolated.call(driver_killed, tmp_path / "user", tmp_path)
    assert ray_folders() <= before


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


def bad_addresses(folder):
    project = Folder(Path(folder, "project"))
    with HTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for address, message in {
            "127.0.0.1:6379": "Can't reach Ray at 127.0.0.1:6379: Connection refused",
            "head": "not a Ray address",
            "127.0.0.1:port": "not a Ray address",
            "auto": "Can't join Ray at auto",
            f"127.0.0.1:{server.server_port}": "not Ray's head",
        }.items():
            with pytest.raises(MeaError, match=message):
                project.run(CONTRACTS[-1], ray=address)


def test_an_address_with_no_ray_is_a_clear_error(tmp_path):
    env = {"RAY_TMPDIR": tmp_path, **TOKEN, **LOOPBACK}
    done = isolated.call(bad_addresses, tmp_path / "user", tmp_path, env=env)
    assert (done.stdout, done.stderr) == ("", "")
