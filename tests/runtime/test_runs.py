"""Audits, the merge queue, the final gate and apply, through whole runs."""

import asyncio
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import isolated
from commandline import MEA
from histories import read_lines
from mea.runtime import Contract, MeaError, Plan, run, run_async
from mea.runtime.home import find_run
from mea.runtime.ledger import read_state
from mea.runtime.reports.report import load_report
from mea.sandbox.conformance import processes_with
from outside import Outside
from projects import Signal, contract, on_disk, statuses, when
from waiting import until


def evidence(project, command):
    state = read_state(find_run(None, project.path).ledger)
    return [found for runs in state.evidence.values() for found in runs if found.command == command]


def after(signal, name, run, writes=(), checks="true", **more):
    return contract(name, f"{signal.wait}; {run}", writes, checks, mounts=signal.mounts, **more)


@pytest.fixture
def signal(tmp_path):
    return Signal(tmp_path / "signal")


def test_the_python_api_takes_models_and_gives_a_typed_report(project):
    plan = Plan(contracts=[Contract(id="a", run="echo 1 > a", writes=["a"], checks=["test -s a"])])
    report = run(plan, project=project.path)
    (attempt,) = report.contracts[0].attempts
    assert (report.status, report.applied, report.sandbox, attempt.node) == ("completed", True, "bwrap", "local")
    assert [(found.verdict, found.tree) for found in report.contracts[0].evidence] == [("pass", report.tree)]
    assert report == load_report(find_run(None, project.path))


def test_contracts_overlap_up_to_the_number_of_jobs(project, signal):
    marks = [uuid.uuid4().hex for _ in range(8)]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(project.run, *(after(signal, mark, f"sleep 0.1 # {mark}") for mark in marks), jobs=4)
        try:
            until(lambda: sum(bool(processes_with(mark)) for mark in marks) >= 4)
        finally:
            signal.give()
    spans = [c.attempts[0] for c in running.result().contracts]
    assert max(sum(other.started <= span.started < other.finished for other in spans) for span in spans) == 4


def test_a_failure_blocks_only_what_needs_it(project):
    report = project.run(
        contract("bad", "touch a; exit 3", "a"),
        contract("child", "touch b", "b", needs="bad"),
        contract("grandchild", "touch c", "c", needs="child"),
        contract("same-path", "test ! -e a && echo ok > a", "a"),
    )
    assert statuses(report) == {"bad": "failed", "child": "blocked", "grandchild": "blocked", "same-path": "verified"}
    assert "bad" in report.contract("child").reason
    assert (report.status, report.applied, os.listdir(project)) == ("failed", True, ["a"])


@pytest.mark.parametrize("setting", [{"atomic": True}, {"apply": False}])
def test_nothing_is_applied_when_so_asked(project, setting):
    report = project.run(contract("good", "touch a", "a"), contract("bad", "false"), **setting)
    assert (report.applied, os.listdir(project)) == (False, [])


def test_a_failed_audit_uses_an_attempt(project):
    report = project.run(contract("c", "touch a", "a", "false", attempts=3))
    assert [attempt.cause for attempt in report.contracts[0].attempts] == ["audit"] * 3


@pytest.mark.parametrize("check", ["exit 125", "no-such-program", {"run": "sleep 9", "timeout": 0.1}])
def test_an_inconclusive_audit_is_repeated_without_the_executor(project, check):
    report = project.run(contract("c", "touch a", "a", [check], attempts=3))
    (attempt,) = report.contracts[0].attempts
    assert statuses(report) == {"c": "inconclusive"} and os.listdir(project) == []
    assert [found.verdict for found in attempt.evidence] == ["inconclusive"] * 3


def test_an_auditor_cannot_write_and_sees_no_litter(project, snapshots):
    project.write({".gitignore": "*.log\n", "f": "1"})
    clean = "test ! -e x.log -a ! -e /tmp/x -a ! -e ~/x"
    report = project.run(
        contract("litter", "touch x.log /tmp/x ~/x", checks=clean),
        contract("writer", "true", checks="touch new"),
        contract("builder", "true", checks=[{"run": "touch new && test -e new", "scratch": True}]),
        contract("tamper", "true", checks=[{"run": "echo 2 > f", "scratch": True}]),
        guards=["test ! -e new && grep -q 1 f"],
    )
    assert statuses(report) == {"litter": "verified", "writer": "failed", "builder": "verified", "tamper": "failed"}
    assert report.contract("litter").attempts[0].dropped == ["x.log"]
    assert "scratch = true" in report.contract("writer").reason
    assert "integrity" in report.contract("tamper").reason


