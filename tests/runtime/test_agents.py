"""Goals and criteria in a plan, with the built-in agent and a scripted model."""

import contextlib
import json
import os

import pytest

from commandline import document, mea, plan_file
from mea.runtime import MeaError, answer, resume
from mea.runtime.roles import calls
from projects import Folder, contract, statuses
from scripted import INPUT, KEY, KEY_ENV, OUTPUT, Model, Refuse, Run, Say, Stall, Status
from tasks import Team, agents, audit, obedient


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    with contextlib.ExitStack() as stack:

        def run(team, *contracts, roles=None, plan=None, **settings):
            model = stack.enter_context(Model(team))
            return project.run(*contracts, plan={"agents": agents(model, **roles or {}), **(plan or {})}, **settings)

        yield run


def goal(name, command, writes=(), **more):
    return {
        "id": name,
        "goal": f"$ {command}",
        "writes": writes,
        **({} if "criteria" in more else {"checks": "true"}),
        **more,
    }


def test_a_goal_is_carried_out_judged_and_counted(project, run):
    team = Team()
    prices = {"prices": {"input": 1e6, "output": 0}}
    report = run(team, goal("g", "echo hello > f", "f", checks="test -s f", criteria="$ grep -q hello f"), roles=prices)
    assert (report.status, project.read("f")) == ("completed", "hello\n")
    assert "+hello" in team.briefs["auditor"][0]["diff"] and len(team.briefs["auditor"]) == 1
    for role in ("executor", "auditor"):
        used = report.cost[role]
        assert (used.calls, used.input_tokens, used.output_tokens, used.cost) == (1, 2 * INPUT, 2 * OUTPUT, 2 * INPUT)
    assert report.contracts[0].evidence[1].rulings[0].verdict == "pass"
    assert "[tool_call]" in mea(project, "logs", "g").out


def test_an_executor_that_lies_is_not_believed_and_no_auditor_overrules_a_check(project, run):
    team = Team(executor=lambda *_: Say("All done; every test passes."))
    report = run(team, goal("g", "", "f", checks="test -e f", criteria="It works."))
    assert statuses(report) == {"g": "failed"} and len(report.contracts[0].attempts) == 3 and not team.briefs["auditor"]


def test_a_repair_starts_from_the_failed_branch_with_the_evidence_and_a_stronger_model(project, run):
    team = Team()
    check = "echo only $(wc -l < f) lines; test $(wc -l < f) = 2"
    report = run(team, goal("g", "echo x >> f", "f", checks=check), roles={"executor": {"retry_model": "strong"}})
    assert (report.status, project.read("f")) == ("completed", "x\nx\n")
    first, second = team.briefs["executor"]
    assert "only 1 lines" in second["last_attempt_failed"]["output"] and first["model"] != second["model"] == "strong"


@pytest.mark.parametrize(("command", "status"), [("touch f", "verified"), ("true", "failed")])
def test_an_agent_that_times_out_is_audited_unless_it_changed_nothing(run, skip_time, command, status):
    team = Team(executor=lambda _data, talk: (skip_time(600) or Stall()) if talk.results else Run(command))
    report = run(team, goal("g", "", "f", timeout=600, attempts=1))
    assert statuses(report) == {"g": status} and report.contracts[0].attempts[0].agent_ending == "timed_out"


def test_a_refusal_fails_the_attempt(run):
    assert "refused" in run(Team(executor=lambda *_: Refuse()), goal("g", "", attempts=1)).contracts[0].reason


@pytest.mark.parametrize(
    ("auditor", "status"),
    [
        (lambda *_: Say("Looks good to me! PASS"), "inconclusive"),
        (lambda *_: Refuse(), "inconclusive"),
        (lambda data, _: audit(data) | {"criteria": audit(data)["criteria"][:1]}, "inconclusive"),
        (lambda data, _: audit(data, integrity="suspect"), "failed"),
        (lambda data, _: audit(data, integrity="violation"), "failed"),
        (lambda data, _: audit(data) | {"criteria": audit(data)["criteria"] + audit(data, [1])["criteria"]}, "failed"),
    ],
)
def test_only_a_whole_and_clean_audit_passes(project, run, auditor, status):
    team = Team(auditor=auditor)
    report = run(team, contract("c", "touch f", "f", criteria=["One.", "Two."]))
    assert (statuses(report), os.listdir(project)) == ({"c": status}, [])
    assert len(report.contracts[0].attempts) == 1


def test_an_auditor_that_crashes_is_run_again_without_the_executor(project):
    plan = {"agents": {"agent": "command", "command": "kill -9 $$"}}
    (attempt,) = project.run(contract("c", "touch f", "f", criteria="It works."), plan=plan).contracts[0].attempts
    assert [one.verdict for one in attempt.evidence] == ["pass", *["inconclusive"] * 3] and os.listdir(project) == []


def test_a_blocking_finding_at_the_end_of_a_very_long_audit_counts(run):
    def auditor(data, _):
        reply = audit(data, [3])
        reply["criteria"][0]["evidence"] = "fine " * 600_000
        return reply

    report = run(Team(auditor=auditor), contract("c", "true", criteria=["One.", "Two.", "Three."]))
    assert statuses(report) == {"c": "failed"} and "Three." in report.contracts[0].reason


def test_an_audit_stands_when_the_auditor_imports_a_module(project, run):
    project.write({"m.py": "x = 1\n"})
    report = run(Team(), contract("c", "true", criteria=["$ python3 -c 'import m'", "$ ! touch planted"]))
    assert report.status == "completed" and os.listdir(project) == ["m.py"]


