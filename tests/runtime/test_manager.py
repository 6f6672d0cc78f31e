"""Tasks, with the built-in agent in every role and a scripted model."""

import asyncio
import contextlib
import os
import time
import uuid

import pytest

import isolated
from commandline import document, mea
from mea.runtime import MeaError, amend, answer, apply, cancel, inbox, resume, run_async
from mea.runtime.events import Ended
from mea.runtime.folder import delivery
from mea.runtime.home import find_run
from mea.runtime.ledger import Ledger, read_state
from mea.runtime.roles.auditor import FINDINGS
from mea.sandbox.conformance import processes_with
from projects import Folder, Signal, contract, statuses, when
from scripted import INPUT, KEY, KEY_ENV, Model, Run, Say, Stall, Status
from tasks import DONE, Team, agents, audit, execute, obedient, order, requirement, thorough

A, B = requirement("a", "$ test -s a"), requirement("b", "$ test -s b")
MAKE_A, MAKE_B = (order(f"make-{name}", f"echo 1 >> {name}", name, f"test -s {name}", name) for name in "ab")
STOP = {"action": "blocked", "reason": "no"}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    with contextlib.ExitStack() as stack:
        yield lambda team: agents(stack.enter_context(Model(team)))


@pytest.fixture
def run(project, serve):
    def run(team, task=None, **plan):
        return project.run(
            plan={"task": {"text": "Make a and b.", **(task or {})}, "agents": serve(team), **plan}, jobs=4
        )

    return run


def standings(report):
    return {one.id: one.status for one in report.requirements}


def rejections(team):
    return [
        one["your_last_reply_was_rejected"] for one in team.briefs["manager"] if "your_last_reply_was_rejected" in one
    ]


def test_the_manager_learns_plans_and_proves_done(project, run):
    project.write({"spec": "the answer is 42\n"})
    look = order("look", "cat spec", reads=["spec"])
    team = Team([execute(look, requirements=[A, B]), execute(MAKE_A | {"cites": ["look#1"]}, MAKE_B), DONE])
    report = run(team)
    assert (report.status, report.applied, report.rounds, standings(report)) == (
        "completed",
        True,
        3,
        {"a": "completed", "b": "completed"},
    )
    assert "42" not in str(team.briefs["manager"][0]) and "42" in team.briefs["manager"][1]["facts"][0]["text"]
    assert {one["contract"]["id"]: "42" in str(one.get("cited")) for one in team.briefs["executor"]} == {
        "look": False,
        "make-a": True,
        "make-b": False,
    }
    assert team.briefs["auditor"][-1]["request"] == "Make a and b." and "42" in report.reply
    assert [one.id for one in report.artifacts] in (["a", "b"], ["b", "a"]) and report.requirements[0].evidence
    assert set(report.cost) == {"manager", "executor", "auditor"}


def test_no_unaudited_claim_enters_the_state_or_the_reply(project, run):
    team = Team(
        [execute(order("look", "true"), MAKE_A, requirements=[A]), execute(), DONE],
        executor=lambda data, talk: Say("UNAUDITED claim") if talk.results else obedient(data, talk),
        auditor=lambda data, _: audit(data),
    )
    report = run(team)
    assert report.status == "completed" and "UNAUDITED" in str(team.briefs["auditor"])
    assert "UNAUDITED" not in repr((team.briefs["manager"], read_state(find_run(None, project.path).ledger), report))


def test_the_manager_plans_again_while_others_run(project, run, tmp_path):
    signal = Signal(tmp_path / "signal")

    def manager(data, _):
        contracts = {one["id"]: one["status"] for one in data.get("contracts", ())}
        if not contracts:
            slow = order("slow", f"{signal.wait}; echo 1 > b", "b", "test -s b", "b")
            return execute(order("bad", "touch elsewhere", "a", "true", "a"), slow, requirements=[A, B])
        if "make-a" not in contracts:
            assert contracts["slow"] == "running" and "elsewhere" in data["contracts"][0]["failed"]["reason"]
            signal.give()
            return execute(MAKE_A)
        return DONE

    report = run(Team(manager), defaults={"mounts": signal.mounts, "attempts": 1})
    assert (report.status, statuses(report)) == (
        "completed",
        {"bad": "failed", "slow": "verified", "make-a": "verified"},
    )


