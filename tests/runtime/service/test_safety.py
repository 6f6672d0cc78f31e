"""What the service refuses. Every request goes to the test's own service on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from commandline import document, mea, plan_file
from mea.runtime.service import dashboard_for
from mea.runtime.service.access import MAX_BODY, Access
from projects import Folder, Signal, contract
from serving import TOKEN, Service
from waiting import until

WRITE = contract("write", "echo new > a", ["a"])
BODY = json.dumps({"plan": {"contract": [WRITE]}})
GOOD = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}


def test_a_foreign_host_or_origin_no_token_and_plain_text_are_refused_with_no_effect(project):
    with Service(project) as service, httpx.Client(base_url=service.url, trust_env=False) as client:
        run = service.submit(WRITE, apply=False)
        service.finish(run)
        refusals = [
            (403, GOOD | {"Host": "other.invalid"}),
            (403, GOOD | {"Host": f"localhost.other.invalid:{service.port}"}),
            (403, GOOD | {"Origin": "http://other.invalid"}),
            (403, GOOD | {"Origin": "http://127.0.0.1:1"}),
            (403, GOOD | {"Origin": "null"}),
            (401, {"Content-Type": "application/json"}),
            (401, GOOD | {"Authorization": "Bearer wrong"}),
        ]
        posts = [("/api/runs", BODY), (f"/api/runs/{run}/apply", "")]
        for status, headers in refusals:
            for path in ("/api/runs", f"/api/runs/{run}/events", "/metrics", "/api/openapi.json"):
                assert client.get(path, headers=headers).status_code == status
            assert {client.post(path, content=body, headers=headers).status_code for path, body in posts} == {status}
        plain = GOOD | {"Content-Type": "text/plain"}
        assert {client.post(path, content=body, headers=plain).status_code for path, body in posts} == {415}
        padded = BODY.encode() + b" " * MAX_BODY
        for content in (padded, iter([padded])):
            assert client.post("/api/runs", content=content, headers=GOOD).status_code == 413

        assert [(found["run_id"], found["status"]) for found in service.get("runs")["runs"]] == [(run, "completed")]
        assert not (project / "a").exists()
        assert client.get("/healthz").status_code == 200
        assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
        assert TOKEN not in service.printed


@pytest.mark.parametrize(
    ("host", "exposed", "known"),
    [
        ("localhost:9000", False, True),
        ("[::1]:9000", False, True),
        ("mea.invalid", False, True),
        ("192.0.2.7", False, False),
        ("192.0.2.7:80", True, True),
        ("other.invalid", True, False),
        ("localhost@other.invalid", False, False),
        ("", True, False),
    ],
)
def test_which_hosts_are_the_service_s_own(host, exposed, known):
    assert Access("token", frozenset(["mea.invalid"]), exposed).knows(host) is known


def test_a_run_gets_only_what_the_operator_allows(project, tmp_path):
    outside = Folder(tmp_path / "project-beside").write({"plan.json": json.dumps({"contract": [WRITE]})})
    data = Folder(tmp_path / "data").write({"in": "data\n"})
    for link in (project / "link", data / "link"):
        link.symlink_to(outside)
    mea(outside, "run", "plan.json", "--no-apply")
    flags = ["--allow-project", project.path, "--allow-mount", data.path, "--allow-secret", "ALLOWED=plain"]
    flags += ["--allow-secret", "KEY=https://api.invalid", "--allow-network", "allowed.invalid"]
    secrets = {name: f"the-value-of-{name}" for name in ("ALLOWED", "KEY", "OTHER", "OPENAI_API_KEY")}
    # Were a task let through, it would still reach no provider.
    with Service(project, *flags, **secrets, OPENAI_BASE_URL="https://model.invalid/v1") as service:

        def refusal(keys, **secret):
            return service.post("runs", {"plan": {"contract": [WRITE | keys], "secret": secret}}, 403)["error"]

        for path in (str(outside.path), "../project-beside", "link", "link/../data", "/no/such/folder"):
            assert "outside" in service.post("runs", {"project": path, "plan": {"contract": [WRITE]}}, 403)["error"]
            assert "outside" in service.post("runs", {"plan": f"{path}/plan.json"}, 403)["error"]
        for mount in (outside.path, data / "link", data / "../project-beside", "link"):
            assert str(outside.path) in refusal({"mounts": [str(mount)]})
        assert "other.invalid" in refusal({"network": ["allowed.invalid", "other.invalid"]})
        assert "--allow-image" in refusal({"image": "other"})
        task = {"task": "Do it.", "agent": "builtin", "model": "any"}
        assert "--allow-agent builtin" in service.post("runs", task, 403)["error"]
        stealing = {"agent": "builtin", "model": "any", "base_url": "https://allowed.invalid", "key_env": "OTHER"}
        assert "OTHER" in service.post("runs", {"plan": {"task": "Do it.", "agents": stealing}}, 403)["error"]
        for name in ("OTHER", "KEY", "MEA_TOKEN"):
            assert name in refusal({"secrets": [name]}, **{name: {"plain": True}})
        assert "other.invalid" in refusal({"secrets": ["KEY"]}, KEY={"upstream": "https://other.invalid"})
        assert service.get("runs")["runs"] == []
        service.post(f"runs/{document(outside, 'report')['run_id']}/apply", status=404)

        look = contract("look", f"cat {data.path}/in; env | cut -d= -f1", mounts=[str(data.path)], secrets=["ALLOWED"])
        run = service.post("runs", {"plan": {"contract": [look], "secret": {"ALLOWED": {"plain": True}}}})["run_id"]
        log = service.finish(run)["contracts"][0]["attempts"][0]["log"]
        lines = set(service.get(f"runs/{run}/logs/{log}")["text"].split())
        assert lines & {"data", "MEA_TOKEN", *secrets} == {"data", "ALLOWED"}
    assert "own token" in mea(project, "serve", "--allow-secret", "MEA_TOKEN=plain", status=2).err


def test_the_policy_holds_for_a_link_made_in_the_queue_and_for_runs_started_elsewhere(project, tmp_path):
    gate, outside = Signal(tmp_path / "gate"), Folder(tmp_path / "outside")
    mounting = WRITE | {"mounts": [str(outside.path)]}
    mea(project, "run", plan_file(project, mounting), "--no-apply", "--accept-grants")
    mea(outside, "run", plan_file(outside, WRITE), "--no-apply")
    inner = Folder(project / "inner")
    with Service(project, "--runs", 1, "--allow-mount", gate.folder) as service:
        for run in service.get("runs", status="completed")["runs"]:
            service.post(f"runs/{run['run_id']}/apply", status=403)
        assert len(service.get("runs")["runs"]) == 2
        service.submit(contract("hold", gate.wait, mounts=gate.mounts))
        queued = service.submit(WRITE, project="inner")
        inner.path.rmdir()
        inner.path.symlink_to(outside)
        gate.give()
        assert "outside" in service.finish(queued)["reason"]
    assert not (outside / "a").exists()


def test_the_dashboard_of_one_project_has_a_token_of_its_own(project, tmp_path, monkeypatch):
    opened = tmp_path / "opened"
    (browser := tmp_path / "browser").write_text(
        f'#!/bin/sh\ncp "${{1#file://}}" {opened}.new; mv {opened}.new {opened}'
    )
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    run = project.run(WRITE).run_id
    Folder(tmp_path / "other").run(WRITE)
    with dashboard_for(project.path) as link, httpx.Client(trust_env=False) as client:
        address, _, token = link.removesuffix("&follow").partition("#token=")
        assert client.get(f"{address}api/runs").status_code == 401
        page = client.get(f"{address}api/runs", headers={"Authorization": f"Bearer {token}"}).json()
        assert [found["run_id"] for found in page["runs"]] == [run]
        assert until(opened.exists) and token in opened.read_text()


def test_schemathesis_finds_no_server_error(project, tmp_path):
    with Service(project) as service:
        run = service.submit(WRITE, contract("ask", "true", effect="irreversible"), apply=False)
        service.finish(run)
        # With a real run, requests get past the look-up. Its stream ends, since no generated answer approves it.
        (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.run_id" = "{run}"\n')
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/api/openapi.json"]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--seed", "1", "-n", "12", "--phases", "coverage,fuzzing"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-redirects", "0"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
