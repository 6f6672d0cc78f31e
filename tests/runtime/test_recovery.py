"""Resume, cancel, apply, undo and gc, with drivers that really die."""

import contextlib
import json
import os
import signal as signals
import subprocess
import time
import uuid

import pytest

from commandline import MEA, document, mea, plan_file
from histories import read_lines
from mea.runtime import MeaError, apply, inbox, resume, undo
from mea.runtime.home import RunFolder, find_run, runs
from mea.runtime.ledger import read_state
from mea.runtime.reports.report import load_report
from mea.sandbox.conformance import processes_with
from projects import Folder, Signal, contract, on_disk, statuses, when

LINES = "".join(f"line {number}\n" for number in range(12))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state_of(project):
    return read_state(find_run(None, project.path).ledger)


@contextlib.contextmanager
def driver(project, plan, *flags, reaches):
    """`mea run` in the background, once its contracts have the statuses in `reaches`."""
    process = subprocess.Popen(
        [*MEA, "run", plan, "--accept-grants", "-j2", *flags], cwd=project, stdout=subprocess.DEVNULL
    )
    try:
        until(
            lambda: runs(project.path) and all(state_of(project).contracts[n].status == s for n, s in reaches.items())
        )
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def signal(tmp_path):
    # A folder down, so that giving the signal does not count as a change to the mount.
    given = Signal(Folder(tmp_path / "mount").path / "signal")
    given.mounts = [str(tmp_path / "mount")]
    return given


def test_a_killed_driver_leaves_nothing_running_and_resumes_with_its_settings(project, signal):
    mark = uuid.uuid4().hex
    plan = plan_file(
        project,
        contract("quick", "echo 1 >> a", "a"),
        contract("slow", f"{signal.wait}; echo $V >> b # {mark}", "b", mounts=signal.mounts, env={"V": "kept"}),
    )
    with driver(project, plan, "--no-apply", "--snapshots=copy", reaches={"quick": "verified", "slow": "running"}):
        assert "another process" in mea(project, "resume", status=2).err
    until(lambda: not processes_with(mark))
    assert document(project, "report")["status"] == "interrupted"
    plan.unlink()
    signal.give()
    report = document(project, "resume")
    assert (report["status"], report["applied"], os.listdir(project)) == ("completed", False, [])
    assert [len(c["attempts"]) for c in report["contracts"]] == [1, 2]
    assert [recovery["contracts"] for recovery in report["recoveries"]] == [["slow"]] and report["reruns"] == {
        "interrupted": 1
    }
    assert (state_of(project).options.snapshots, state_of(project).options.jobs) == ("copy", 2)
    assert document(project, "apply")["applied"] and (project.read("a"), project.read("b")) == ("1\n", "kept\n")


def test_killed_between_audit_and_merge_then_gc_the_work_lands_once(project, signal, mea_home):
    waits = f"test ! -e a || {{ {signal.wait}; }}"
    plan = plan_file(
        project,
        contract("holder", "true", checks=waits, reads="a", mounts=signal.mounts),
        contract("work", "echo once >> a", "a", "test -s a"),
    )
    with driver(project, plan, reaches={"work": "observed"}):
        until(
            lambda: any(
                getattr(line.event, "command", "") == "test -s a"
                for line in read_lines(find_run(None, project.path).ledger)
            )
        )
    cleaned = document(project, "gc", "--older-than", "0s")
    assert not cleaned["removed"] and len(cleaned["kept"]) == 1
    assert list(mea_home.glob("projects/*/snapshots/scratch/*")) == []
    signal.give()
    (attempt,) = resume(project=project.path).contract("work").attempts
    assert len(attempt.evidence) == 1 and project.read("a") == "once\n"


def test_evidence_from_another_environment_is_not_reused(project, monkeypatch, tmp_path):
    project.run(contract("c", "touch a", "a", "test -e a"), apply=False)
    monkeypatch.setenv("PATH", f"{Folder(tmp_path / 'tools').path}:{os.environ['PATH']}")
    report = apply(project=project.path)
    assert report.applied and len({found.environment for found in report.contracts[0].evidence}) == 2


