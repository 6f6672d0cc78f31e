import json
import signal
import subprocess

import pytest

from commandline import MEA, document, mea
from mea.runtime import MeaError
from mea.runtime.batch.jobs import BadJob, read_jobs
from mea.runtime.batch.results import JobResult
from mea.runtime.batch.running import Budget
from projects import Folder, Signal, contract
from waiting import until

APPEND = {"contract": [contract("append", "echo once >> log", ["log"], "test -s log")]}


def batch_file(folder, *lines):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    (folder / "jobs.jsonl").write_text(text)


def results(folder):
    return {found["id"]: found for found in map(json.loads, (folder / "jobs.results.jsonl").read_text().splitlines())}


def statuses(folder):
    return {name: found["status"] for name, found in results(folder).items()}


def test_bad_lines_and_jobs_stop_no_other_and_finished_jobs_are_not_repeated(tmp_path):
    one, two, origin = (Folder(tmp_path / name) for name in ("one", "two", "origin"))
    origin.commit({"log": "tagged\n"}).git("tag", "v1")
    origin.commit({"log": "later\n"})
    (tmp_path / "plan.json").write_text(json.dumps(APPEND))
    batch_file(
        tmp_path,
        {"id": "first", "project": "one", "plan": "plan.json"},
        "{not json",
        {"id": "second", "project": "one", "plan": APPEND},
        {"id": "red", "project": "two", "plan": {"contract": [contract("a", "test -e fixed")]}},
        {"id": "../clone", "git": f"file://{origin.path}", "ref": "v1", "plan": "plan.json"},
        {"id": "no folder", "project": "three", "plan": "plan.json"},
        {"id": "no repository", "git": "missing", "plan": "plan.json"},
        {"id": "greedy", "project": "two", "plan": {"contract": [contract("a", "true", mounts=[str(one.path)])]}},
    )
    expected = {"first": "completed", "line 2": "error", "second": "completed", "red": "failed"}
    expected |= {"../clone": "completed", "no folder": "error", "no repository": "error", "greedy": "error"}
    for _ in range(2):
        done = mea(tmp_path, "batch", "jobs.jsonl", status=1)
        assert list(statuses(tmp_path).items()) == list(expected.items())
        assert one.read("log") == "once\n" * 2
    assert "3 completed" in done.out and str(tmp_path / "jobs.work") in done.err
    assert f"{results(tmp_path)['red']['run_id']}  1 contract did not land\n" in done.out
    clone = Folder(results(tmp_path)["../clone"]["project"])
    assert (clone.path.parent, clone.read("log")) == (tmp_path / "jobs.work", "tagged\nonce\n")
    assert "--accept-grants" in results(tmp_path)["greedy"]["reason"]

    two.write({"fixed": ""})
    found = document(tmp_path, "batch", "jobs.jsonl", "--failed", "--accept-grants", status=1)["jobs"]
    assert {job["id"]: job["status"] for job in found} == expected | {"red": "completed", "greedy": "completed"}


@pytest.mark.parametrize("ending", ["kill", "interrupt", "budget"])
def test_a_batch_that_is_cut_short_goes_on_with_the_same_runs(tmp_path, ending):
    gate, projects = Signal(tmp_path / "gate"), [Folder(tmp_path / name) for name in "abc"]
    held = contract("held", gate.wait, needs=["append"], mounts=gate.mounts)
    plan = {"contract": [*APPEND["contract"], held]}
    batch_file(tmp_path, *({"id": name, "project": name, "plan": plan} for name in "abc"))
    command = ["batch", "jobs.jsonl", "-j", "2", "--accept-grants"]
    if ending == "budget":
        mea(tmp_path, *command, "--max-time", "1s", status=1)
        assert statuses(tmp_path) == {"a": "stopped", "b": "stopped", "c": "pending"}
    else:
        with subprocess.Popen([*MEA, *command], cwd=tmp_path, stderr=subprocess.DEVNULL) as driver:
            until(
                lambda: (
                    b'"running"'
                    in subprocess.run([*MEA, "report", "--json"], cwd=projects[1], capture_output=True).stdout
                )
            )
            assert "Another `mea batch`" in mea(tmp_path, *command, status=2).err
            driver.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
        assert driver.returncode == (-9 if ending == "kill" else 130)
    before = results(tmp_path)
    if ending == "kill":
        with (tmp_path / "jobs.results.jsonl").open("a") as file:
            file.write('{"id": "c", "sta')
    gate.give()
    mea(tmp_path, *command)
    assert [project.read("log") for project in projects] == ["once\n"] * 3
    assert ending == "budget" or results(tmp_path)["b"]["run_id"] == before["b"]["run_id"]


