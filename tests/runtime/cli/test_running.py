import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from commandline import MEA, PATIENCE, Terminal, document, mea, plan_file
from outside import Outside
from projects import Signal, contract

GOOD = contract("good", "echo new > a", "a", "grep -q new a")
BAD = contract("bad", "echo new > b", "b", "echo not like $((6 * 7)); false")


def test_a_run_that_lands_exits_0_and_keeps_progress_off_standard_output(project):
    done = mea(project, "run", plan_file(project, GOOD))
    assert project.read("a") == "new\n"
    assert "[1/1] verified  good" in done.err and "[1/1]" not in done.out
    assert "1 of 1 contract landed" in done.out and f"Applied to {project.path}: 1 file changed" in done.out


def test_the_summary_says_what_failed_why_and_what_to_type(project):
    after = contract("after", "true", needs="bad")
    out = mea(project, "run", plan_file(project, GOOD, BAD, after), status=1).out
    assert "| not like 42" in out and "after: needs bad" in out
    assert "mea logs bad " in out and "mea resume --failed" in out and "mea apply" not in out
    assert mea(project, "report").out == out


def test_json_is_one_document_and_the_same_as_the_report(project):
    report = document(project, "run", plan_file(project, GOOD, BAD), status=1)
    assert [(one["id"], one["status"]) for one in report["contracts"]] == [("good", "verified"), ("bad", "failed")]
    assert document(project, "report") == report


@pytest.mark.parametrize(("flag", "contracts", "status"), [("--no-apply", [GOOD], 0), ("--atomic", [GOOD, BAD], 1)])
def test_an_unapplied_result_points_to_apply(project, flag, contracts, status):
    out = mea(project, "run", plan_file(project, *contracts), flag, status=status).out
    assert "Not applied" in out and not (project / "a").exists()
    step = next(line for line in out.splitlines() if "mea apply" in line).partition("#")[0].split()
    mea(project, *step[1:], status=status)
    assert project.read("a") == "new\n"


def test_a_failing_end_guard_shows_its_output_and_offers_no_apply(project):
    guard = {"run": "echo still $((6 * 7)); false", "when": "end"}
    out = mea(project, "run", plan_file(project, GOOD, guards=[guard]), status=1).out
    assert "| still 42" in out and "mea apply" not in out
    assert "still 42" in mea(project, "logs", "--failed").out


def test_dropped_paths_are_listed(project):
    project.commit({".gitignore": "*.log\nnode_modules\n"})
    noisy = contract("noisy", "touch a run.log; mkdir node_modules; touch node_modules/x", "a")
    out = mea(project, "run", plan_file(project, noisy)).out
    assert "Dropped" in out and "noisy: run.log\n" in out and "a [setup] builds them" in out


def test_from_another_folder_the_next_steps_name_the_run(project, tmp_path):
    project.write({"inner.json": json.dumps({"contract": [BAD]})})
    out = mea(tmp_path, "-C", project.path, "run", "inner.json", status=1).out
    step = next(line for line in out.splitlines() if "mea logs" in line).partition("#")[0].split()
    assert "not like 42" in mea(tmp_path, *step[1:]).out


def test_map_runs_a_contract_for_each_file(project):
    project.write({"a b.txt": "old\n", "sub/c.txt": "old\n", "skip.txt": "old\n", "d.md": "old\n"})
    flags = ["--run", "echo new > {item}", "--check", "grep -q new {item}", "--check", "test -s {item}"]
    report = document(project, "map", "**/*.txt", *flags, "--guard", "test -f d.md", "--exclude", "skip.txt")
    assert [one["id"] for one in report["contracts"]] == ["map:a b.txt", "map:sub/c.txt"]
    assert [len(one["evidence"]) for one in report["contracts"]] == [2, 2] and len(report["guards"]) == 1
    assert [project.read(name) for name in ("a b.txt", "sub/c.txt", "skip.txt")] == ["new\n", "new\n", "old\n"]


def test_map_takes_other_writes_several_paths_and_a_limit(project):
    project.write({"a.txt": "1", "b.txt": "2", "c.txt": "3"})
    flags = ["--run", "cp {item} {stem}.bak", "--check", "cmp {item} {stem}.bak", "--writes", "{stem}.bak"]
    mea(project, "map", "a.txt", "b.txt", "c.txt", *flags, "--limit", 2)
    assert sorted(path.name for path in project.path.glob("*.bak")) == ["a.bak", "b.bak"]