@pytest.mark.parametrize("how", ["command", signals.SIGINT, signals.SIGTERM])
def test_a_cancelled_command_gets_a_grace_period_and_the_run_resumes(project, signal, tmp_path, how):
    mark = uuid.uuid4().hex
    stubborn = f"trap '' TERM; {signal.wait}; touch a # {mark}"
    with driver(
        project, plan_file(project, contract("c", stubborn, "a", mounts=signal.mounts)), reaches={"c": "running"}
    ) as process:
        if how == "command":
            assert document(project, "cancel")["status"] == "cancelled" and not processes_with(mark)
        else:
            process.send_signal(how)
        assert process.wait(60) == 130 and not processes_with(mark)
    signal.give()
    assert resume(project=project.path).status == "completed" and os.listdir(project) == ["a"]


def test_resume_failed_retries_only_what_did_not_land_on_the_folder_as_fixed(project):
    project.write({"tool": "exit 1\n"})
    work = [
        contract("good", "echo 1 >> a", "a"),
        contract("bad", "sh tool", "b"),
        contract("next", "cp b c", "c", needs="bad"),
    ]
    assert project.run(*work).status == resume(project=project.path).status == "failed"
    project.write({"tool": "cat a a > b\n"})
    report = resume(project=project.path, failed=True)
    assert (report.status, [len(c.attempts) for c in report.contracts]) == ("completed", [1, 2, 1])
    assert (project.read("a"), project.read("c")) == ("1\n", "1\n1\n")
    undo(project=project.path)
    assert on_disk(project) == {"tool": (b"cat a a > b\n", 0o644)}
    assert apply(project=project.path).applied and project.read("c") == "1\n1\n"


def test_resume_failed_never_writes_over_what_the_user_made_of_applied_work(project):
    project.run(contract("gen", "echo made > a", "a", "grep -q made a"), contract("bad", "false"))
    project.write({"a": "mine\n"})
    for _ in range(2):
        report = resume(project=project.path, failed=True)
        assert statuses(report) == {"gen": "failed", "bad": "failed"} and "--repeat" in report.contract("gen").reason
        assert project.read("a") == "mine\n"
    assert statuses(resume(project=project.path, repeat="gen"))["gen"] == "verified" and project.read("a") == "made\n"


def test_applied_work_counts_again_once_it_passes_and_is_not_done_twice(project):
    gen, after = contract("gen", "echo 1 >> a", "a", "test ! -e x"), contract("after", "echo 1 >> b", "b", needs="gen")
    project.run(gen, after, contract("bad", "false"))
    project.write({"x": ""})
    assert set(statuses(resume(project=project.path, failed=True)).values()) == {"failed"}
    (project / "x").unlink()
    done = {"gen": "verified", "after": "verified", "bad": "failed"}
    assert statuses(resume(project=project.path, failed=True)) == done
    assert project.read("a") == project.read("b") == "1\n"
    undo(project=project.path)
    assert os.listdir(project) == [] and "--failed" in apply(project=project.path).reason
    assert statuses(resume(project=project.path, failed=True)) == done
    assert project.read("a") == project.read("b") == "1\n"


def test_after_a_clash_resume_failed_redoes_the_work_on_the_users_version(project):
    project.write({"f": "old\n"}).run(contract("c", "sed -i 's/$/!/' f", "f"), apply=False)
    project.write({"f": "new\n"})
    assert "f clash" in document(project, "apply", status=1)["reason"]
    resume(project=project.path, failed=True)
    assert apply(project=project.path).applied and project.read("f") == "new!\n"


def test_apply_and_undo_keep_edits_made_since(project):
    project.write({"f": LINES, "gone/x": "x"})
    project.run(contract("c", "sed -i 's/line 0/mea/' f; rm -r gone; touch new", "**"), apply=False)
    project.write({"f": LINES.replace("line 5", "before")})
    mea(project, "apply")
    project.write({"f": project.read("f").replace("line 11", "after"), "mine": ""})
    assert not document(project, "undo")["applied"]
    assert project.read("f") == LINES.replace("line 5", "before").replace("line 11", "after")
    assert sorted(on_disk(project)) == ["f", "gone", "gone/x", "mine"]
    assert "was undone" in mea(project, "resume", status=2).err


