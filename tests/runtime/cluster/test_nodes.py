"""A head and workers that share no files, each in its own network. A cluster takes seconds to start, so each test runs
several scenarios on one."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import isolated
from clusters import ADDRESS, CONTRACTS, FILES, HEAD, MEA, Cluster
from mea.runtime import MeaError, livelogs
from mea.runtime.home import runs
from mea.runtime.ledger import read_state
from projects import Signal, contract, on_disk
from waiting import until

BUILT = contract("built", "cat built/tool > made", ["made"], "cmp made built/tool")
SETUP = {"run": "mkdir -p built && cat old.in > built/tool", "inputs": ["old.in"], "outputs": ["built"]}
SECRET = "a-made-up-secret-4c1d9e"
FAKE_GPUS = """
    mkdir /mnt/dev; mount -t tmpfs none /mnt/dev; cd /mnt/dev; mkdir shm pts; ln -s /proc/self/fd fd
    for name in null zero full random urandom tty; do touch $name; mount --bind /dev/$name $name; done
    for name in nvidia0 nvidia1; do touch $name; mount --bind /dev/null $name; done
    cd /; mount --rbind /mnt/dev /dev
"""


def by_id(report):
    return {found["id"]: found for found in report["contracts"]}


def nodes_of(*contracts):
    return {attempt["node"] for found in contracts for attempt in found["attempts"]}


def same_as_embedded(cluster):
    cluster.project("repository").commit({"ruff.toml": "outer"})
    guards = ["test -f notes", "grep outer ../ruff.toml"]
    plan, outcomes = cluster.plan(BUILT, *CONTRACTS, guards=guards, setup=SETUP), []
    for place in ([], ["--ray", ADDRESS]):
        project = cluster.project(f"repository/same{len(place)}", FILES | {"old.in": "tool"})
        report = cluster.finish(cluster.start(project, "run", plan, "-j", "4", *place), status=1)
        statuses = {name: found["status"] for name, found in by_id(report).items()}
        outcomes.append((statuses, report["tree"], on_disk(project)))
    assert outcomes[0] == outcomes[1]
    assert [name for name, status in statuses.items() if status != "verified"] == ["stray", "false"]
    assert nodes_of(*report["contracts"]) == {worker.id for worker in cluster.workers}


def sharded_batch(cluster):
    """Ignored shards, one of them bad at first, and a sum that needs them all."""
    shards = {f"data/{n}.csv": "x\n" if n == 3 else f"{n}\n" for n in range(6)}
    project = cluster.project("shards").commit({".gitignore": "data/\nout/\n"}).write(shards)
    square = "mkdir -p out; read n < {item}; expr $n \\* $n + 1 > out/{stem}"
    plan = cluster.plan(
        contract("shard", square, ["out/{stem}"], "test -s out/{stem}", each="data/*.csv", reads=["{item}"]),
        contract("sum", "echo $(($(cat out/* | paste -sd+))) > sum", ["sum"], needs=["shard"], reads=["out"]),
        defaults={"hermetic": True},
    )
    (jobs := cluster.folder / "head/jobs.jsonl").write_text(
        json.dumps({"project": str(project.path), "plan": str(plan)})
    )
    (job,) = cluster.finish(cluster.start(project, "batch", jobs, "--ray", ADDRESS), status=1)["jobs"]
    assert (job["status"], job["verified"]) == ("failed", 5)
    project.write({"data/3.csv": "3\n"})
    cluster.finish(cluster.start(project, "batch", jobs, "--ray", ADDRESS, "--failed"))
    assert project.read("sum") == "61\n"
    project.write({"data/5.csv": "6\n"})
    again = cluster.run(project, plan)["contracts"]
    assert [found["id"] for found in again if not found["attempts"][0]["reused"]] == ["shard:data/5.csv", "sum"]
    assert project.read("sum") == "72\n"


def placed_by_demand(cluster, plain, rich):
    (data := cluster.folder / "data").mkdir(exist_ok=True)
    (data / "file").write_text("data")
    (unshared := cluster.folder / "head/unshared").touch()
    project = cluster.project("demands")
    reach = f"import socket; assert socket.socket().connect_ex(('{HEAD}', 6379))"
    plan = cluster.plan(
        contract("huge", "true", memory="4000G"),
        contract("misspelt", "true", resources={"license": 1}),
        contract("licensed", "true", resources={"licence": 1}),
        contract("gpu", "sleep 2; echo /dev/nvidia? > {item}", ["{item}"], each=["g1", "g2"], resources={"GPU": 1}),
        contract("wide", "sleep 0.3; touch {item}", ["{item}"], each=["w1", "w2", "w3"], cpus=2),
        contract("mounted", f"cat {data}/file > {{item}}", ["{item}"], each=list("abcd"), mounts=[str(data)]),
        contract("nowhere", "true", checks=f"! test -e {unshared}", mounts=[str(unshared)]),
        contract("no-ray", f'! env | grep RAY_ && {sys.executable} -c "{reach}"'),
    )
    found = by_id(cluster.run(project, plan, "-j", "16", status=1, MEA_RAY_WAIT="1"))
    assert [name for name in found if found[name]["status"] != "verified"] == ["huge", "misspelt", "nowhere"], found
    assert found["misspelt"]["reason"].endswith("did you mean licence?")
    assert found["huge"]["reason"].startswith("no node of the cluster has 1 CPU, 4000G of memory")
    assert f"it has no {unshared}" in found["nowhere"]["reason"]
    assert nodes_of(found["licensed"], found["gpu:g1"], found["gpu:g2"]) == {rich.id}
    first, second = sorted((found[f"gpu:g{n}"]["attempts"][0] for n in "12"), key=lambda one: one["started"])
    shown = [project.read("g1"), project.read("g2")]
    assert set(shown) <= {"/dev/nvidia0\n", "/dev/nvidia1\n"}
    assert shown[0] != shown[1] or first["finished"] < second["started"]
    assert nodes_of(*(found[f"mounted:{name}"] for name in "abcd")) == {plain.id}
    wide = [found[f"wide:w{n}"]["attempts"][0] for n in "123"]
    for one in wide:
        assert all(
            one is b or one["node"] != b["node"] or not b["started"] <= one["started"] < b["finished"] for b in wide
        )


def missing_dependencies(cluster):
    project = cluster.project("dependent", {"node_modules/left/index.js": "", "package.json": "{}"})
    error = cluster.run(project, cluster.plan(contract("a", "true")), status=2, MEA_RAY_WAIT="0")["error"]
    assert f"it has no {project.path}/node_modules" in error and "[setup]" in error


def secret_live_and_cancelled(cluster):
    project = cluster.project("secret", {"wide": "x"})
    plan = cluster.plan(
        # So that the next job travels with enough to be put in Ray's object store.
        contract("bulk", "head -c 900000 /dev/urandom > bulk", ["bulk"], resources={"licence": 1}),
        contract(
            "slow", 'echo "key $WORD" {item}; seq 999; sleep 999', each=list("abc"), needs=["bulk"], secrets=["WORD"]
        ),
        secret={"WORD": {"plain": True}},
    )
    driver = cluster.start(project, "run", plan, "-j", "4", "--ray", ADDRESS, "--accept-grants", WORD=SECRET)
    until(lambda: sum(len(worker.running("sleep 999")) for worker in cluster.workers) == 3)

    def shown(item):
        return livelogs.read_live(runs(project.path)[0], f"slow:{item}") or b""

    # The first look may have come between two writes. After the last, no file moves under the search below.
    until(lambda: all(b"\n900\n" in shown(item) for item in "abc"))
    live = shown("b")
    assert live.startswith(b"key ") and b" b\n1\n" in live and SECRET.encode() not in live
    stores = [store for worker in cluster.workers for store in plasma_of(worker)]
    assert stores
    search = subprocess.run(["grep", "-rlaF", "-D", "skip", SECRET, cluster.folder, *stores], capture_output=True)
    assert (search.returncode, search.stdout) == (1, b""), search
    driver.send_signal(signal.SIGINT)
    assert cluster.finish(driver, status=130)["status"] == "cancelled"
    assert not any(worker.running("sleep 999") for worker in cluster.workers)
    assert not list(cluster.folder.glob("workers/*/state/cache/*/snapshots/scratch/*"))


def effect_then_death(cluster):
    """The request goes through the node's gateway. Ray's own retries would repeat it."""
    requests = []

    class Counter(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer((HEAD, 0), Counter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"{HEAD}:{server.server_port}"
        act = f"{sys.executable} -c 'import urllib.request as u; u.urlopen(\"http://{host}/act\")' && sleep 997"
        plan = cluster.plan(contract("act", act, network=[host]))
        driver = cluster.start(cluster.project("effect"), "run", plan, "--ray", ADDRESS, "--accept-grants")
        (worker,) = until(lambda: [worker for worker in cluster.workers if worker.running("sleep 997")])
        worker.running("ray::_Actor")[0].kill()
        (found,) = cluster.finish(driver, status=1)["contracts"]
        server.shutdown()
    assert [(one["cause"], one["inquiry"]) for one in found["attempts"]] == [("lost", False), ("inconclusive", True)]
    assert requests == ["/act"]


def plasma_of(worker):
    """Ray's object store is a deleted file that its raylet holds open."""
    raylet = next(process for process in worker.running("") if process.name() == "raylet")
    paths = [f"/proc/{raylet.pid}/fd/{number}" for number in os.listdir(f"/proc/{raylet.pid}/fd")]
    return [path for path in paths if os.path.isfile(path) and "/plasma" in os.readlink(path)]


