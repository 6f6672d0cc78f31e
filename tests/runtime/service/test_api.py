import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from commandline import document, mea, plan_file
from projects import Folder, Signal, contract
from serving import Service, events
from waiting import until

WRITE = contract("write", "echo hello; echo new > a", ["a"], "grep new a")


@pytest.fixture
def gate(tmp_path):
    return Signal(tmp_path / "gate")


@pytest.fixture
def service(project, gate):
    with Service(project, "--runs", 1, "--allow-mount", gate.folder) as running:
        yield running


def held(gate, name="held"):
    return contract(name, f"echo begun; {gate.wait}; echo x > {name}", [name], mounts=gate.mounts)


def is_executing(service, run):
    return [one["status"] for one in service.get(f"runs/{run}")["contracts"]] == ["running"]


def test_a_run_from_submission_to_undo(service, project):
    run = service.submit(WRITE, contract("bad", "echo b > b", ["b"], "echo wrong; false"), apply=False)
    report = service.finish(run)
    assert report == document(project, "report") | {"queued": False}
    assert [one["status"] for one in report["contracts"]] == ["verified", "failed"]

    heading = {key: value for key, value in report.items() if key not in ("contracts", "queued")}
    assert service.get(f"runs/{run}/overview")["report"] == heading

    seen = list(events(service.client, run))
    assert [int(event["id"]) for event in seen[:-1]] == list(range(1, len(seen)))
    assert (seen[0]["data"]["event"]["type"], seen[-2]["data"]["event"]["type"]) == ("Opened", "Ended")
    assert list(events(service.client, run, last=3)) == seen[3:]

    bad = service.get(f"runs/{run}/contract", contract="bad")["report"]
    assert bad["output"] == report["contracts"][1]["output"] == "wrong"
    (attempt,) = bad["attempts"]
    assert service.get(f"runs/{run}/logs/{attempt['evidence'][0]['log']}") == {"text": "wrong\n"}
    assert service.get(f"runs/{run}/diff", contract="bad")["patch"].endswith("+b\n")
    assert service.get(f"runs/{run}/diff")["changed"] == ["a"]
    assert "Name a contract" in service.get(f"runs/{run}/diff", 404, attempt=1)["error"]
    assert "no contract 'other'" in service.get(f"runs/{run}/contract", 404, contract="other")["error"]

    assert "nothing to undo" in service.post(f"runs/{run}/undo", status=422)["error"]
    assert "no task to amend" in service.post(f"runs/{run}/amend", {"text": "more"}, 422)["error"]
    assert service.post(f"runs/{run}/apply")["status"] == "running"
    assert service.finish(run)["applied"] and project.read("a") == "new\n"
    service.post(f"runs/{run}/undo")
    assert not service.finish(run)["applied"] and not (project / "a").exists()


def test_a_key_starts_one_run_however_often_it_is_sent(service):
    body = {"plan": {"contract": [WRITE]}}
    with ThreadPoolExecutor(8) as threads:
        (run,) = set(threads.map(lambda _: service.post("runs", body, key="k")["run_id"], range(8)))
    service.finish(run)
    assert "another request" in service.post("runs", body | {"atomic": True}, 409, key="k")["error"]
    assert [found["run_id"] for found in service.get("runs")["runs"]] == [run]


def test_runs_queue_and_can_be_cancelled_and_resumed(service, gate, project):
    first, second, third = service.submit(held(gate)), service.submit(WRITE), service.submit(held(gate, "last"))
    until(lambda: is_executing(service, first))
    until(lambda: service.get(f"runs/{first}/live", contract="held")["text"] == "begun\n")
    assert [run["queued"] for run in service.get("runs")["runs"]] == [True, True, False]
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    metrics = {family.name: family.samples[0].value for family in families}
    assert (metrics["mea_queue_waiting"], metrics["mea_queue_running"]) == (2, 1)
    service.post(f"runs/{first}/resume", status=409)

    assert service.post(f"runs/{second}/cancel", status=200)["status"] == "cancelled"
    assert service.post(f"runs/{first}/cancel", status=200)["status"] == "cancelled"
    gate.give()
    service.post(f"runs/{first}/resume")
    assert [service.finish(run)["status"] for run in (first, second, third)] == ["completed", "cancelled", "completed"]
    assert sorted(os.listdir(project)) == ["held", "last"]