def test_a_requirement_that_the_manager_omits_is_caught_by_the_last_audit(project, run):
    def auditor(data, talk):
        reply = thorough(data, talk)
        return audit(data, [len(data["criteria"])]) if isinstance(reply, dict) and "b" not in data["changed"] else reply

    team = Team(
        [execute(MAKE_A, requirements=[A]), DONE, DONE, execute(MAKE_B | {"serves": ["audit#2"]}), DONE],
        auditor=auditor,
    )
    report = run(team)
    assert report.status == "completed" and standings(report) == {"a": "completed", "audit#2": "completed"}
    assert "no verified contract serves audit#2" in rejections(team)[1]


def test_a_check_that_proves_nothing_does_not_get_past_the_last_audit(run):
    report = run(Team([execute(order("idle", "true", "a", "true", "a"), requirements=[A]), DONE]))
    assert (report.status, standings(report)) == ("blocked", {"a": "stale"})


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (Say("I think we should start."), "no JSON"),
        ({"action": "dance"}, "action"),
        (DONE | {"requirements": [A]}, "not done"),
        (execute(MAKE_A), "requirements first"),
        (execute(MAKE_A, requirements=[A, B]), "no contract serves b"),
        (
            execute(MAKE_A | {"needs": ["make-b"]}, MAKE_A | {"id": "make-b", "needs": ["make-a"]}, requirements=[A]),
            "cycle",
        ),
        (execute(MAKE_A | {"network": ["example.com"]}, requirements=[A]), "network"),
        (execute(MAKE_A | {"writes": ["../a"]}, requirements=[A]), "writes"),
        (execute(MAKE_A | {"writes": ["**"]}, requirements=[A]), "must stay within"),
        (execute(MAKE_A | {"writes": ["b"]}, requirements=[A]), "protect"),
        (execute(MAKE_A | {"checks": []}, requirements=[A]), "checks"),
    ],
)
def test_a_bad_decision_comes_back_with_its_reason(run, reply, named):
    team = Team([reply, execute(MAKE_A, requirements=[A]), DONE])
    report = run(team, defaults={"writes": ["a", "b"]}, protect=["b"])
    assert report.status == "completed" and list(statuses(report)) == ["make-a"] and named in rejections(team)[0]


def test_the_manager_cannot_read_an_ignored_file_or_weaken_a_requirement(project, run):
    project.write({".env": "canary"})
    peek = order("peek", "cat .env", reads=[".env"])
    team = Team(
        [
            execute(peek, requirements=[A]),
            DONE | {"requirements": [A | {"hard": False}]},
            {"action": "blocked", "reason": "stuck"},
        ]
    )
    report = run(team)
    assert (report.status, report.reason) == ("blocked", "stuck") and "stands as it was stated" in rejections(team)[0]
    assert "canary" not in str(team.briefs) and "canary" not in str(resume(project=project.path, failed=True))


def test_a_manager_that_repeats_itself_is_warned_and_then_stopped(run):
    def manager(data, _):
        return execute(order(f"try{data['round'].split()[0]}", "true", "a", "false", "a"), requirements=[A])

    team = Team(manager)
    report = run(team, defaults={"attempts": 1})
    assert report.status == "blocked" and "no progress" in report.reason and len(report.contracts) == 1
    assert "repeats try1" in rejections(team)[0] and "new approach" in team.briefs["manager"][-1]["warning"]


def test_damage_by_a_round_that_times_out_is_not_completed(project, run, skip_time):
    def executor(data, talk):
        if data["contract"]["id"] == "make-a":
            return obedient(data, talk)
        return (skip_time(600) or Stall()) if talk.results else Run(": > a")

    team = Team([execute(MAKE_A, requirements=[A]), execute(order("polish", "", "a", "true", "a")), DONE], executor)
    report = run(team, defaults={"timeout": 600, "attempts": 1})
    assert report.status == "blocked" and "polish did not land" in report.reason and project.read("a") == "1\n"