def bounded_cache(cluster, worker):
    """Each contract sees only its own file, so the node needs none of the earlier ones."""
    project, sizes = cluster.project("bulky"), []
    each = [f"out{n}" for n in range(12)]
    make = "head -c 10000000 /dev/urandom > {item}"
    plan = cluster.plan(contract("make", make, ["{item}"], each=each, hermetic=True, resources={"licence": 1}))
    driver = cluster.start(project, "run", plan, "--ray", ADDRESS)
    until(
        lambda: sizes.append(len(list(worker.folder.glob("state/cache/bulky*/large/[0-9a-f]*")))) or driver.poll() == 0
    )
    assert cluster.finish(driver)["status"] == "completed"
    assert 0 < max(sizes) < 8


def on_a_cluster(folder):
    cluster = Cluster(folder)
    plain = cluster.add()
    hide = f"mkdir -p '{folder}/data'; mount -t tmpfs none '{folder}/data'"
    flags = ["--gpus", "2", "--resource", "licence=1"]
    rich = cluster.add(*flags, setup=f"{hide}\n{FAKE_GPUS}", env={"MEA_NODE_CACHE": "40M"})
    assert plain.id != rich.id
    wrong = cluster.run(cluster.project("none"), cluster.plan(CONTRACTS[-1]), status=2, RAY_AUTH_TOKEN="wrong")
    assert "RAY_AUTH_TOKEN" in wrong["error"]
    stranger = os.environ | {"RAY_AUTH_TOKEN": "wrong" * 8}
    joining = subprocess.run([*MEA, "node", "--join", ADDRESS], env=stranger, capture_output=True, text=True)
    assert joining.returncode == 2 and "refused this node's token" in joining.stderr
    second_head = subprocess.run([*MEA, "node", "--ip", HEAD], capture_output=True, text=True)
    assert second_head.returncode == 2 and "can't use port 6379" in second_head.stderr
    same_as_embedded(cluster)
    sharded_batch(cluster)
    placed_by_demand(cluster, plain, rich)
    missing_dependencies(cluster)
    bounded_cache(cluster, rich)
    secret_live_and_cancelled(cluster)
    effect_then_death(cluster)