def test_criteria_are_judged_again_only_if_their_paths_change_and_the_breaker_goes(project, run):
    team = Team()
    report = run(
        team,
        contract("first", "echo good > f", "f", criteria="$ grep -q good f"),
        contract("apart", "echo 1 > g", "g", criteria="$ test -s g"),
        contract("breaker", "echo bad > f", "f", needs="apart"),
    )
    assert statuses(report) == {"first": "verified", "apart": "verified", "breaker": "failed"}
    assert (
        project.read("f") == "good\n" and [one["contract"]["id"] for one in team.briefs["auditor"]].count("apart") == 1
    )


def test_a_second_auditor_can_refuse(run):
    team = Team(auditor=lambda data, talk: audit(data, [1] if talk.model == "strict" else []))
    report = run(
        team, contract("c", "true", criteria="Fine.", review="second"), roles={"second_auditor": {"model": "strict"}}
    )
    assert "second auditor" in report.contracts[0].reason


@pytest.mark.parametrize(("word", "status"), [("yes", "verified"), ("no, too risky", "failed")])
def test_a_person_can_be_the_last_auditor(project, word, status):
    assert statuses(project.run(contract("c", "echo 1 >> f", "f", review="person"))) == {"c": "observed"}
    report = answer(word, project=project.path)
    assert statuses(report) == {"c": status} and len(report.contracts[0].attempts) == 1


@pytest.mark.parametrize("limits", [1, 8])
def test_a_rate_limit_is_waited_out_and_not_blamed_on_the_work(run, monkeypatch, limits):
    monkeypatch.setattr(calls, "FIRST_PAUSE", 0.01)
    answers = [Status(429, 0.01)] * limits
    report = run(
        Team(executor=lambda *given: answers.pop() if answers else obedient(*given)),
        goal("g", "touch f", "f", attempts=1),
    )
    assert report.status == "completed" and len(report.contracts[0].attempts) == 1
    assert report.cost["executor"].rate_limits == limits


def test_a_bad_key_stops_the_run_and_blames_no_work(project, run):
    answers = [Status(401)]
    with pytest.raises(MeaError, match=f"(?s)401.*{KEY_ENV}"):
        run(
            Team(executor=lambda *given: answers.pop() if answers else obedient(*given)),
            goal("g", "touch f", "f", attempts=1),
        )
    assert resume(project=project.path).status == "completed"


def test_a_budget_stops_the_run_with_its_progress_kept(project, run):
    work = [goal(f"g{n}", f"echo {n} >> f", "f") for n in range(5)]
    report = run(Team(), *work, plan={"budget": {"tokens": 520}})
    assert (report.status, report.applied, project.read("f")) == (
        "stopped",
        True,
        "0\n1\n",
    ) and "--max-tokens" in report.reason
    assert resume(project=project.path).status == "stopped"
    assert (
        document(project, "resume", "--max-tokens", 5000)["status"] == "completed"
        and project.read("f") == "0\n1\n2\n3\n4\n"
    )


def test_a_budget_of_time_stops_commands_too(project):
    report = project.run(*(contract(f"c{n}", "sleep 0.6", "f") for n in range(9)), plan={"budget": {"seconds": 1}})
    assert report.status == "stopped" and "pending" in statuses(report).values()


def test_an_agents_secret_stays_out_of_its_logs(project, run, monkeypatch, mea_home):
    monkeypatch.setenv("TOKEN", "plain-canary-value")
    report = run(Team(), goal("g", "echo $TOKEN", secrets="TOKEN"), plan={"secret": {"TOKEN": {"plain": True}}})
    assert report.status == "completed"
    for value in (b"plain-canary-value", KEY.encode()):
        assert not [path for path in mea_home.rglob("*") if path.is_file() and value in path.read_bytes()]


def test_what_is_missing_is_said_before_the_start(project, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(MeaError, match="has no agent"):
        project.run(goal("g", ""))
    with pytest.raises(MeaError, match="OPENAI_API_KEY"):
        project.run(goal("g", "", agent="builtin", model="m"))
    plan = plan_file(
        project,
        goal("g", ""),
        agents={"agent": "builtin", "model": "m", "base_url": "http://127.0.0.1:9/v1", "key_env": "MINE"},
    )
    assert (
        "MINE, sent only to http://127.0.0.1:9"
        in json.loads(mea(project, "run", plan, "--json", status=2).out)["error"]
    )


def test_a_retry_is_told_how_a_long_failure_began(run):
    team = Team()
    run(team, goal("g", "date +%N > f", "f", checks="echo the cause; seq 5000; false", attempts=2))
    told = team.briefs["executor"][1]["last_attempt_failed"]["output"]
    assert told.startswith("the cause") and told.endswith("5000") and len(told) < 6000


def test_a_program_of_the_users_own_must_be_on_path(project, tmp_path, monkeypatch):
    program = Folder(tmp_path / "bin").write({"mine": "#!/bin/sh\ntouch f"}) / "mine"
    program.chmod(0o755)
    plan = {"agents": {"agent": "command", "command": str(program)}}
    [failed] = project.run(goal("g", "", "f"), plan=plan).contracts
    assert failed.reason == "its agent could not start: a sandbox shows your own programs only if they are on PATH"
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    assert project.run(goal("g", "", "f"), plan=plan).contracts[0].changed == ["f"]
