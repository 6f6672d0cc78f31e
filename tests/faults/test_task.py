"""A task with a failure, a question and an amendment, whose driver is killed as one of its events becomes durable."""

import subprocess
import sys
from pathlib import Path

import pytest

from commandline import PATIENCE
from histories import read_lines
from mea.runtime.home import find_run
from mea.runtime.ledger import read_state
from projects import on_disk
from scripted import KEY, KEY_ENV, Model
from tasks import DONE, Team, execute, order, requirement

EVENTS = 58
IN_CI = (5, 24, 47)

DYING = """
import os, runpy, sys, threading
from injuries import after_each_event

number = int(sys.argv.pop(1))

def strike(ledger, *_):
    if ledger._seq == number:
        (killer := threading.Thread(target=lambda: (ledger.synced().result(), os.kill(os.getpid(), 9)))).start()
        if not ledger.together()._is_owned():  # Otherwise it is durable only with the rest of its group.
            killer.join()

after_each_event(strike)
runpy.run_module("mea.runtime.cli", run_name="__main__")
"""


def manager(data, _):
    known = {one["id"]: one["status"] for one in data.get("contracts", ())}
    if not known:
        half = order("half", "echo 1 >> a", "a", "grep -q 2 a", "a")
        return execute(half, requirements=[requirement("a", "$ grep -q 2 a")])
    if "rest" not in known:
        return execute(order("rest", "echo 2 >> a", "a", "grep -q 2 a", "a", repairs="half"))
    if not any(fact["source"] == "user-asserted" for fact in data.get("facts", ())):
        return {"action": "ask", "question": "Is that all?"}
    if "amended" in data:
        make = order("b", "echo 3 >> b", "b", serves="b", criteria=["$ test -s b"])
        return execute(make, requirements=[requirement("b", "$ test -s b")])
    return DONE


def next_command(state):
    if state.status == "waiting":
        return ["answer", "Yes."]
    if state.status == "completed":
        return None if state.task.amendments else ["amend", "Make b too."]
    assert state.status == "running", state.reason
    return ["resume"]


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.registry) for n in range(1, EVENTS + 1)]
)
def test_the_result_is_that_of_a_run_with_no_kill(project, tmp_path, monkeypatch, number):
    tests = Path(__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", f"{tests}:{tests / 'faults'}")
    monkeypatch.setenv(KEY_ENV, KEY)
    (plan := tmp_path / "plan.toml").write_text('task = "Make a."\n[defaults]\nattempts = 1\n')
    team, exits = Team(manager), []
    with Model(team) as model:
        command = ["run", plan, "--agent", "builtin", "--model", "m", "--base-url", model.url, "--key-env", KEY_ENV]
        while command:
            argv = [sys.executable, "-c", DYING, str(number), *command]
            done = subprocess.run(argv, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE)
            exits.append(done.returncode)
            assert done.returncode in (0, 3, -9) and len(exits) <= 4, (exits, done.stdout, done.stderr)
            command = next_command(state := read_state(ledger := find_run(None, project.path).ledger))
    assert exits.count(-9) == 1, len(read_lines(ledger))
    assert on_disk(project) == {"a": (b"1\n2\n", 0o644), "b": (b"3\n", 0o644)}
    assert [landing.contract for landing in state.landings] == ["rest", "b"] and state.task.amendments == [
        "Make b too."
    ]
    # Only the session that the kill cut short is run again.
    assert len(team.briefs["executor"]) <= 4
    assert len(state.task.rounds) == 6 and len(state.questions) == 1