def test_pytest_and_ruff_work_on_the_read_only_tree(project):
    project.write({"test_a.py": "def test_a():\n    assert 1\n", "pytest.ini": "[pytest]\nfilterwarnings = error\n"})
    checks = ["pytest -q", "pytest -q -p no:cacheprovider --strict-config", "ruff check ."]
    report = project.run(contract("c", "pytest -q && ruff check .", checks=checks))
    assert report.status == "completed", report.contracts[0].output
    assert report.contracts[0].attempts[0].dropped == []


def test_ignored_outputs_land_only_when_named(project):
    project.commit({".gitignore": "dist/\n*.tmp\n"})
    report = project.run(
        contract("build", "mkdir dist src; echo 1 > dist/app; touch src/x.tmp src/y", ["dist/**", "src/**"]),
        contract("use", "cp dist/app copy", "copy", reads="dist/**"),
    )
    assert report.status == "completed" and report.contracts[0].attempts[0].dropped == ["src/x.tmp"]
    assert sorted(on_disk(project)) == [".gitignore", "copy", "dist", "dist/app", "src", "src/y"]


def test_each_runs_over_ignored_inputs(project):
    project.commit({".gitignore": "data/\nout/\n"}).write({"data/a.csv": "a", "data/b c.csv": "b"})
    command = "mkdir -p out; ls data > out/{stem}.txt"
    report = project.run(contract("shard", command, "out/{stem}.txt", each="data/*.csv", reads="{item}"))
    assert report.status == "completed"
    assert (project.read("out/a.txt"), project.read("out/b c.txt")) == ("a.csv\n", "b c.csv\n")


def test_an_each_that_fails_the_same_way_is_stopped(project):
    project.write({f"f{n:02}.txt": "" for n in range(40)})
    report = project.run(contract("fmt", "fromat {item}", "{item}", each="*.txt"), contract("other", "touch x", "x"))
    stopped = [c for c in report.contracts if c.status == "cancelled"]
    assert len(stopped) >= 30 and "same way" in stopped[0].reason
    assert report.contract("other").status == "verified"


def test_quick_failures_do_not_stop_an_each_whose_first_item_is_slow(project, signal):
    command = f"case {{item}} in 0) {signal.wait};; [1-6]) exit 1;; esac"
    items = contract("e", command, each=list("0123456789"), mounts=signal.mounts, timeout=60)
    report = project.run(items, observer=when("Failed", signal.give, "e:6"))
    assert [c.status for c in report.contracts] == ["verified", *["failed"] * 6, *["verified"] * 3]


def test_mounts_are_read_only_and_not_imported(project, tmp_path):
    project.commit({".gitignore": "big/\n"}).write({"big/in": "inner\n"})
    (tmp_path / "data").write_text("outer\n")
    command = f"cat {tmp_path}/data big/in > out; ! echo x > {tmp_path}/data && ! touch big/x"
    report = project.run(
        contract("c", command, "out", "test -e big/in", mounts=[f"{tmp_path}/data", "big"]),
        contract("other", f"test ! -e big -a ! -e {tmp_path}/data"),
    )
    assert report.status == "completed" and project.read("out") == "outer\ninner\n"


def test_a_mount_may_not_show_meas_state(project, mea_home):
    with pytest.raises(MeaError, match="own state"):
        project.run(contract("c", "true", mounts=[str(mea_home.parent)]))


def test_a_hermetic_contract_sees_only_its_paths_and_keeps_its_evidence(project, snapshots):
    project.write({"in/a": "a\n", "elsewhere": "canary\n"})
    blind = "test ! -e elsewhere && ! git cat-file --batch-all-objects --batch | grep -q canary"
    report = project.run(
        contract("sealed", f"{blind} && cp in/a out", "out", blind, reads="in", hermetic=True),
        contract("later", "echo more >> elsewhere", "elsewhere", needs="sealed"),
    )
    assert report.status == "completed" and project.read("elsewhere") == "canary\nmore\n"
    assert len({found.execution.started for found in evidence(project, blind)}) == 1


def test_a_lock_keeps_contracts_apart(project):
    first, second = (
        c.attempts[0] for c in project.run(*(contract(n, "sleep 0.1", locks="db") for n in "ab")).contracts
    )
    assert first.finished <= second.started


def test_a_shared_file_merges_by_line_and_a_loser_runs_again(project):
    project.write({"log": "top\n1\n2\n3\nend\n"})
    edits = {"top": "sed -i s/top/TOP/ log", "x": "echo x >> log", "y": "echo y >> log", "z": "echo z >> log"}
    report = project.run(*(contract(name, command, shared="log") for name, command in edits.items()), jobs=4)
    lines = project.read("log").split()
    assert lines[:5] == ["TOP", "1", "2", "3", "end"] and sorted(lines[5:]) == ["x", "y", "z"]
    assert sorted(len(c.attempts) for c in report.contracts) == [1, 1, 2, 2]