def test_undo_that_clashes_changes_nothing(project):
    project.run(contract("c", "echo 1 | tee a > b", ["a", "b"]))
    before = on_disk(project.write({"a": "edited\n"}))
    assert "edits to a" in document(project, "undo", status=1)["reason"] and on_disk(project) == before


def test_an_atomic_run_is_applied_in_part_only_when_asked(project):
    project.run(contract("good", "touch a", "a"), contract("bad", "false"), atomic=True)
    assert not apply(project=project.path).applied
    assert apply(project=project.path, partial=True).applied and os.listdir(project) == ["a"]


@pytest.mark.parametrize("prefix", ["", "sub/"])
def test_a_branch_has_a_commit_for_each_contract_and_leaves_the_work_tree(tmp_path, prefix):
    files = {".gitattributes": "*.txt text\n", ".gitignore": "*.so\n", f"{prefix}f.txt": "1\n", "other": ""}
    repository = Folder(tmp_path / "r").commit(files).write({f"{prefix}built.so": ""})
    project = Folder(repository / prefix)
    work = [
        contract("one", "printf '2\\r\\n' > f.txt", "f.txt", "grep -q 2 f.txt"),
        contract("two", "touch g", "g", needs="one"),
    ]
    project.run(*work, apply=False)
    before, index = on_disk(repository), (repository / ".git/index").read_bytes()
    assert document(project, "apply", "--branch", "mea/result")["branch"] == "mea/result"
    assert (on_disk(repository), (repository / ".git/index").read_bytes()) == (before, index)
    assert repository.git("log", "--format=%s", "--name-only", "main..mea/result").split() == [
        "two",
        f"{prefix}g",
        "one",
        f"{prefix}f.txt",
    ]
    assert "pass on tree" in repository.git("log", "-1", "mea/result~") and "grep -q 2" in repository.git(
        "log", "-1", "mea/result~"
    )
    assert repository.git("cat-file", "-s", f"mea/result:{prefix}f.txt") == "2\n"
    assert "already exists" in mea(project, "apply", "--branch", "main", status=2).err


def test_a_branch_holds_the_uncommitted_work_that_the_checks_ran_with(project):
    project.commit({"f": "1"}).write({"f": "2"}).run(contract("c", "cp f g", "g"), apply=False)
    apply(project=project.path, branch="b")
    assert (project.git("show", "b~:f"), project.git("show", "b:g"), project.git("show", "b~2:f")) == ("2", "2", "1")


def test_cleaning_one_run_leaves_another_with_the_same_ids_whole(project):
    first = project.run(contract("c", "head -c 3000000 /dev/urandom > a", "a"), apply=False)
    second = project.run(contract("c", "echo 2 > a; head -c 2000000 /dev/zero > b", ["a", "b"]), apply=False)
    assert "not applied" in mea(project, "gc", first.run_id, status=1).out
    cleaned = document(project, "gc", first.run_id, "--force")
    assert cleaned["removed"] == [first.run_id] and cleaned["freed"] > 3_000_000
    assert apply(second.run_id).applied and project.read("a") == "2\n"
    assert project.run(contract("c", "cmp a a && test -s b")).status == "completed"


def test_gc_by_size_takes_the_oldest_applied_runs(project):
    for _ in range(3):
        project.run(contract("c", "head -c 3000000 /dev/urandom > a", "a"))
    oldest = [folder.id for folder in runs(project.path)[:0:-1]]
    assert document(project, "gc")["removed"] == []
    cleaned = document(project, "gc", "--max-size", "7M")
    assert cleaned["removed"] == oldest and cleaned["size"] <= 7 * 2**20


def test_logs_can_be_erased_while_the_chain_verifies(project, mea_home):
    report = project.run(contract("c", "echo can''ary"))
    assert "canary" in mea(project, "logs").out
    mea(project, "gc", report.run_id, "--erase-logs")
    assert "erased" in mea(project, "logs").out and load_report(find_run(None, project.path)) == report
    assert not [path for path in mea_home.rglob("*") if path.is_file() and b"canary" in path.read_bytes()]