def test_a_run_whose_driver_dies_with_the_service_goes_on(service, gate):
    run = service.submit(WRITE, held(gate) | {"needs": ["write"]})
    until(lambda: [one["status"] for one in service.get(f"runs/{run}")["contracts"]] == ["verified", "running"])
    (driver,) = psutil.Process(service.process.pid).children()
    assert "MEA_TOKEN" not in driver.environ()
    service.kill()
    driver.kill()
    gate.give()
    service.start()
    report = service.finish(run)
    assert (report["status"], [len(one["attempts"]) for one in report["contracts"]]) == ("completed", [1, 2])


def test_a_stopped_service_ends_its_streams_and_leaves_its_runs_going(service, gate, project):
    run = service.submit(held(gate))
    stream = events(service.client, run)
    next(stream)
    service.process.send_signal(signal.SIGTERM)
    assert all("event" not in event for event in stream)
    assert service.process.wait() == 0
    gate.give()
    until((project / "held").exists)


def test_an_idle_connection_outlasts_the_clients_use_of_it(project):
    with Service(project, port=0) as service, contextlib.closing(HTTPConnection("127.0.0.1", service.port)) as idle:
        for pause in (httpx.Limits().keepalive_expiry + 0.5, 0):
            idle.request("GET", "/healthz")
            assert idle.getresponse().read()
            time.sleep(pause)


def test_a_batch_and_runs_of_the_command_line_are_listed_in_pages(service, project):
    mea(project, "run", plan_file(project, WRITE))
    Folder(project / "one").write({"plan.json": json.dumps({"contract": [WRITE]})})
    jobs = [
        {"id": "file", "project": "one", "plan": "plan.json"},
        {"id": "no match", "project": ".", "plan": {"contract": [contract("each", "true", each="none/*")]}},
        {"id": "outside", "project": "..", "plan": "plan.json"},
        {"id": "clone", "git": "one", "plan": "plan.json"},
        "nonsense",
    ]
    entries = service.post("batches", {"jobs": jobs}, key="batch")["jobs"]
    assert service.post("batches", {"jobs": jobs}, key="batch")["jobs"] == entries
    assert [bool(entry["error"]) for entry in entries] == [False, False, True, True, True]
    done, unstarted = (service.finish(entry["run_id"]) for entry in entries[:2])
    assert (done["status"], unstarted["status"]) == ("completed", "failed") and "none/*" in unstarted["reason"]

    first = service.get("runs", limit=2)
    second = service.get("runs", limit=2, before=first["next"])
    listed = [run["run_id"] for run in (*first["runs"], *second["runs"])]
    assert listed == [unstarted["run_id"], done["run_id"], document(project, "report")["run_id"]]
    assert second["next"] is None
    assert [run["run_id"] for run in service.get("runs", status="failed")["runs"]] == listed[:1]
    assert "Another `mea serve`" in mea(project, "serve", "--port", 0, status=2).err


def test_a_mistake_in_a_request_is_named_in_its_own_terms(service, project):
    assert service.post("runs", {"plna": "p"}, 422)["error"].startswith("plna: this key is unknown")
    assert service.post("runs", {"plan": 3}, 422)["error"].startswith("plan: Input should be a valid string\nplan: ")
    broken = service.client.post("/api/runs", content="{plan", headers={"Content-Type": "application/json"})
    assert broken.json()["error"].startswith("The body is not JSON: Expecting property name")
    taken = mea(project, "serve", "--port", str(service.port), status=2).err
    assert f"port {service.port}: Address already in use. Choose" in taken
    toml = '\ufeff[[contract]]\r\nid = "a"\r\nrun = "true"\r\nchecks = "true"\r\n'
    assert service.finish(service.post("runs", {"toml": toml})["run_id"])["status"] == "completed"