def test_a_constraint_is_audited_on_every_change_and_a_preference_may_fail(project, run):
    rules = [A, requirement("clean", "$ ! grep -qs dirty a", throughout=True), B | {"hard": False}]
    team = Team(
        [execute(order("dirty", "echo dirty > a", "a", "true", "a"), requirements=rules), execute(MAKE_A), DONE]
    )
    report = run(team, defaults={"attempts": 1})
    assert (report.status, standings(report)) == ("completed", {"a": "completed", "clean": "completed", "b": "blocked"})


def test_a_repair_by_the_manager_keeps_partial_work(project, run):
    half = order("half", "echo 1 > a", ["a", "b"], "test -s b", ["a", "b"])
    rest = order("rest", "echo 1 > b", ["a", "b"], "test -s a -a -s b", ["a", "b"], repairs="half")
    assert (
        run(Team([execute(half, requirements=[A, B]), execute(rest), DONE]), defaults={"attempts": 1}).status
        == "completed"
    )


def test_rounds_run_out_with_progress_kept(project, run):
    report = run(Team([execute(MAKE_A, requirements=[A, B], later=["b"]), execute(MAKE_B), DONE]), {"max_rounds": 1})
    assert (report.status, os.listdir(project), standings(report)) == (
        "stopped",
        ["a"],
        {"a": "completed", "b": "pending"},
    )
    assert resume(project=project.path, max_rounds=3).status == "completed" and project.read("a") == "1\n"


def test_an_answer_is_user_asserted_and_edits_made_meanwhile_are_audited(project, run):
    question = {"action": "ask", "question": "Which one?"}
    team = Team(
        [
            execute(MAKE_A, requirements=[A, B], later=["b"]),
            question,
            execute(order("copy", "cp mine b", "b", "test -s b", "b")),
            DONE,
        ]
    )
    assert run(team, guards=["! grep -qs broken mine"]).status == "waiting"
    project.write({"mine": "broken\n"})
    assert "guard" in mea(project, "answer", "The second.", status=2).err
    project.write({"mine": "sound\n"})
    report = resume(project=project.path)
    assert (report.status, project.read("b")) == ("completed", "sound\n") and team.briefs["manager"][2][
        "edited_by_the_user"
    ] == ["mine"]
    assert [(fact.source, fact.text) for fact in report.facts] == [("user-asserted", "Which one? Answer: The second.")]


@pytest.mark.parametrize("guards", [[], [{"run": "touch built", "scratch": True}]])
def test_the_managers_checks_may_build_if_it_asks_or_the_users_own_do(project, run, guards):
    builds = MAKE_A | {"checks": ["cp a built"]}
    team = Team([execute(builds | {"scratch": not guards}, requirements=[A]), DONE])
    assert (run(team, guards=guards).status, os.listdir(project)) == ("completed", ["a"])
    assert "install nothing" in team.briefs["manager"][0]["executors_may_reach"]


def test_an_amendment_after_the_run_makes_the_affected_work_stale(project, run):
    two = order("two", "echo 2 > a", "a", "grep -q 2 a", "a")
    first = execute(MAKE_A | {"checks": ["grep -q 1 a"]}, MAKE_B, requirements=[A, B])
    assert (
        run(Team([first, DONE, execute(two, requirements=[requirement("a", "$ grep -q 2 a")]), DONE])).status
        == "completed"
    )
    report = amend("a must hold 2.", project=project.path)
    assert (report.status, statuses(report)) == (
        "completed",
        {"make-a": "stale", "make-b": "verified", "two": "verified"},
    )
    assert (project.read("a"), project.read("b"), report.amendments) == ("2\n", "1\n", ["a must hold 2."])


