"""Ray takes seconds to start, so each test runs several scenarios, in a namespace with no way out."""

import asyncio
import faulthandler
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import psutil
import pytest

import isolated
from clusters import CONTRACTS, FILES
from mea.runtime import MeaError, run_async
from projects import Folder, Signal, contract, on_disk, statuses
from waiting import until

# Otherwise Ray looks for a route to a public address, to learn this machine's own.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "made-up-token"}
VARIABLES = contract("variables", "env | grep -v IDEMPOTENCY | sort > variables", ["variables"])


def processes(text=""):
    """The others in this namespace, found by their command line."""
    found = psutil.process_iter(["cmdline"])
    others = [process for process in found if process.pid not in (1, os.getpid()) and process.info["cmdline"]]
    return [process for process in others if " ".join(process.info["cmdline"]).startswith(text)]


def ray_folders():
    """Those of the nodes in this namespace. Other tests have theirs in the same /tmp."""
    arguments = " ".join(word for process in processes() for word in process.info["cmdline"])
    return set(map(Path, re.findall(r"/tmp/mea-ray-\w+", arguments)))


def same_as_embedded(project, ray):
    """Returns the report of the run on Ray."""
    outcomes = []
    for place in (None, ray):
        subprocess.run(["find", project.path, "-mindepth", "1", "-delete"], check=True)
        report = project.write(FILES).run(VARIABLES, *CONTRACTS, guards=["test -f notes"], ray=place)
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


async def closed_while_reserving():
    """Nothing is left for later: Ray answers a call that follows its shutdown by starting a cluster of its own."""
    import ray

    from mea.scheduler.onray import head, leases

    def late(*arguments, **options):
        asked.set()
        closed.wait()
        return ray.util.placement_group(*arguments, **options)

    asked, closed, calls = threading.Event(), threading.Event(), head.Head()
    reservations = leases.Leases(calls, {"CPU": 1}, ())
    with mock.patch.object(leases, "placement_group", late):
        taking = asyncio.create_task(reservations.take())
        await asyncio.to_thread(asked.wait)
    taking.cancel()
    reservations.close()
    closed.set()
    calls.close()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def handlers():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), faulthandler.is_enabled()


def few_processes(folder, ray):
    """Ray starts no process for a job, however many there are."""
    counts = []
    each = contract("job", "touch {item}", ["{item}"], each=[f"f{n}" for n in range(500)])
    report = Folder(folder / "many").run(each, jobs=8, ray=ray, observer=lambda *_: counts.append(len(psutil.pids())))
    assert report.status == "completed"
    assert max(counts) < 100
    until(lambda: not processes("ray::_Actor"))  # Ray kills it in its own time.
    assert len(processes("ray::")) <= 2, processes()


def on_local(folder):
    folder, before = Path(folder), handlers()
    project = Folder(folder / "project")
    os.chdir(project.path)
    (node,) = nodes_of(same_as_embedded(project, "local"))
    assert len(bytes.fromhex(node)) == 28
    assert not processes()

    from mea.runtime.cluster.connection import connected

    with connected("local"):
        import ray

        all_at_once_then_killed(folder, "local")
        cancelled(folder, "local")
        asyncio.run(closed_while_reserving())
        few_processes(folder, "local")
        assert ray.is_initialized()
        assert not ray.get_runtime_context().runtime_env.get("working_dir")
        listening = {found.laddr.ip for found in psutil.net_connections() if found.status == "LISTEN"}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
        assert not [process for process in processes() if "dashboard.py" in " ".join(process.info["cmdline"])]
        stranger = f"from ray._raylet import GcsClient; GcsClient('{ray.get_runtime_context().gcs_address}')"
        tried = subprocess.run([sys.executable, "-P", "-c", stranger], env=os.environ | TOKEN, capture_output=True)
        assert b"AuthenticationError" in tried.stderr, tried
        (kept,) = ray_folders()
    assert not processes() and not kept.exists()
    assert handlers() == before
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_our_own_instance(tmp_path):
    long = tmp_path / "t".ljust(149 - len(str(tmp_path)), "t")
    long.mkdir()
    done = isolated.call(on_local, tmp_path / "user", tmp_path, env={"MEA_HOME": tmp_path / "state", "TMPDIR": long})
    assert (done.stdout, done.stderr) == ("", "")
    assert not list(long.iterdir())


def driver_killed(folder):
    code = "import projects as p; p.Folder('project').run(p.contract('slow', 'sleep 999'), ray='local')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder) as driver:
        until(lambda: processes("sleep 999"))
        (kept,) = ray_folders()
        driver.kill()
    until(lambda: not processes())
    assert not kept.exists()


def test_a_killed_driver_leaves_nothing_behind(tmp_path):
    isolated.call(driver_killed, tmp_path / "user", tmp_path)


def under_uv_run(folder):
    """Ray looks for `uv run` among a driver's parents, and would then upload the working directory."""
    project = Folder(Path(folder, "project")).write({"sub/pyproject.toml": "", "sub/data": bytes(1 << 20)})
    code = f"""
import ray, projects as p
from mea.runtime.cluster.connection import connected
with connected("local"):
    assert p.Folder({str(project.path)!r}).run(p.contract("a", "touch a", ["a"]), ray="local").status == "completed"
    assert not ray.get_runtime_context().runtime_env
    assert not ray.experimental.internal_kv._internal_kv_list("gcs://")
"""
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, sys.executable, "-c", code]
    subprocess.run(command, cwd=project / "sub", check=True)


@pytest.mark.needs("uv")
def test_started_by_uv_run_from_a_subfolder_with_a_long_tmpdir(tmp_path):
    (long := tmp_path / "t".ljust(149 - len(str(tmp_path)), "t")).mkdir()
    isolated.call(under_uv_run, tmp_path / "user", tmp_path, env={"TMPDIR": long})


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
