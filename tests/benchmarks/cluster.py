"""Measures a real cluster of a head and two workers on this machine: `python tests/benchmarks/cluster.py NAME`."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import isolated
from clusters import ADDRESS, Cluster
from mea.sandbox.files import remove
from projects import Signal, contract
from waiting import until


def started(folder, workers=2, cpus=1):
    cluster = Cluster(folder)
    assert all(node.id for node in [cluster.add("--cpus", str(cpus)) for _ in range(workers)])
    return cluster


def overhead(folder, contracts=200, warm=50, rounds=5):
    """The time for each contract, two at a time, once the first `warm` have landed."""
    cluster, times = started(folder), {"embedded": [], "local": [], ADDRESS: []}
    plan = cluster.plan(contract("e", "sed -i s/old/new/ {item}", ["{item}"], "grep -q new {item}", each="*/*"))
    for number in range(rounds):
        for at, (place, taken) in enumerate(times.items()):
            project = cluster.project(f"{number}-{at}", {f"d{n // 100}/f{n}": f"old {n}" for n in range(contracts)})
            flags = [] if place == "embedded" else ["--ray", place]
            report = cluster.finish(cluster.start(project, "run", plan, "-j", "2", *flags))
            landings = sorted(found["attempts"][0]["landed"] for found in report["contracts"])
            taken.append(1000 * (landings[-1] - landings[warm - 1]) / (contracts - warm))
    for place, taken in times.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(taken, times["embedded"], strict=True))
        print(f"{place}: {statistics.median(taken):.1f} ms ({min(taken):.1f} to {max(taken):.1f}), {ratio:.2f}x")


def traffic(folder, files=20_000):
    """All bytes on the wire to a node while it runs and audits a contract on a tree that another node changed."""
    cluster = Cluster(folder)
    near, far = cluster.add("--resource", "near=1"), cluster.add("--resource", "far=1")
    assert near.id != far.id
    for shape, width in (("100 files a folder", 100), ("one folder", files)):
        project = cluster.project(str(width), {f"d{n // width}/file{n}.py": f"old {n}\n" * 40 for n in range(files)})
        before, after = Signal(Path(folder, f"before{width}")), Signal(Path(folder, f"after{width}"))
        edit, here, there = "sed -i s/old/new/ d0/file1.py", {"resources": {"near": 1}}, {"resources": {"far": 1}}
        plan = cluster.plan(
            contract("first", "true", **here),
            contract(
                "edit",
                f"sleep 998 & {before.wait}; {edit}",
                ["d0/file1.py"],
                needs=["first"],
                mounts=before.mounts,
                **there,
            ),
            contract("second", "sed -i s/old/new/ d0/file2.py", ["d0/file2.py"], needs=["edit"], **here),
            contract("last", f"sleep 999 & {after.wait}", needs=["second"], mounts=after.mounts, **there),
        )
        at_start = near.received()
        driver = cluster.start(project, "run", plan, "--ray", ADDRESS, "--accept-grants")
        until(lambda: far.running("sleep 998"))
        warm = near.received()
        before.give()
        until(lambda: far.running("sleep 999"))
        print(f"{shape}: {warm - at_start:,} bytes for its first contract, {near.received() - warm:,} for its second")
        after.give()
        cluster.finish(driver)


def data(folder, shards=2000, large=2 << 30):
    """Ignored inputs and outputs, one of them large; then again with one input changed."""
    cluster = started(folder, cpus=2)
    project = cluster.project("data").commit({".gitignore": "in/\nout/\n"})
    project.write({f"in/{n}.csv": f"{n},shard\n" * 100 for n in range(shards)})
    shard, output = "mkdir -p out && tr a-z A-Z < {item} > out/{stem}.csv", "out/{stem}.csv"
    plan = cluster.plan(
        contract("shard", shard, [output], f"grep -q SHARD {output}", each="in/*.csv", reads=["{item}"]),
        contract("large", f"mkdir -p out && yes | head -c {large} > out/large", ["out/large"], "test -s out/large"),
        defaults={"hermetic": True},
    )
    for title in ("first run", "one input changed"):
        began, driver = time.monotonic(), cluster.start(project, "run", plan, "--ray", ADDRESS, "-j", "4")
        report = json.loads(driver.stdout.read())
        peak = os.wait4(driver.pid, 0)[2].ru_maxrss / 1024
        assert report["status"] == "completed", cluster.said()[-2000:]
        assert len(os.listdir(project / "out")) == shards + 1 and (project / "out/large").stat().st_size == large
        executed = sum(not attempt["reused"] for found in report["contracts"] for attempt in found["attempts"])
        print(f"{title}: {executed:,} executed, {time.monotonic() - began:.0f} s, driver at most {peak:.0f} MB")
        project.write({"in/7.csv": "another shard\n"})
    assert project.read("out/7.csv") == "ANOTHER SHARD\n"


def cut(folder, rounds=3):
    """From cutting a node off until its sandbox is dead, and until its contract runs on another."""
    cluster = started(folder)
    for number in range(rounds):
        gate = Signal(Path(folder, f"gate{number}"))
        plan = cluster.plan(contract("held", f"sleep 999 & {gate.wait}", mounts=gate.mounts))
        driver = cluster.start(cluster.project(str(number)), "run", plan, "--ray", ADDRESS, "--accept-grants")

        def busy():
            return [worker for worker in cluster.workers if worker.running("sleep 999")]

        (victim,) = until(busy)
        victim.cut_off()
        began, dead, again = time.monotonic(), None, None
        while not (dead and again):
            now, found = time.monotonic() - began, busy()
            dead, again = dead or (victim not in found and now), again or (bool(set(found) - {victim}) and now)
            time.sleep(0.1)
        print(f"sandbox dead after {dead:.1f} s, running elsewhere after {again:.1f} s")
        gate.give()
        cluster.finish(driver)
        victim.let_return()
        assert victim.id


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (overhead, traffic, data, cut)}
    if len(sys.argv) != 2 or sys.argv[1] not in measures:
        sys.exit(f"Name one of: {', '.join(measures)}")
    scratch = Path(tempfile.mkdtemp())
    try:
        print(isolated.call(measures[sys.argv[1]], scratch / "user", scratch, timeout=3600).stdout, end="")
    finally:
        remove(scratch)