def amend_during_the_run(project, serve, ray=None):
    mark = uuid.uuid4().hex
    slow = order("slow", f"echo old > a; sh -c 'sleep 999; :' {mark}", "a", "true", "a")
    plan = {
        "task": "Make a.",
        "agents": serve(Team([execute(slow, requirements=[A]), execute(MAKE_B, requirements=[B], retire=["a"]), DONE])),
    }

    async def amend_meanwhile():
        task = asyncio.create_task(run_async(plan, project.path, ray=ray))
        while not (processes_with(mark) or task.done()):
            await asyncio.sleep(0.02)
        await asyncio.to_thread(mea, project, "amend", "Make b instead.")
        assert not processes_with(mark)
        return await task

    report = asyncio.run(amend_meanwhile())
    assert (report.status, statuses(report), os.listdir(project)) == (
        "completed",
        {"slow": "cancelled", "make-b": "verified"},
        ["b"],
    )
    used = report.cost["executor"]  # One model call for the work that was ended, and two for the other.
    assert (used.calls, used.input_tokens) == (2, 3 * INPUT)


def test_an_amendment_during_the_run_ends_the_work_under_way(project, serve):
    amend_during_the_run(project, serve)


def amend_on_ray(folder):
    with contextlib.ExitStack() as stack:
        amend_during_the_run(Folder(folder), lambda team: agents(stack.enter_context(Model(team))), "local")


def test_on_ray_too_what_the_ended_work_had_spent_is_counted(tmp_path):
    isolated.call(amend_on_ray, tmp_path / "user", tmp_path / "project", env={KEY_ENV: KEY})


def test_the_command_line_takes_a_config_a_task_file_and_flags_for_each_role(project, serve, tmp_path):
    team = Team([execute(MAKE_A, requirements=[A]), {"action": "ask", "question": "Sure?"}, DONE])
    table = serve(team)
    mea(project, "init")
    assert "already exists" in mea(project, "init", status=2).err
    (tmp_path / "task.txt").write_bytes("\ufeffMake ä.\r\n".encode())
    flags = ["--agent", "builtin", "--model", "usual", "--base-url", table["base_url"], "--key-env", KEY_ENV]
    roles = ["--manager-model", "wise", "--cli-executor-timeout", 99, "--workspace", project.path, "--no-dashboard"]
    assert (
        document(tmp_path, "run", "--task", f"@{tmp_path}/task.txt", *flags, *roles, status=3)["task"].strip()
        == "Make ä."
    )
    assert "completed: $ test -s a" in mea(project, "answer", "Yes", "I", "am").out
    assert (team.briefs["manager"][0]["model"], team.briefs["executor"][0]["model"]) == ("wise", "usual")
    assert "--task" in mea(project, "run", status=2).err
    assert "put a space before the @" in mea(project, "run", "--task", "@shop/core is slow", status=2).err


def test_a_question_with_no_answer_stays_open(project, run):
    run(Team([{"action": "ask", "question": "Which?", "choices": ["x", "y"]}, {"action": "blocked", "reason": "no"}]))
    assert resume(project=project.path).status == "waiting"
    assert answer("x", project=project.path).status == "blocked"


def test_the_users_own_contracts_run_beside_the_managers_also_after_it_was_blocked(project, run):
    team = Team([{"action": "blocked", "reason": "no"}, execute(MAKE_A, requirements=[A]), DONE])
    assert run(team, contract=[contract("own", "echo 1 > b", "b")]).status == "blocked"
    report = resume(project=project.path)
    assert (report.status, statuses(report)) == ("completed", {"own": "verified", "make-a": "verified"})


def test_findings_go_stale_and_do_not_take_out_the_work_that_mends_what_they_found(project, run):
    project.write({"a": ""})
    look = order("look", "echo a is empty", checks="! test -s a", reads=["a"], criteria=["$ ! test -s a"])
    report = run(Team([execute(look, requirements=[A]), execute(MAKE_A), DONE]))
    assert (report.status, project.read("a")) == ("completed", "1\n")
    assert [fact.status for fact in report.facts] == ["stale"] and "empty" not in report.reply


