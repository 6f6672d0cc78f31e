"""The service under load: killed among many runs and streams, with a large run, and with many runs."""

import argparse
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

sys.path.append(str(Path(__file__).parents[1]))

from histories import read_lines
from mea.runtime import home
from mea.sandbox.files import remove
from projects import Folder, contract
from serving import Service, chromium, events
from waiting import until

_SCROLL = """async (list) => {
  const frames = [];
  for (let step = 0, last = performance.now(); step < 200; step++) {
    list.scrollTop = (step * 400) % list.scrollHeight;
    await new Promise(requestAnimationFrame);
    frames.push(-last + (last = performance.now()));
  }
  return frames.sort((one, other) => one - other);
}"""


def insisting(act):
    """What a client does about a service that has gone: the same again."""

    def once():
        with contextlib.suppress(httpx.TransportError):
            return act()

    return until(once)


def kill(folder, runs=50, streams=100):
    """Each run adds a line to a file of its own, so one that ran twice shows."""
    project = Folder(folder / "kill")
    plan = {"contract": [contract("add", "sleep 0.2; echo once >> tally", ["tally"])]}
    seen = [[] for _ in range(streams)]

    def submit(number):
        body = {"project": Folder(project / str(number)).path.name, "plan": plan}
        return insisting(lambda: service.post("runs", body, key=f"run {number}"))["run_id"]

    def listen(number):
        def to_the_end():
            for event in events(client, ids[number % runs], seen[number][-1] if seen[number] else None):
                if "id" not in event:
                    return event["data"]["status"]
                seen[number].append(int(event["id"]))
            return None

        with service.connect() as client:
            return insisting(to_the_end)

    began = time.monotonic()
    with Service(project) as service, ThreadPoolExecutor(max(runs, streams)) as threads:
        ids = list(threads.map(submit, range(runs)))
        endings = threads.map(listen, range(streams))
        until(lambda: len(service.get("runs", status="completed", limit=1000)["runs"]) >= runs // 3)
        service.kill()
        done = len(list(project.path.glob("*/tally")))
        service.start()
        assert list(map(submit, range(runs))) == ids
        assert set(endings) == {"completed"}
    ledgers = {run.id: [type(line.event).__name__ for line in read_lines(run.ledger)] for run in home.runs()}
    assert sorted(ledgers) == sorted(ids) and done < runs
    assert all(ledger.count("Started") == 1 and "Resumed" not in ledger for ledger in ledgers.values())
    assert all(project.read(f"{number}/tally") == "once\n" for number in range(runs))
    assert all(got == list(range(1, len(ledgers[ids[at % runs]]) + 1)) for at, got in enumerate(seen))
    seconds = time.monotonic() - began
    return f"{runs} runs, {streams} streams, killed after {done}: each ran once, each event came once ({seconds:.0f} s)"


def large(folder, contracts=10_000):
    project = Folder(folder / "large").write({f"d{n // 100}/f{n}": "old\n" for n in range(contracts)})
    report = project.run(contract("edit", "echo new > {item}", ["{item}"], "grep -q new {item}", each="d*/*"))
    assert report.status == "completed"
    opening = []
    with chromium() as browser:
        for _ in range(5):
            with Service(project) as service, browser.new_page() as page:
                page.goto(service.link)
                page.wait_for_selector("a.run-row")
                began = time.monotonic()
                page.goto(f"{service.url}/#/runs/{report.run_id}")
                page.wait_for_selector(".contract-row")
                page.locator("canvas").first.evaluate("() => new Promise(requestAnimationFrame)")
                opening.append(time.monotonic() - began)
                frames = page.locator(".virtual").evaluate(_SCROLL)
    return (
        f"{contracts:,} contracts open in {statistics.median(opening):.2f} s on a new service "
        f"({min(opening):.2f} to {max(opening):.2f}); frames while scrolling: median {frames[100]:.0f} ms, "
        f"95th percentile {frames[190]:.0f} ms"
    )


def many(folder, runs=1000):
    """The runs are copies of one."""
    project = Folder(folder / "many")
    project.run(contract("edit", "true", each=[str(number) for number in range(10)]))
    (first,) = home.runs()
    for number in range(runs - 1):
        shutil.copytree(first.path, first.path.with_name(f"20200101-000000-{number:05x}"))

    def milliseconds(limit):
        began = time.monotonic()
        assert len(service.get("runs", limit=limit)["runs"]) == limit
        return 1000 * (time.monotonic() - began)

    with Service(project) as service:
        service.get("service")
        unsummarised = milliseconds(runs)
        service.kill()
        service.start()
        service.get("service")
        restarted = milliseconds(runs)
        whole, page = (statistics.median(milliseconds(limit) for _ in range(21)) for limit in (runs, min(runs, 50)))
    return (
        f"{runs:,} runs list in {whole:.0f} ms, and a page of 50 in {page:.0f} ms; "
        f"{restarted:.0f} ms first after a restart, {unsummarised:.0f} ms with no summary kept yet"
    )


def main():
    scenarios = {scenario.__name__: scenario for scenario in (kill, large, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument("--size", type=int, help="contracts for `large`, and runs for the others")
    chosen = parser.parse_args()
    for name in chosen.scenario:
        folder = Path(tempfile.mkdtemp(prefix="mea-benchmark-")).resolve()
        os.environ["MEA_HOME"] = str(folder / "home")
        try:
            print(scenarios[name](folder, *filter(None, [chosen.size])), flush=True)
        finally:
            remove(folder)


if __name__ == "__main__":
    main()
