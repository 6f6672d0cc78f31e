import shutil
import subprocess

import pytest

from commandline import document, mea, plan_file
from projects import Folder, contract, on_disk


@pytest.fixture
def report(project):
    project.write({"a.txt": "old\n", "b.txt": "old\n", "c": "old\n"})
    return project.run(
        contract("each", "echo did {item}; echo new > {item}", "{item}", each="*.txt"),
        contract("bad", "echo tried; echo wrong > c", "c", "echo saw $(cat c); false", attempts=2),
        contract("never", "true", needs="bad"),
    )


def test_logs_of_a_contract_show_each_attempt_and_its_checks(project, report):
    lines = mea(project, "logs", "bad").out.splitlines()
    assert [line for line in lines if line in ("tried", "did a.txt")] == ["tried", "tried"] and "saw wrong" in lines
    (only,) = document(project, "logs", report.run_id, "bad", "--attempt", 1)["logs"]
    assert [(one["kind"], one["output"]) for one in only["commands"]][:2] == [
        ("run", "tried\n"),
        ("check", "saw wrong\n"),
    ]


def test_a_word_may_be_a_run_a_group_or_an_item(project, report):
    def about(*words):
        return list(dict.fromkeys(part["contract"] for part in document(project, "logs", *words)["logs"]))

    assert about() == about(report.run_id[-8:]) == ["each:a.txt", "each:b.txt", "bad", "never"]
    assert about("each") == ["each:a.txt", "each:b.txt"]
    assert about("b.txt") == ["each:b.txt"]
    assert about("--failed") == ["bad", "never"]
    project.run(contract("later", "true"))
    assert about("bad") == ["bad"] and about() == ["later"]


def test_what_is_not_there_is_named(project, report):
    assert "Did you mean 'never'" in mea(project, "logs", "nevr", status=2).err
    assert "has no contract 'x'" in mea(project, "diff", report.run_id, "x", status=2).err
    assert "had 2 attempts" in mea(project, "logs", "bad", "--attempt", 3, status=2).err
    assert "needs bad" in mea(project, "diff", "never", status=2).err


def test_diff_shows_what_landed_or_what_a_failed_contract_tried(project, report):
    assert document(project, "diff")["changed"] == document(project, "diff", "each")["changed"] == ["a.txt", "b.txt"]
    assert "-old\n+wrong\n" in mea(project, "diff", "bad").out


def test_git_applies_a_piped_diff(project, tmp_path):
    project.commit(
        {
            "crlf": "a\r\nb\r\n",
            "gone": b"\0",
            "big": "line\n" * 300_000,
            "tool": "#!/bin/sh\n",
            "caf\udce9": b"\xe9\x1b\n",
        }
    )
    copy = Folder(shutil.copytree(project.path, tmp_path / "copy"))
    script = r"printf 'c\r\n' >>crlf; rm gone; chmod +x tool; printf '\0\1' >'a b'"
    script += "; ln -s tool link; echo x | tee -a caf* big"
    mea(project, "run", plan_file(project, contract("all", script, "**")))
    subprocess.run(["git", "apply"], cwd=copy, input=mea(project, "diff").stdout, check=True, umask=0o022)
    assert on_disk(copy.path) == on_disk(project.path)


def test_a_piped_diff_applies_in_a_project_that_is_a_subfolder_of_its_repository(project):
    inner = Folder(project.commit({"apps/web/f": "old\n"}) / "apps/web")
    inner.run(contract("edit", "echo new > f", "f"), apply=False)
    subprocess.run(["git", "apply"], cwd=inner, input=mea(inner, "diff").stdout, check=True)
    assert inner.read("f") == "new\n"
    assert document(inner, "diff")["patch"].startswith("diff --git a/f b/f\n")


def test_list_shows_the_latest_first_and_passes_over_a_damaged_run(project, report, tmp_path, mea_home):
    later = project.run(contract("later", "true"))
    other = Folder(tmp_path / "other").run(contract("other", "true"))
    rows = [line.split()[:4] for line in mea(project, "list").out.splitlines()[1:]]
    assert rows == [[later.run_id, "completed", "1/1", "yes"], [report.run_id, "failed", "2/4", "yes"]]
    assert [run["run_id"] for run in document(project, "list", "--all", "-n", 1)["runs"]] == [other.run_id]
    next(mea_home.glob(f"projects/*/runs/{later.run_id}/ledger.db")).write_bytes(b"junk" * 100)
    done = mea(project, "list")
    assert report.run_id in done.out and "damaged" in done.err
    assert "saw wrong" in mea(project, "logs", report.run_id).out