def test_findings_are_stale_if_work_landed_while_they_were_made(project, run, tmp_path):
    signal = Signal(tmp_path / "signal")

    def manager(data, _):
        if "contracts" not in data:
            return execute(order("look", f"{signal.wait}; echo no a"), MAKE_A, requirements=[A], wake_after=["make-a"])
        signal.give()
        return DONE

    report = run(Team(manager), defaults={"mounts": signal.mounts})
    assert report.status == "completed" and [fact.status for fact in report.facts] == ["stale"]


def test_a_constraint_that_is_taken_back_no_longer_binds(project, run):
    clean = requirement("clean", "$ ! grep -qs dirty a", throughout=True)
    dirty = order("dirty", "echo dirty >> a", "a", "grep -q dirty a", "a")
    run(Team([execute(MAKE_A, requirements=[A, clean]), DONE, execute(dirty, retire=["clean"]), DONE]))
    report = amend("a is to be dirty.", project=project.path)
    assert (report.status, project.read("a")) == ("completed", "1\ndirty\n")


def test_a_repair_keeps_only_the_work_within_its_own_write_set(project, run):
    wide = order("wide", "echo 1 | tee a b", ["a", "b"], "false", "a")
    team = Team([execute(wide, requirements=[A]), execute(MAKE_A | {"repairs": "wide"}), DONE])
    assert run(team, defaults={"attempts": 1}).status == "completed"
    assert (os.listdir(project), project.read("a")) == (["a"], "1\n1\n")


def test_nulls_are_left_out_a_note_outlasts_a_rejection_and_an_executor_hears_the_answer(project, run):
    question = {"action": "ask", "question": "Which?", "reason": "my note"}
    team = Team([question, {"action": "dance"}, execute(MAKE_A | {"reads": None}, requirements=[A]), DONE])
    run(team)
    assert answer("The first.", project=project.path).status == "completed"
    assert team.briefs["manager"][2]["your_last_note"] == "my note" and "The first." in str(team.briefs["executor"])


def test_refuted_work_is_not_dropped_from_under_a_running_contract(project, serve, tmp_path):
    signal = Signal(tmp_path / "signal")
    wrong = order("wrong", ": > a", "a", "test -e a", "a")
    slow = order("slow", f"{signal.wait}; echo 1 > a", "a", "test -s a", "a", needs=["wrong"])

    def finish(_data, _talk):
        signal.give()
        return DONE

    steps = [execute(wrong, requirements=[A]), DONE, execute(slow, order("look", "true")), execute(drop=["wrong"])]
    team = Team(lambda data, talk: steps.pop(0) if steps else finish(data, talk))
    report = project.run(
        plan={"task": {"text": "Make a."}, "defaults": {"mounts": signal.mounts}, "agents": serve(team)},
        observer=when("Evicted", signal.give),
    )
    assert (report.status, project.read("a")) == ("completed", "1\n") and "under way" in rejections(team)[-1]


def test_only_work_that_the_last_audit_refuted_can_be_dropped_with_its_checks(project, run):
    wrong = order("wrong", ": > a", "a", "! test -s a", "a")
    again = execute(MAKE_A, drop=["wrong"])
    team = Team([execute(wrong, requirements=[A]), again, DONE, again, DONE])
    assert (run(team).status, project.read("a")) == ("completed", "1\n") and "which wrong is not" in rejections(team)[0]


def test_work_that_goes_with_dropped_work_runs_again_before_what_needs_it(project, run):
    wrong = order("wrong", ": > a", "a", "test -e a", "a")
    beside = execute(MAKE_B | {"reads": ["a"]}, requirements=[B], later=["a"])
    mend = execute(MAKE_A | {"needs": ["make-b"]}, drop=["wrong"])
    report = run(Team([execute(wrong, requirements=[A]), DONE, beside, mend, DONE]))
    assert (report.status, project.read("a"), project.read("b")) == ("completed", "1\n", "1\n")