def test_scratch_does_not_grow_with_finished_contracts(project, mea_home, snapshots):
    sizes = []

    def measure():
        du = subprocess.run(
            ["du", "-sm", *mea_home.glob("projects/*/snapshots/scratch")], capture_output=True, text=True
        )
        sizes.append(int(du.stdout.split()[0]))

    project.write({".gitignore": "junk\n"})
    work = [contract(f"c{n}", "head -c 1000000 /dev/zero > junk") for n in range(100)]
    project.run(
        *work, contract("last", "sleep 0.5", needs=[c["id"] for c in work]), observer=when("Started", measure, "last")
    )
    assert sizes[0] < 10 and list(mea_home.glob("projects/*/snapshots/scratch/*")) == []


def test_three_hundred_flaky_checks_evict_no_one(project, signal):
    """Every hundredth check to run fails. A failed audit uses an attempt, so each has several."""
    os.mkfifo(lots := signal.folder / "lots")
    flaky = f"test $(head -c 1 {lots}) = . # {{}}"
    work = [
        contract(f"c{n}", f"touch f{n}", f"f{n}", flaky.format(n), attempts=5, mounts=signal.mounts) for n in range(300)
    ]
    with lots.open("r+b", buffering=0) as pipe:
        pipe.write((b"." * 99 + b"x") * 40)
        report = project.run(*work)
    assert report.status == "completed" and set(report.reruns) <= {"audit"} and report.flaky
    assert [count for _, count in report.progress] == sorted(count for _, count in report.progress)


@pytest.mark.needs("curl")
def test_a_check_that_flakes_at_the_gate_is_reported_and_blames_no_one(project, tmp_path):
    from outside import Outside

    with Outside() as outside:
        # It fails exactly once, the first time that it sees `b`.
        once = f"test ! -e b || {outside.curl('GET', 'seen')} || ! {outside.curl('POST', 'seen')}"
        check = {"run": once, "network": [outside.host]}
        report = project.run(contract("a", "touch a", "a", [check]), contract("b", "touch b", "b", needs="a"))
    assert (report.status, report.flaky, report.reruns) == ("completed", [once], {})


def test_a_resume_keeps_the_order_of_the_whole_plan(project, signal):
    plan = plan_file(
        project,
        contract("last", "echo last >> log", "log", needs="need"),
        contract("first", f"{signal.wait}; echo first >> log", "log", mounts=signal.mounts),
        contract("need", "true"),
    )
    with driver(project, plan, reaches={"need": "verified", "first": "running"}):
        pass
    signal.give()
    assert resume(project=project.path).applied and project.read("log") == "first\nlast\n"


def test_resume_failed_gets_past_the_items_that_stopped_an_each(project):
    items = contract("e", "test {item} -gt 4", each=list("01234567"))
    assert [c.status for c in project.run(items, jobs=1).contracts] == ["failed"] * 5 + ["cancelled"] * 3
    assert [c.status for c in resume(project=project.path, failed=True).contracts] == ["failed"] * 5 + ["verified"] * 3


def test_a_resume_failed_that_is_cut_short_still_goes_on_from_the_folder(project):
    project.write({"script": "exit 1"}).run(contract("c", "sh script", "a"), guards=["test ! -e broken"])
    project.write({"script": "touch a", "broken": ""})
    with pytest.raises(MeaError, match="guard"):
        resume(project=project.path, failed=True)
    (project / "broken").unlink()
    assert resume(project=project.path).status == "completed" and (project / "a").exists()


def test_resume_failed_sees_that_the_user_took_applied_work_back(project, signal):
    copy = contract("copy", f"cp a b; test -e {signal.folder}/go", "b", reads="a", mounts=signal.mounts)
    project.write({"a": "old"}).run(contract("c", "echo new > a", "a"), copy)
    project.write({"a": "old"})
    signal.give()
    assert resume(project=project.path, failed=True).applied and project.read("a") == project.read("b") == "old"


def test_a_captured_branch_goes_with_the_landing_that_it_was_built_on(project, signal):
    copy = contract("copy", "cp a b", "b", signal.wait, reads="a", mounts=signal.mounts)
    plan = plan_file(project.write({"a": "old\n"}), contract("add", "echo added >> a", "a"), copy)
    with driver(project, plan, reaches={"copy": "observed"}):
        project.write({"a": "mine\n"})
    signal.give()
    assert resume(project=project.path, failed=True).applied
    assert project.read("a") == project.read("b") == "mine\nadded\n"