def test_two_workers_that_share_no_files(tmp_path):
    isolated.call(on_a_cluster, tmp_path / "user", tmp_path)


def landed(project):
    try:
        return len(read_state(runs(project.path)[0].ledger).landings)
    except (IndexError, MeaError, sqlite3.Error):
        return 0


def with_faults(folder):
    """One run of 200 contracts meets every fault in turn. Those that wait for a gate are under way when it strikes."""
    cluster = Cluster(folder)
    first, second = cluster.add(), cluster.add()
    gates = [Signal(cluster.folder / f"gate{n}") for n in range(4)]
    contracts = []
    for n, gate in enumerate(gates):
        held = f"sleep 99{n} & {gate.wait}; echo once >> {{item}}"
        quick, slow = [f"{n}-{m}" for m in range(46)], [f"{n}-{m}" for m in range(46, 50)]
        before = {"needs": [f"held{n - 1}"]} if n else {}
        contracts.append(contract(f"quick{n}", "echo once >> {item}", ["{item}"], each=quick, **before))
        contracts.append(contract(f"held{n}", held, ["{item}"], each=slow, needs=[f"quick{n}"], mounts=gate.mounts))
    project, plan = cluster.project("faults"), cluster.plan(*contracts)
    assert first.id != second.id
    driver = cluster.start(project, "run", plan, "--ray", ADDRESS, "--accept-grants")

    until(lambda: len(first.running("sleep 990")) == len(second.running("sleep 990")) == 2)
    first.kill()
    third = cluster.add()
    until(lambda: len(third.running("sleep 990")) == 2)
    gates[0].give()

    until(lambda: len(second.running("sleep 991")) == len(third.running("sleep 991")) == 2)
    gone = second.id
    second.cut_off()
    until(lambda: not second.running("sleep 991"))
    until(lambda: sum(bool(r.attempts[1:]) for r in read_state(runs(project.path)[0].ledger).contracts.values()) == 4)
    second.let_return()
    assert second.id != gone
    gates[1].give()

    until(lambda: len(second.running("sleep 992")) == len(third.running("sleep 992")) == 2)
    # Events are committed in groups, so a command can be running an instant before the ledger says so.
    until(lambda: len(read_state(runs(project.path)[0].ledger).with_status("running")) == 4)
    driver.kill()
    until(lambda: not second.running("sleep 992") and not third.running("sleep 992"))
    gates[2].give()
    driver = cluster.start(project, "resume")

    until(lambda: len(second.running("sleep 993")) == len(third.running("sleep 993")) == 2)
    cluster.head.kill()
    assert "`mea resume`" in cluster.finish(driver, status=2)["error"]
    until(lambda: not second.running("sleep 993") and not third.running("sleep 993"))
    gates[3].give()
    second.kill(), third.kill()
    cluster.start_head()
    assert cluster.add().id
    report = cluster.finish(cluster.start(project, "resume", "--ray", ADDRESS))

    assert [project.read(path.name) for path in project.path.iterdir()] == ["once\n"] * 200
    assert [count for _, count in report["progress"]] == sorted(count for _, count in report["progress"])
    assert landed(project) == 200
    again = {found["id"]: len(found["attempts"]) - 1 for found in report["contracts"] if found["attempts"][1:]}
    assert sorted(name[:5] for name in again) == ["held0"] * 2 + ["held1"] * 2 + ["held2"] * 4 + ["held3"] * 4
    assert set(again.values()) == {1}
    embedded = cluster.finish(cluster.start(cluster.project("calm"), "run", plan, "--accept-grants"))
    assert embedded["tree"] == report["tree"]