def test_map_reads_each_of_several_globs_as_it_would_one(project):
    names = ["a1.txt", "data/b.csv", "-n", "s*r", "star"]
    project.commit({".gitignore": "data/\n"}).write(dict.fromkeys(names, "old\n"))
    flags = ["--run", "sed -i s/old/new/ {item}", "--check", "grep -q new {item}", "--"]
    assert "'*.md' matches no file" in mea(project, "map", *flags, "*.txt", "*.md", status=2).err
    mea(project, "map", *flags, "a?.txt", "data/*.csv", "-n", "s*r")
    assert [project.read(name) for name in names] == ["new\n"] * 4 + ["old\n"]


def test_map_takes_full_paths_a_time_and_checks_that_write(project):
    project.commit({"a.txt": "old\n", ".gitignore": "built\n"})
    flags = ["--run", "echo new > {item}", "--check", "touch built", "--guard", "touch built", "--timeout", "2m"]
    assert "`--scratch`" in mea(project, "map", "a.txt", *flags, status=2).err
    assert document(project, "map", project / "a.txt", *flags, "--scratch")["contracts"][0]["id"] == "map:a.txt"
    assert "+new" in mea(project, "diff", "./a.txt").out and not (project / "built").exists()


def test_a_fixer_that_exits_1_for_a_change_gets_advice(project):
    assert "|| true" in mea(project, "run", plan_file(project, contract("a", "touch a; false", "a")), status=1).out
    assert "|| true" not in mea(project, "run", plan_file(project, contract("a", "false", "a")), status=1).out


@pytest.mark.needs("curl")
def test_a_refused_host_is_named_when_the_audit_fails(project):
    with Outside() as allowed, Outside() as other:
        work = allowed.contract("x", checks="false") | {"run": f"curl --noproxy '' http://{other.host}/ || true"}
        out = mea(project, "run", plan_file(project, work), "--accept-grants", status=1).out
    assert "It was refused" in out and other.log == []


def test_undo_says_so_and_a_changed_input_points_to_the_setup(project):
    setup = {"run": "mkdir lib && cp a lib", "inputs": "a", "outputs": "lib"}
    ran = mea(project.write({"a": "old"}), "run", plan_file(project, GOOD, setup=setup)).out
    undone = mea(project, "undo").out
    assert all("mkdir lib && cp a lib  # bring your own lib up to date" in out for out in (ran, undone))
    assert "was undone" in undone and "Landed" not in undone and "mea apply" in undone
    assert "undone" in mea(project, "cancel").out


def test_a_command_with_nothing_left_to_do_says_so(project):
    mea(project, "run", plan_file(project, GOOD, BAD), "--no-apply", status=1)
    assert "nothing left to resume" in mea(project, "resume", status=1).err
    assert ["nothing left" in mea(project, "apply", status=1).err for _ in "12"] == [False, True]


def test_a_question_is_shown_once_and_a_garbled_answer_is_refused(project):
    out = mea(project, "run", plan_file(project, GOOD | {"effect": "irreversible"}), status=3).out
    assert out.lower().count("good can't be undone") == 1
    assert "not UTF-8" in mea(project, "answer", "no, d\udce9j\udce0 fait", status=2).err


def test_after_a_budget_stop_the_next_step_raises_it(project):
    plan = plan_file(project, {"id": "a", "goal": "Wait.", "checks": "true"})
    done = mea(project, "run", plan, "--agent", "command", "--agent-command", "true", "--max-time", "0.001", status=1)
    assert "  mea resume --max-time N  # go on" in done.out and "retrying" not in done.err


def test_like_failures_are_grouped_and_a_stopped_each_is_explained(project):
    project.write({f"f{n}.txt": "" for n in range(30)})
    flags = ["--run", "echo cannot parse {item}; false", "--check", "true", "-j", 1]
    out = mea(project, "map", "*.txt", *flags, status=1).out
    assert out.count("| cannot parse") == 1 and "4 more like it" in out
    assert out.count("all failed the same way") == 1 and len(out.splitlines()) < 25


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "absent.toml"], "absent.toml"),
        (["run", "PLAN", "-C", "absent"], "absent"),
        (["run", "PLAN", "-j", "0"], "jobs"),
        (["run", "PLAN", "-j", "many"], "--jobs"),
        (["run", "PLAN", "--snapshots", "magic"], "magic"),
        (["run", "PLAN", "--sandbox", "none"], "none"),
        (["map", "*.py", "--run", "true"], "--check"),
        (["map", "*.py", "--run", "true", "--check", "true"], "matches no file"),
        (["map", "*.py", "--run", "ruff format {}", "--check", "true"], "Write {item}"),
        (["report"], "no runs"),
        (["rnu"], "rnu"),
    ],
)
def test_bad_input_exits_2_with_one_message(project, arguments, named):
    arguments = [plan_file(project, GOOD) if word == "PLAN" else word for word in arguments]
    done = mea(project, *arguments, "--json", status=2)
    assert named in done.err and named in json.loads(done.stdout)["error"]
    assert list(project.path.iterdir()) == []


