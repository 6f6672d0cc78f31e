"""Contracts that act on a system outside the project."""

import asyncio
import contextlib
import time

import pytest

from commandline import Terminal, document, mea, plan_file
from mea.runtime import MeaError, answer, apply, resume, run_async, undo
from mea.runtime.home import find_run
from mea.runtime.reports.report import load_report
from outside import Outside
from projects import Signal, contract, statuses

pytestmark = pytest.mark.needs("curl")


@pytest.fixture
def outside():
    with Outside() as server:
        yield server


@pytest.fixture
def signal(tmp_path):
    return Signal(tmp_path / "signal")


def cut_short(project, work, condition):
    """Run one contract, and cancel the run once it is under way and `condition` holds."""

    async def interrupt():
        started = []
        observer = lambda _state, lines: started.extend(one for one in lines if type(one.event).__name__ == "Started")  # noqa: E731
        task = asyncio.create_task(run_async({"contract": [work]}, project.path, observer=observer))
        while not (task.done() or (started and condition())):
            await asyncio.sleep(0.01)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(interrupt())


def test_after_a_crash_the_checks_show_that_it_happened(project, outside):
    cut_short(project, outside.contract("x", then="sleep 99"), outside.changes)
    report = resume(project=project.path)
    assert report.status == "completed" and outside.changes() == ["POST x"]
    assert [attempt.inquiry for attempt in report.contracts[0].attempts] == [False, True]


def test_after_a_crash_the_checks_show_that_it_did_not(project, outside, signal):
    cut_short(project, outside.contract("x", before=signal.wait, mounts=signal.mounts), lambda: True)
    signal.give()
    assert resume(project=project.path).status == "completed" and outside.changes() == ["POST x"]


@pytest.mark.parametrize("keys", [{"checks": "true"}, {"writes": "receipt"}])
def test_if_the_checks_cannot_tell_it_is_not_repeated_until_the_user_says_so(project, outside, signal, keys):
    if "writes" in keys:
        keys = keys | {"checks": [outside.check("x") | {"run": f"{outside.curl('GET', 'x')} && test -e receipt"}]}
    then = f"{{ {signal.wait}; {'touch receipt' if 'writes' in keys else ':'}; }}"
    cut_short(project, outside.contract("x", then=then, mounts=signal.mounts, **keys), outside.changes)
    signal.give()
    for failed in (False, True):
        report = resume(project=project.path, failed=failed)
        assert (statuses(report), report.effects[0].outcome) == ({"x": "inconclusive"}, "unknown")
    assert outside.changes() == ["POST x"]
    assert resume(project=project.path, repeat=["x"]).status == "completed"
    assert len(outside.log) == 2 and len({key for *_, key in outside.log}) == 1 and outside.log[0][2]


def test_a_wrong_setting_leaves_the_run_as_it_was(project, outside):
    project.run(outside.contract("once", checks="false"))
    for wrong in ({"max_cost": "5"}, {"jobs": -1}, {"faild": True}):
        with pytest.raises(MeaError):
            resume(project=project.path, failed=True, **wrong)
    resume(project=project.path, repeat="once", jobs=1)
    assert outside.changes() == ["POST once"] * 2


@pytest.mark.parametrize(("idempotent", "times"), [(False, 1), (True, 3)])
def test_only_an_idempotent_effect_is_tried_again(project, outside, idempotent, times):
    project.run(outside.contract("x", checks="false", attempts=3, idempotent=idempotent))
    assert len(outside.log) == times
    resume(project=project.path, failed=True)
    assert len(outside.log) == (2 * times if idempotent else 1)


def compensable(outside, name, **more):
    return outside.contract(name, compensate=outside.curl("DELETE", name), **more)


def test_a_failed_contract_is_compensated_from_what_it_left(project, outside):
    work = outside.contract(
        "x", then="echo x > id", writes="id", checks="false", compensate=outside.curl("DELETE", "$(cat id)")
    )
    report = project.run(work, compensable(outside, "y"))
    assert sorted(outside.changes()) == ["DELETE x", "POST x", "POST y"]
    assert [(effect.contract, effect.outcome) for effect in report.effects] == [("x", "compensated"), ("y", "stands")]


@pytest.mark.parametrize("withdrawal", ["atomic", "undo"])
def test_withdrawn_work_is_compensated_in_reverse_order(project, outside, withdrawal):
    work = [compensable(outside, "a", then="touch a", writes="a"), compensable(outside, "b", needs="a")]
    report = project.run(*work, contract("bad", "false"), atomic=withdrawal == "atomic")
    report = undo(project=project.path) if withdrawal == "undo" else report
    assert outside.changes() == ["POST a", "POST b", "DELETE b", "DELETE a"]
    assert set(statuses(report).values()) == {"failed"} and not (project / "a").exists()
    assert [count for _, count in report.progress][-2:] == [2, 0]