def test_a_guard_that_starts_red_stops_the_run(project):
    with pytest.raises(MeaError, match=r'(?s)when = "end".*it is red'):
        project.run(contract("c", "touch a", "a"), guards=["echo it is red; false"])
    assert os.listdir(project) == []


@pytest.mark.parametrize(("second", "applied"), [("touch b", ["a", "b"]), ("true", []), ("false", [])])
def test_an_end_guard_makes_the_run_all_or_nothing(project, second, applied):
    guard = {"run": "test -e a -a -e b", "when": "end"}
    report = project.run(contract("a", "touch a", "a"), contract("b", second, "b"), guards=[guard])
    assert sorted(os.listdir(project)) == applied and report.applied == bool(applied)


def test_bisection_finds_the_bad_ones_in_a_batch(project):
    guard = "sleep 0.2; ! grep -rq bad --exclude-dir=.git ."
    work = [contract(f"c{n}", f"echo {'bad' if n in (7, 19) else 'ok'} > f{n}", f"f{n}") for n in range(30)]
    report = project.run(*work, guards=[guard], jobs=4)
    assert [c.id for c in report.contracts if c.status != "verified"] == ["c7", "c19"]
    assert "guard" in report.contract("c7").reason and len(os.listdir(project)) == 28


@pytest.mark.needs("curl")
def test_sound_work_shares_guard_runs(project):
    def observer(state, _lines):
        if len(state.with_status("observed", "verified")) == len(work):
            outside.log.append(("POST", "audited", ""))

    work = [contract(f"c{n}", f"touch f{n}", f"f{n}") for n in range(40)]
    with Outside() as outside:
        slow = f'test -z "$(ls)" || until {outside.curl("GET", "audited")}; do sleep 0.05; done'
        report = project.run(*work, guards=[{"run": slow, "network": [outside.host]}], observer=observer)
    assert report.status == "completed" and len(evidence(project, slow)) < 15


def test_the_gate_takes_out_a_landing_that_broke_an_undeclared_read(project):
    project.write({"lib": "v1\n"})
    report = project.run(
        contract("user", "cp lib copy", "copy", "cmp lib copy"),
        contract("breaker", "echo v2 > lib", "lib", needs="user"),
        contract("child", "touch child", "child", needs="breaker"),
        contract("reader", "cat lib > read", "read", reads="lib"),
        contract("bystander", "touch by", "by"),
    )
    expected = {"user": "verified", "breaker": "failed", "child": "blocked", "reader": "verified"}
    assert statuses(report) == expected | {"bystander": "verified"}
    assert "cmp lib copy" in report.contract("breaker").reason and "user" in report.contract("breaker").reason
    assert {name: project.read(name) for name in os.listdir(project)} == {
        **dict.fromkeys(("lib", "copy", "read"), "v1\n"),
        "by": "",
    }


def test_a_contract_with_a_wrong_read_set_runs_again_on_what_landed(project, signal):
    project.write({"lib": "v1\n"})
    report = project.run(
        contract("writer", "echo v2 > lib", "lib"),
        after(signal, "user", "cp lib copy", "copy", "cmp lib copy"),
        observer=when("Landed", signal.give),
    )
    assert report.status == "completed" and project.read("copy") == "v2\n"


@pytest.mark.parametrize(("once", "second"), [(True, "verified"), (False, "failed")])
def test_only_a_check_marked_once_may_be_undone(project, once, second):
    report = project.run(
        contract("first", "echo 1 > f", "f", [{"run": "grep -q 1 f", "once": once}]),
        contract("second", "echo 2 > f", "f"),
    )
    assert statuses(report) == {"first": "verified", "second": second}


@pytest.mark.parametrize("count", [1, 300])
def test_git_inside_shows_no_history_and_no_other_branch(project, snapshots, count):
    project.commit({"f": "old-canary\n"}).commit({"f": "now\n"})
    many = f"for n in $(seq {count}); do echo branch-canary $n > g$n; done; git add .; git commit -qm g"
    blind = "git fsck && ! git cat-file --batch-all-objects --batch | grep -q canary"
    report = project.run(
        contract("refused", many, "g*", "git fsck && git show | grep -q canary && exit 9"),
        contract("adds", "mkdir d; echo 1 > d/new; rm f", ["d", "f"]),
        contract("looks", f'{blind} && test "$(git ls-files)" = d/new && git diff-index --quiet HEAD', checks=blind),
        jobs=1,
    )
    assert report.contract("refused").reason.endswith("exited with 9")
    assert report.contract("looks").status == "verified", report.contract("looks").output