def test_jobs_share_one_pool(tmp_path):
    plan = {"contract": [contract("nap", "sleep 0.1", each=list("123"))]}
    projects = [Folder(tmp_path / name) for name in "ab"]
    batch_file(tmp_path, *({"project": name, "plan": plan} for name in "ab"))
    mea(tmp_path, "batch", "jobs.jsonl", "-j", "2")
    spans = [found["attempts"][0] for project in projects for found in document(project, "report")["contracts"]]
    assert max(sum(b["started"] <= a["started"] < b["finished"] for b in spans) for a in spans) <= 2


def test_a_file_that_holds_no_results_is_never_overwritten(tmp_path):
    batch_file(tmp_path, {"id": "a", "project": ".", "plan": APPEND})
    before = (tmp_path / "jobs.jsonl").read_text()
    assert "not a job's result" in mea(tmp_path, "batch", "jobs.jsonl", "--results", "jobs.jsonl", status=2).err
    assert (tmp_path / "jobs.jsonl").read_text() == before


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"git": "--upload-pack=x", "plan": "p"}', "not an option"),
        ('{"git": "ext::sh -c x", "plan": "p"}', "remote helper"),
        ('{"git": "u", "ref": "--orphan", "plan": "p"}', "'ref'"),
        ('{"project": "a", "git": "u", "plan": "p"}', "exactly one"),
        ('{"project": "a", "plan": "p", "plan": "q"}', "duplicate key 'plan'"),
        ('{"project": "a", "plna": "p"}', "unknown"),
        ('{"project": "a\\u0000", "plan": "p"}', "null character"),
        ('{"id": 7, "project": "b", "plan": "p"}', "line 1 is already"),
        ("[" * 100_000, "can't be read"),
    ],
    ids=range(9),
)
def test_a_bad_line_says_why(tmp_path, line, reason):
    batch_file(tmp_path, '\ufeff{"id": "7", "project": "a", "plan": "p"}\r', "\r", line)
    good, bad = read_jobs(tmp_path / "jobs.jsonl")
    assert good.id == "7" and isinstance(bad, BadJob)
    assert bad.id == "line 3" and reason in bad.reason


def test_a_list_comments_and_commas_give_the_same_jobs(tmp_path):
    def read(*lines):
        batch_file(tmp_path, *lines)
        return read_jobs(tmp_path / "jobs.jsonl")

    one, two = jobs = [{"project": name, "plan": APPEND} for name in "ab"]
    plain = read(one, two)
    assert [job.project for job in plain] == ["a", "b"]
    assert read("# first", json.dumps(one) + ", ", f" // {json.dumps(one)}", two) == plain
    assert read("\ufeff" + json.dumps(jobs, indent=2)) == plain
    assert read(json.dumps([one, 7]))[1].id == "item 2"
    with pytest.raises(MeaError, match=r"The list: it is not JSON.* line 3, column 1"):
        read("[", one, two, "]")


def test_the_budget_adds_up_all_jobs():
    spent = [JobResult(id=name, status="completed", tokens=60, cost=0.6) for name in "ab"]
    assert not Budget(cost=1.3, tokens=121, seconds=2).spent(spent, 1)
    assert "tokens" in Budget(tokens=120).spent(spent, 0)
    assert "$1" in Budget(cost=1).spent(spent, 0)
    assert "unknown" in Budget(cost=9).spent([JobResult(id="a", status="running", tokens=1, cost=None)], 0)


def test_a_job_that_ran_with_no_apply_does_not_pass_for_applied(project, tmp_path):
    batch_file(tmp_path, {"id": "a", "project": str(project.path), "plan": APPEND})
    mea(tmp_path, "batch", "jobs.jsonl", "--no-apply")
    run = results(tmp_path)["a"]["run_id"]
    assert f"mea apply {run}" in mea(tmp_path, "batch", "jobs.jsonl", status=1).out
    mea(tmp_path, "apply", run)
    (job,) = document(tmp_path, "batch", "jobs.jsonl")["jobs"]
    assert (job["applied"], job["reason"], project.read("log")) == (True, None, "once\n")


def test_a_finished_job_is_not_repeated_after_an_error_and_a_clean_up(project, tmp_path):
    batch_file(tmp_path, {"id": "a", "project": str(project.path), "plan": "plan.json"})
    for text, status in (json.dumps(APPEND), 0), ("{", 1), (json.dumps(APPEND), 0):
        (tmp_path / "plan.json").write_text(text)
        mea(tmp_path, "batch", "jobs.jsonl", status=status)
        mea(project, "gc", "--older-than", "0s")
    assert (statuses(tmp_path), project.read("log")) == ({"a": "completed"}, "once\n")