def test_nodes_the_driver_and_the_head_die_during_one_run(tmp_path):
    isolated.call(with_faults, tmp_path / "user", tmp_path, timeout=600)


def with_unfit_nodes(folder):
    import mea.runtime

    cluster = Cluster(folder)
    source = os.path.dirname(mea.runtime.__file__)
    other = cluster.add(
        setup=f"cp {source}/demo.py /mnt; echo >> /mnt/demo.py; mount --bind /mnt/demo.py {source}/demo.py"
    )
    broken = cluster.add(setup='mount --bind /bin/false "$(command -v bwrap)"')
    assert other.id != broken.id
    project = cluster.project("unfit")
    plan = cluster.plan(contract("job", "sleep 0.2; touch {item}", ["{item}"], each=list("abcdefgh")))
    error = cluster.run(project, plan, "-j", "6", "--sandbox", "bwrap", status=2, MEA_RAY_WAIT="0")["error"]
    assert error.startswith("No node of the cluster can take work.")
    assert f"{other.id[:12]} (10.77.0.2): it could not start a worker: it has mea " in error and broken.id[:12] in error

    doctor = cluster.finish(cluster.start(project, "doctor", "--ray", ADDRESS, "--sandbox", "bwrap"), status=1)
    assert [(node["node"], bool(node["error"])) for node in doctor["nodes"]] == [(other.id, True), (broken.id, True)]

    sound = cluster.add()
    assert sound.id
    report = cluster.finish(cluster.start(project, "resume"))
    assert {found["attempts"][-1]["node"] for found in report["contracts"]} == {sound.id}
    assert other.id[:12] in cluster.said() and broken.id[:12] in cluster.said()


def test_unfit_nodes_are_named_and_avoided(tmp_path):
    isolated.call(with_unfit_nodes, tmp_path / "user", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        ([], "short", "RAY_AUTH_TOKEN"),
        (["--resource", "licence"], "long" * 8, "not a resource"),
        (["--join", "head"], "long" * 8, "not a Ray address"),
        (["--ip", "10.77.0.9"], "long" * 8, "as this machine's address"),
    ],
)
def test_a_node_refuses_bad_settings(tmp_path, arguments, token, message):
    done = isolated.run(
        [sys.executable, "-m", "mea.runtime.cli", "node", *arguments], tmp_path, env={"RAY_AUTH_TOKEN": token}
    )
    assert done.returncode == 2 and message in done.stderr