def test_a_large_file_reaches_its_audit_with_nothing_but_its_bytes_and_mode(project, snapshots):
    make = (
        "seq 500000 > a; cp a twin; seq 600000 > b; ln b linked; chmod 4750 a; touch -d 2001-01-01 a;"
        """python3 -c 'import os; os.setxattr("a", "user.note", b"x")'"""
    )
    plain = (
        'test "$(stat -c %a.%h a b | xargs)" = "750.1 644.1" && seq 500000 | cmp - a && cmp a twin && cmp b linked &&'
        """python3 -c 'import os; assert not os.listxattr("a") and os.stat("a").st_mtime > 1e9'"""
    )
    report = project.run(contract("c", make, "*", [plain, "git fsck && git diff --quiet HEAD"]), jobs=1)
    assert report.status == "completed", report.contracts[0].output


def test_a_later_run_cannot_read_what_the_user_removed(project, snapshots):
    project.write({"f": "canary\n"}).run(contract("c", "true"))
    blind = "grep -q clean f && ! git cat-file --batch-all-objects --batch | grep -q canary"
    assert project.write({"f": "clean\n"}).run(contract("c", blind)).status == "completed"


def test_cancelling_ends_the_run_and_applies_nothing(project):
    async def cancel_midway():
        plan = {"contract": [contract("quick", "touch a", "a"), contract("slow", "sleep 999")]}
        task = asyncio.create_task(
            run_async(plan, project.path, jobs=2, observer=when("Landed", lambda: task.cancel()))
        )
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_midway())
    report = load_report(find_run(None, project.path))
    assert (report.status, statuses(report)) == ("cancelled", {"quick": "verified", "slow": "cancelled"})
    assert os.listdir(project) == []


def test_each_event_names_its_role_parent_and_tree(project):
    project.run(contract("c", "touch a", "a"))
    lines = read_lines(find_run(None, project.path).ledger)
    assert [line.role for line in lines[:6]] == ["user", "manager", "runtime", "executor", "runtime", "auditor"]
    for position, line in enumerate(lines[1:], 1):
        assert line.parent in {earlier.id for earlier in lines[:position]} and len(line.event.tree) == 40


def test_a_large_project_is_checked_out_whole(project, snapshots):
    project.write({f"d{n % 50}/e{n % 7}/f{n}": f"{n}\n" for n in range(2500)})
    project.write({".gitignore": "*.so\n", "d7/e0/built.so": "built\n", "odd\nname\udcff/f": ""})
    (project / "d9/e2/a-link").symlink_to("f9")
    whole = 'test "$(cat d*/*/* | sort -u | wc -l)" = 2501 -a -z "$(git status --porcelain)" && git fsck'
    assert project.run(contract("c", f"{whole} && test -e odd*/f -a -L d9/e2/a-link")).status == "completed"


def test_a_command_of_plain_words_behaves_as_in_a_shell(project):
    project.write({"no-shebang": "echo $1 > made\n", "closed": ""})
    (project / "no-shebang").chmod(0o755)
    commands = ["./no-shebang a=b", "cd /tmp", "X=1 printenv X", "missing-program x", "./closed", "exit 3"]
    report = project.run(*(contract(command, command, "made") for command in commands))
    assert [c.attempts[0].exit_code for c in report.contracts] == [0, 0, 0, 127, 126, 3]
    assert project.read("made") == "a=b\n" and "missing-program" in report.contracts[3].output


def test_lines_merge_on_a_machine_without_certificates(tmp_path):
    demo = ["sh", "-c", 'mount -t tmpfs tmpfs /etc/ssl && exec "$@"', "sh", *MEA, "demo"]
    assert (done := isolated.run(demo, tmp_path)).returncode == 0, done.stderr


@pytest.mark.parametrize("jobs", [1, 4])
def test_which_checks_a_landing_meets_does_not_depend_on_the_number_of_jobs(project, jobs):
    report = project.write({"f": "good"}).run(
        contract("strict", "true", checks="grep good f", reads="f"),
        contract("lax", "true", reads="f"),
        contract("spoil", "echo bad > f", "f"),
        contract("use", "grep good f > out", "out", reads="f"),
        jobs=jobs,
    )
    assert statuses(report) == {"strict": "verified", "lax": "verified", "spoil": "failed", "use": "verified"}
