"""Whole tasks from the command line, with a real agent program in every role. Only the model is scripted."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import uuid

import pytest

import isolated
from commandline import MEA, PATIENCE, document, mea
from mea.sandbox.conformance import processes_with
from projects import Folder
from scripted import ENVIRON, KEY, KEY_ENV, Model, Run
from tasks import DONE, Team, execute, obedient, order, requirement
from waiting import until


def flags(model, agent):
    if not shutil.which(program := agent.removesuffix("_code")):
        pytest.skip(f'`{program}` is not installed: export PATH="$(.ci/agents):$PATH"')
    settings = model.settings(agent)
    return ["--agent", agent, "--model", settings.model, "--base-url", settings.base_url, "--key-env", KEY_ENV]


def statuses(report, key="contracts"):
    return {one["id"]: one["status"] for one in report[key]}


def short_task(folder, agent, *more):
    project = Folder(folder)
    make = order("make", "echo grüße > a", "a", "test -s a", "a", criteria=["$ grep -q grüße a && ! touch a"])
    team = Team([execute(make, requirements=[requirement("a", "$ test -s a")]), DONE])
    with Model(team) as model:
        report = document(project, "run", "--task", "Make a.", *flags(model, agent), *more, env=os.environ | ENVIRON)
    assert (report["status"], os.listdir(project), project.read("a")) == ("completed", ["a"], "grüße\n")
    assert {role: used["calls"] for role, used in report["cost"].items()} == {"manager": 2, "executor": 1, "auditor": 2}
    assert model.keys == {KEY} and any("Read-only file system" in "".join(talk.results) for talk in model.talks)
    return report


def test_a_task_through_codex(project):
    short_task(project, "codex")


def test_a_task_through_claude_code_under_docker(project, engine):
    assert short_task(project, "claude_code", "--sandbox", "docker")["sandbox"] == "docker"


@pytest.mark.registry
def test_a_task_through_claude_code_on_ray(project, tmp_path):
    isolated.call(short_task, tmp_path / "home", project.path, "claude_code", "--ray", "local")


def helper(module, name, code, claim):
    """A requirement for a new function, and a contract whose check is weaker than its criterion."""
    path = f"toolz/{module}.py"
    statement = "$ python -c " + shlex.quote(f"from toolz.{module} import {name}; assert {claim}")
    work = order(name, f"printf '\\n\\n{code}\\n' >> {path}", path, f"grep -q 'def {name}' {path}", module)
    return requirement(module, statement), work | {"criteria": [statement]}


@pytest.mark.registry
def test_a_long_task_on_a_real_library_through_claude_code(tmp_path, source, monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    project = source("toolz", "1.0.0", tmp_path / "toolz").commit()
    wanted, first = zip(
        helper("itertoolz", "penult", "def penult(seq):\\n    return tail(2, seq)[0]", "penult(iter('abc')) == 'b'"),
        helper("functoolz", "const", "def const(x):\\n    return lambda *_: x", "const(1)(2) == 1"),
        helper("dicttoolz", "invert", "def invert(d):\\n    return dict(d)  # draft", "invert({1: 2}) == {2: 1}"),
        strict=True,
    )
    renamed, rename = helper("functoolz", "always", "", "always(1)(2) == 1")
    rename["goal"] = "$ sed -i 's/def const(/def always(/' toolz/functoolz.py"
    together, mark, was_killed = threading.Barrier(3), uuid.uuid4().hex, threading.Event()

    def manager(data, _):
        known = {one["id"] for one in data.get("contracts", ())}
        said = [fact["text"].split()[-1] for fact in data.get("facts", ()) if fact["source"] == "user-asserted"]
        if not known:
            return execute(*first, requirements=[*wanted, requirement("news", "$ grep -q penult NEWS")], later=["news"])
        if not said:
            return {"action": "ask", "question": "Which file lists what is new?"}
        if "news" not in known:
            return execute(order("news", f"echo penult invert >> {said[0]}", said[0], f"test -s {said[0]}", "news"))
        return execute(rename, requirements=[renamed]) if "amended" in data else DONE

    def executor(data, talk):
        name = data["contract"]["id"]
        if talk.results:
            return obedient(data, talk)
        if "last_attempt_failed" in data:  # This mends only a snapshot that holds the draft.
            return Run("sed -i 's/dict(d)  # draft/{v: k for k, v in d.items()}/' toolz/dicttoolz.py")
        if name in ("penult", "const", "invert"):
            together.wait(PATIENCE)
        if name == "news" and not was_killed.is_set():
            return Run(f"echo half >> NEWS; sh -c 'sleep 999; :' {mark}")
        return obedient(data, talk)

    team, suite = Team(manager, executor), "python -m pytest -q toolz"
    with Model(team) as model:
        task = "Add penult, const and invert, and list them as new."
        report = document(project, "run", "--task", task, "--guard", suite, *flags(model, "claude_code"), status=3)
        assert statuses(report) == dict.fromkeys(("penult", "const", "invert"), "verified")
        attempts = [contract["attempts"][0] for contract in report["contracts"]]
        assert max(one["started"] for one in attempts) < min(one["finished"] for one in attempts)
        assert [one["cause"] for one in report["contracts"][2]["attempts"]] == ["audit", None]

        with subprocess.Popen([*MEA, "answer", "NEWS"], cwd=project, stdin=subprocess.DEVNULL) as driver:
            try:
                until(lambda: processes_with(mark) or driver.poll() is not None, PATIENCE)
            finally:
                driver.kill()
        until(lambda: not processes_with(mark))
        was_killed.set()
        assert driver.returncode == -9 and project.git("status", "--porcelain") == ""
        assert json.loads(mea(project, "report", "--json").out)["status"] == "interrupted"
        assert document(project, "resume")["status"] == "completed"
        assert project.read("NEWS") == "penult invert\n" and "def const(" in project.read("toolz/functoolz.py")

        report = document(project, "amend", "Call it always, and not const.")
    assert (report["status"], set(statuses(report, "requirements").values())) == ("completed", {"completed"})
    assert [name for name, status in statuses(report).items() if status != "verified"] == ["const"]
    ran = sorted(brief["contract"]["id"] for brief in team.briefs["executor"])
    assert ran == ["always", "const", "invert", "invert", "news", "news", "penult"]
    changed = ["NEWS", "toolz/dicttoolz.py", "toolz/functoolz.py", "toolz/itertoolz.py"]
    assert sorted(line[3:] for line in project.git("status", "--porcelain").splitlines()) == changed
    for command in (suite, *(one["text"][2:] for one in (wanted[0], renamed, wanted[2]))):
        subprocess.run(command.replace("python", sys.executable, 1), shell=True, cwd=project, check=True)