def test_an_amendment_that_is_sent_twice_leaves_the_work_for_it_running(project, run):
    def executor(data, talk):
        if not talk.results:
            amend("Only a.", project=project.path)
        return obedient(data, talk)

    run(Team([STOP, execute(MAKE_A, requirements=[A]), DONE], executor))
    report = amend("Only a.", project=project.path)
    assert (report.status, report.amendments, report.reruns) == ("completed", ["Only a."], {})


def test_a_task_whose_first_model_call_fails_can_be_resumed(project, run):
    team = Team([Status(401)])
    with pytest.raises(MeaError, match="`mea resume` goes on"):
        run(team)
    team.roles["manager"] = [execute(MAKE_A, requirements=[A]), DONE]
    assert (resume(project=project.path).status, project.read("a")) == ("completed", "1\n")


def test_a_blocked_task_goes_on_after_its_work_was_applied_by_hand(project, serve):
    team = Team([execute(MAKE_A, requirements=[A]), STOP, DONE])
    assert project.run(plan={"task": "Make a.", "agents": serve(team)}, apply=False).status == "blocked"
    assert apply(project=project.path).applied and resume(project=project.path).status == "completed"


def test_the_users_own_contract_gets_another_turn_though_the_manager_dropped_it(project, run):
    team = Team([execute(MAKE_A, requirements=[A]), DONE | {"drop": ["own"]}, DONE])
    assert run(team, contract=[contract("own", "cp mine b", "b")]).status == "failed"
    project.write({"mine": "1"})
    assert (resume(project=project.path, failed=True).status, project.read("b")) == ("completed", "1")


@pytest.mark.parametrize(
    ("then", "turns"), [(STOP, 2), (execute(MAKE_A), 1), (execute(MAKE_B, requirements=[B], retire=["a"]), 1)]
)
def test_a_contract_that_was_replaced_or_amended_away_gets_no_other_turn(project, run, then, turns):
    first = execute(order("first", "cat mine >> a", "a", "test -s a", "a"), requirements=[A])
    run(Team([first, STOP, then, STOP]), defaults={"attempts": 1})
    assert (amend("b instead.", project=project.path) if "retire" in then else resume(project=project.path)).rounds > 2
    project.write({"mine": "1\n"})
    assert len(resume(project=project.path, failed=True).contract("first").attempts) == turns
    assert resume(project=project.path, repeat="first").contract("first").status == "verified"


@pytest.mark.parametrize("edits", [{}, {"mine": ""}])
def test_findings_that_a_person_refused_do_not_become_facts(project, run, edits):
    def executor(data, _):
        return Say("the truth" if "last_attempt_failed" in data else "a falsehood")

    look = order("look", "", serves="a", review="person")
    run(Team([execute(look, requirements=[requirement("a")]), DONE], executor))
    project.write(edits)
    answer("no, that is false", project=project.path)
    assert [fact.text for fact in answer("yes", project=project.path).facts] == ["the truth"]


def test_the_criteria_of_a_change_last_even_if_the_manager_copies_the_one_for_findings(project, run):
    first = MAKE_A | {"criteria": [FINDINGS, "$ grep -q 1 a"]}
    spoil = order("spoil", "echo 2 > a", "a", "true", "a")
    report = run(Team([execute(first, spoil, requirements=[A]), DONE | {"drop": ["spoil"]}]))
    assert (statuses(report), project.read("a")) == ({"make-a": "verified", "spoil": "failed"}, "1\n")


def test_verified_work_is_applied_when_the_budget_runs_out_in_the_last_audit(project, run):
    team = Team([execute(MAKE_A, requirements=[A]), DONE], auditor=lambda *_: Run("true"))
    assert (run(team, budget={"tokens": 8 * INPUT}).status, os.listdir(project)) == ("stopped", ["a"])
    assert team.briefs["auditor"]
    team.roles["auditor"] = thorough
    assert (resume(project=project.path, max_tokens=99 * INPUT).status, project.read("a")) == ("completed", "1\n")