def test_a_guard_that_fails_at_the_start_exits_2_with_its_output(project):
    done = mea(project, "run", plan_file(project, GOOD, guards=["echo red $((6 * 7)); false"]), status=2)
    assert "red 42" in done.err and done.out == ""


def test_closed_pipes_neither_stop_a_run_nor_make_noise(project):
    reader, writer = os.pipe()
    os.close(reader)
    settings = {"cwd": project, "stdout": writer, "timeout": PATIENCE}
    assert subprocess.run([*MEA, "run", plan_file(project, GOOD)], stderr=writer, **settings).returncode == 0
    assert project.read("a") == "new\n"
    for command in ("report", "diff", "logs", "list", "--help"):
        assert subprocess.run([*MEA, command], stderr=subprocess.PIPE, **settings).stderr == b""
    os.close(writer)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_run_and_still_reports(project, number):
    plan = plan_file(project, contract("slow", "sleep 999"), GOOD)
    command = [*MEA, "run", plan, "-j", "2", "--json"]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("verified" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.send_signal(number)
        out, err = process.communicate(timeout=PATIENCE)
    report = json.loads(out)
    assert (process.returncode, report["status"], report["applied"]) == (130, "cancelled", False)
    assert [one["status"] for one in report["contracts"]] == ["cancelled", "verified"]
    assert "mea resume" in err and "Traceback" not in err
    assert children and psutil.wait_procs(children, timeout=PATIENCE)[1] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_as_the_interpreter_exits_changes_no_status(number):
    script = f"""
import os
from mea.runtime.cli import main
class Late:
    def __del__(self, kill=os.kill, write=os.write, pid=os.getpid()):
        kill(pid, {number:d})
        write(1, b"sent")
os.late = Late()
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True)
    assert (done.returncode, done.stdout[-4:], done.stderr) == (0, b"sent", b"")


def test_the_live_view_shows_each_phase_and_failures(project, tmp_path):
    go = Signal(tmp_path / "signal")
    working = contract("working", go.wait, mounts=go.mounts)
    checked = contract("checked", "true", checks=go.wait, mounts=go.mounts)
    plan = plan_file(project, working, checked, BAD, GOOD)
    with Terminal(project, "run", plan, "-j", 4, "--accept-grants") as terminal:
        terminal.until("1 running", "1 auditing", "1 failed", "1 landed", "2/4", "working", "checked", "exited with 1")
        go.give()
        assert terminal.finish() == 1
    assert b"3 of 4 contracts landed" in terminal.seen and b"[1/4]" not in terminal.seen


def test_ctrl_c_on_a_terminal(project):
    with Terminal(project, "run", plan_file(project, contract("slow", "sleep 999"))) as terminal:
        terminal.until("1 running")
        terminal.type(b"\x03")
        assert terminal.finish() == 130
    assert b"mea resume" in terminal.seen and b"Traceback" not in terminal.seen
    (slow,) = document(project, "report")["contracts"]
    assert (slow["status"], [attempt["cause"] for attempt in slow["attempts"]]) == ("cancelled", [None])


def imports(project, *arguments):
    command = [sys.executable, "-X", "importtime", *MEA[1:], *arguments]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_commands_import_only_what_they_use(project):
    heavy = {"rich", "ray", "pygit2"}
    assert imports(project, "--help") & {*heavy, "pydantic", "asyncio", "hashlib", "typer"} == {"typer"}
    assert not imports(project, "run", plan_file(project, GOOD)) & heavy
    assert not imports(project, "report") & {*heavy, "asyncio"}


def test_help_is_also_a_command_and_shows_no_python(project):
    out = mea(project, "help", "map").out
    assert "Usage: mea map [OPTIONS] GLOB..." in out and "--no-apply" in out and "list[str]" not in out


def test_version(project):
    from importlib.metadata import version

    assert mea(project, "--version").out == f"mea {version('mea-runtime')}\n"