def test_undo_takes_back_files_that_the_run_had_ignored(project):
    before = on_disk(project.commit().write({"local": "old"}))
    made = "mkdir -p out/sub node_modules/m; touch out/sub/x node_modules/m/y; echo new > local"
    assert project.run(contract("c", f"{made}; ls > .gitignore", ".")).applied
    assert undo(project=project.path).status == "cancelled" and on_disk(project) == before


def test_apply_changes_files_that_the_user_has_ignored_since(project):
    project.commit().write({"d/gone": "", "d/kept": "old"}).run(contract("c", "mv d/gone d/kept", "d/*"), apply=False)
    project.write({".gitignore": "gone\nkept\n"})
    assert apply(project=project.path).applied and os.listdir(project / "d") == ["kept"] and not project.read("d/kept")


@pytest.mark.parametrize("prefix", ["", "app/"])
def test_a_branch_keeps_what_git_tracks_against_the_rules_or_among_the_setups_outputs(tmp_path, prefix):
    top = Folder(tmp_path / "top").commit({".gitignore": "*.dat\n", f"{prefix}vendor/v": "1"})
    top.write({f"{prefix}f.dat": "1"}).git("add", "-f", f"{prefix}f.dat")
    setup = {"run": "true", "outputs": ["vendor", "built.dat"]}
    Folder(top / prefix).run(contract("c", "printf 2 > f.dat", "f.dat"), plan={"setup": setup}, apply=False)
    apply(project=top / prefix, branch="b")
    assert (top.git("show", f"b:{prefix}f.dat"), top.git("show", f"b:{prefix}vendor/v")) == ("2", "1")


def test_a_result_is_not_kept_for_a_mount_that_changed_before_the_resume(project, signal):
    data = Folder(signal.folder.parent).write({"data": "old"})
    copy = contract("c", f"cp {data / 'data'} out", "out", signal.wait, mounts=signal.mounts, hermetic=True)
    with driver(project, plan_file(project, copy), "--no-apply", reaches={"c": "observed"}):
        pass
    data.write({"data": "new"})
    signal.give()
    resume(project=project.path)
    assert project.run(copy).applied and project.read("out") == "new"


def test_a_cancel_that_arrives_as_a_resume_takes_the_run_is_heeded(project, monkeypatch):
    project.run(contract("c", "test -e ok"))
    owned = RunFolder.owned

    @contextlib.contextmanager
    def cancelled_at_once(folder):
        with owned(folder):
            inbox.post(folder, inbox.Cancel())
            yield

    monkeypatch.setattr(RunFolder, "owned", cancelled_at_once)
    assert resume(project=project.write({"ok": ""}).path, failed=True).status == "cancelled"


def test_apply_checks_against_an_ignored_input_as_it_is_now(project):
    project.write({".gitignore": "data/\n", "data/in": "old"})
    project.run(contract("c", "cp data/in out", "out", "cmp data/in out", reads="data/in"), apply=False)
    report = apply(project=project.write({"data/in": "new"}).path)
    assert report.status == "blocked" and "data/in merged in" in report.reason and not (project / "out").exists()
    assert apply(project=project.write({"data/in": "old", "data/other": ""}).path).applied


def test_apply_after_undo_writes_nothing_and_keeps_the_result_if_a_check_fails(project):
    project.run(contract("a", "touch a", "a"), contract("b", "touch b", "b", "test ! -e x"))
    undo(project=project.path)
    assert apply(project=project.write({"x": ""}).path).status == "blocked" and os.listdir(project) == ["x"]
    (project / "x").unlink()
    assert apply(project=project.path).status == "completed" and sorted(os.listdir(project)) == ["a", "b"]


def test_nonsense_requests_are_refused(project):
    project.run(contract("bad", "false"))
    for action, message in ((undo, "nothing to undo"), (apply, "nothing to apply")):
        with pytest.raises(MeaError, match=message):
            action(project=project.path)
    assert "no contract" in json.loads(mea(project, "resume", "--repeat", "x", "--json", status=2).out)["error"]
    assert "length of time" in mea(project, "gc", "--older-than", "soon", status=2).err