def test_the_manager_cannot_ask_for_an_ignored_file_that_only_the_users_own_contract_reads(project, run):
    project.commit({".gitignore": "data/\n", "data/secret": "canary", "data/open": "public"})
    peeks = [execute(order("peek", "cat data/*", reads=[name]), requirements=[A]) for name in ("data/**", "data/open")]
    team = Team([*peeks, STOP])
    run(team, contract=[contract("own", "test -s data/secret", reads="data/secret")], defaults={"reads": "data/open"})
    assert "canary" not in str(team.briefs) and "public" in str(team.briefs) and "data/**" in rejections(team)[0]


def test_the_last_audit_sees_the_data_that_the_work_was_given(project, run, tmp_path):
    project.commit({".gitignore": "data/\n", "data/in": "1\n", "data/unused": ""})
    (tmp_path / "table").write_text("1\n")
    same = requirement("a", f"$ cmp a data/in && cmp a {tmp_path}/table && test ! -e data/unused")
    team = Team([execute(MAKE_A | {"reads": ["data/in"]}, requirements=[same]), DONE])
    assert run(team, defaults={"reads": "data/**", "mounts": str(tmp_path / "table")}).status == "completed"


def test_an_amendment_during_the_apply_may_lead_to_the_same_tree(project, run, monkeypatch):
    async def amended_first(context, *more):
        if not context.state.task.amendments:
            inbox.post(find_run(None, project.path), inbox.Amend(text="Just so."))
            await asyncio.Event().wait()
        await delivery.apply(context, *more)

    monkeypatch.setattr("mea.runtime.driver.apply", amended_first)
    again = execute(MAKE_A | {"id": "again"}, requirements=[requirement("a")])
    report = run(Team([execute(MAKE_A, requirements=[A]), DONE, again, DONE]))
    assert (report.status, project.read("a")) == ("completed", "1\n")


@pytest.mark.parametrize("killed", [False, True])
def test_cancelling_a_run_at_rest_spends_none_of_its_time(project, run, monkeypatch, killed):
    team = Team([{"action": "ask", "question": "Sure?"}, execute(MAKE_A, requirements=[A]), DONE])
    with monkeypatch.context() as patched:
        if killed:
            record = Ledger.record
            patched.setattr(Ledger, "record", lambda self, event: isinstance(event, Ended) or record(self, event))
        run(team, budget={"seconds": 3600})
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7200)
    assert cancel(project=project.path).status == "cancelled"
    assert answer("Yes", project=project.path).status == "completed"


def test_the_manager_is_told_of_an_end_guard_that_fails(project, run):
    team = Team([execute(MAKE_A, requirements=[A]), DONE, execute(MAKE_B | {"serves": ["guard#1"]}), DONE])
    report = run(team, guards=[{"run": "cat b", "when": "end"}])
    assert (report.status, project.read("a"), project.read("b")) == ("completed", "1\n", "1\n")
    first, _, told, _ = team.briefs["manager"]
    assert first["guards_at_the_end"] == ["cat b"] and not first.get("guards_on_every_landing")
    assert "No such file" in told["requirements"][-1]["refuted_by_last_audit"]


def test_a_task_whose_end_guard_is_never_mended_applies_nothing(project, run):
    report = run(Team([execute(MAKE_A, requirements=[A]), *[DONE] * 9]), guards=[{"run": "cat b", "when": "end"}])
    assert (report.status, os.listdir(project)) == ("blocked", []) and "cat b" in report.reason


def test_the_last_audit_is_repeated_if_an_ignored_input_changes_before_the_apply(project, serve):
    project.commit({".gitignore": "data/\n", "data/in": "1\n"})
    team = Team([execute(MAKE_A | {"reads": ["data/in"]}, requirements=[requirement("a", "$ cmp a data/in")]), DONE])
    plan = {"task": {"text": "Make a."}, "agents": serve(team), "defaults": {"reads": "data/**"}}
    assert project.run(plan=plan, apply=False).status == "completed"
    report = apply(project=project.write({"data/in": "2\n"}).path)
    assert not report.applied and "data/in" in report.reason
    assert apply(project=project.write({"data/in": "1\n"}).path).applied