def test_a_compensation_that_fails_blocks_the_run_until_it_works(project, outside, signal):
    undoing = f"test -e {signal.folder}/go && {outside.curl('DELETE', 'x')}"
    report = project.run(outside.contract("x", checks="false", compensate=undoing, mounts=signal.mounts))
    assert (report.status, report.effects[0].outcome) == ("blocked", "compensation failed")
    signal.give()
    assert resume(project=project.path).effects[0].outcome == "compensated"
    assert outside.changes() == ["POST x", "DELETE x"]


def test_an_irreversible_contract_waits_for_approval(project, outside):
    plan = plan_file(
        project,
        outside.contract("x", effect="irreversible"),
        contract("after", "touch a", "a", needs="x"),
        contract("free", "true"),
    )
    report = document(project, "run", plan, "--accept-grants", status=3)
    assert [c["status"] for c in report["contracts"]] == ["pending", "pending", "verified"]
    assert outside.host in report["questions"][0]["text"]
    mea(project, "resume", status=3)
    assert "yes or no" in mea(project, "answer", "perhaps", status=2).err and outside.changes() == []
    assert document(project, "answer", "yes")["status"] == "completed" and outside.changes() == ["POST x"]


def test_a_refusal_cancels_it(project, outside):
    project.run(outside.contract("x", effect="irreversible"), contract("after", "true", needs="x"))
    assert statuses(answer("no", project=project.path)) == {"x": "cancelled", "after": "blocked"} and not outside.log


def test_an_approval_lapses(project, outside):
    project.run(outside.contract("x", effect="irreversible"))
    report = document(project, "answer", "yes", "--for", "0s", status=3)
    assert [question["open"] for question in report["questions"]] == [False, True] and not outside.log


def test_an_approval_is_bound_to_its_inputs(project, outside):
    from mea.runtime.control import deliver, reply
    from mea.runtime.ledger import read_state

    project.write({"input": "1"}).run(outside.contract("x", effect="irreversible", reads="input"))
    folder = find_run(None, project.path)
    deliver(folder, reply(read_state(folder.ledger), None, "yes"))
    project.write({"input": "2"})
    assert resume(project=project.path, failed=True).status == "waiting" and not outside.log


def test_a_live_driver_takes_the_answer_while_others_run(project, signal):
    async def answer_meanwhile():
        plan = {
            "contract": [
                contract("x", "true", effect="irreversible"),
                contract("slow", signal.wait, mounts=signal.mounts),
            ]
        }
        asked, landed = asyncio.Event(), asyncio.Event()

        def observer(state, _lines):
            for event, has_happened in ((asked, state.questions), (landed, state.landings)):
                if has_happened:
                    event.set()

        task = asyncio.create_task(run_async(plan, project.path, jobs=2, observer=observer))
        await asked.wait()
        await asyncio.sleep(0.2)
        await asyncio.to_thread(mea, project, "answer", "yes")
        await landed.wait()
        signal.give()
        return await task

    assert asyncio.run(answer_meanwhile()).status == "completed"


def test_a_person_at_a_terminal_is_asked(project):
    with Terminal(project, "run", plan_file(project, contract("x", "touch a", "a", effect="irreversible"))) as terminal:
        terminal.until("Enter leaves it")
        terminal.type(b"yes\n")
        assert terminal.finish() == 0 and (project / "a").exists()


def test_expired_evidence_is_stale_and_is_gathered_again(project, outside):
    work = outside.contract("x", then="touch a", writes="a", checks=[outside.check("x", expires=0.2)])
    assert project.run(work, apply=False).status == "completed"
    time.sleep(0.25)
    assert statuses(load_report(find_run(None, project.path))) == {"x": "stale"}
    outside.log.append(("DELETE", "x", ""))
    report = apply(project=project.path)
    assert (statuses(report), report.applied, (project / "a").exists()) == ({"x": "failed"}, False, False)


def test_a_command_whose_setup_failed_has_no_effect_to_compensate(project, outside):
    setup = {"run": "mkdir lib && ! { test -e a && test -e b; }", "inputs": "?", "outputs": "lib"}
    pair = [contract(name, f"touch {name}", name) for name in "ab"]
    acts = outside.contract("x", needs=["a", "b"], compensate=outside.curl("DELETE", "x"))
    report = project.run(*pair, acts, plan={"setup": setup})
    assert "the setup" in report.contract("x").attempts[0].reason
    assert (outside.changes(), report.effects[0].outcome) == ([], "absent")
