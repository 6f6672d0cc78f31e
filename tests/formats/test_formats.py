"""State that a released version stored must open, whole, in every later one.

Each folder here is such a state as SQL, with the reports that it gave. They are never edited. When a format changes,
`python tests/formats/test_formats.py NEW_FOLDER` records one more.
"""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

import isolated  # noqa: E402
from commandline import document, mea  # noqa: E402
from mea.runtime.home import make_project_state  # noqa: E402
from projects import Folder, contract  # noqa: E402

ROOT = "/mnt/project"
"""A ledger names its project, so that is always here, on a private mount."""
FILES = {"log": "start\n", "keep": "kept\n"}
AGENT = """case $MEA_ROLE in
executor) echo made > made;;
auditor) echo '{"criteria": [{"number": 1, "verdict": "pass", "evidence": "seen"},
  {"number": 2, "verdict": "pass", "evidence": "seen"}], "integrity": "clean", "findings": ["a fact"]}';;
*) if grep -q '"verified"'; then echo '{"action": "done"}'; else echo '{"action": "execute",
  "requirements": [{"id": "r", "text": "It is made."}], "contracts": [{"id": "make", "goal": "Make it.",
  "writes": ["made"], "criteria": ["It is there."], "serves": ["r"]}]}'; fi;;
esac"""


def private_project(files):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/mnt"], check=True)
    os.environ["MEA_HOME"] = "/mnt/state"
    return Folder(ROOT).write(files), make_project_state(ROOT)


def record(target):
    project, state = private_project(FILES)
    task = project.run(plan={"task": "Make it.", "agents": {"agent": "command", "command": AGENT}})
    plan = project.run(
        *(contract(name, f"echo {name} >> log; echo said", shared="log") for name in "ab"),
        contract("refused", "touch x", "x", "echo wrong; false", compensate="true"),
        contract("asks", "touch asked", "asked", effect="irreversible", needs=["a", "b"]),
        guards=["test -e keep"],
    )
    for path in (state / "objects.db", *state.glob("runs/*/ledger.db")):
        with contextlib.closing(sqlite3.connect(path)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            lines = ["PRAGMA journal_mode=WAL;", f"PRAGMA user_version={version};", *db.iterdump()]
        name = "objects" if path.parent == state else path.parent.name
        Folder(target).write({f"{name}.sql": "\n".join(lines) + "\n"})
    reports = {"task": task.model_dump(), "plan": plan.model_dump()}
    Path(target, "reports.json").write_text(json.dumps(reports, indent=1) + "\n")


def holds(now, then):
    """A later report may have more keys, and must keep the rest as it was."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def reopen(source):
    project, state = private_project(FILES | {"made": "made\n"})
    for dump in Path(source).glob("*.sql"):
        path = state / "objects.db" if dump.stem == "objects" else Folder(state / "runs" / dump.stem) / "ledger.db"
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(dump.read_text())
    reports = json.loads(Path(source, "reports.json").read_text())
    task, plan = (reports[name]["run_id"] for name in ("task", "plan"))
    for checkpoints in ("as stored", "rebuilt"):
        for report in reports.values():
            assert holds(document(project, "report", report["run_id"]), report), checkpoints
            with contextlib.closing(sqlite3.connect(state / "runs" / report["run_id"] / "ledger.db")) as db, db:
                db.execute("DELETE FROM checkpoint")
    assert "wrong" in mea(project, "logs", plan, "refused").out and "+made" in mea(project, "diff", task).out
    assert document(project, "answer", plan, "yes", status=1)["applied"]
    assert sorted(project.read("log").split()) == ["a", "b", "start"]
    mea(project, "undo", task)
    assert sorted(os.listdir(project)) == ["asked", "keep", "log"]


@pytest.mark.parametrize("version", sorted(path.parent.name for path in HERE.glob("*/reports.json")))
def test_what_was_stored_opens_and_goes_on(version, tmp_path):
    assert isolated.call(reopen, tmp_path, HERE / version).returncode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolated.call(record, home, Path(sys.argv[1]).resolve())
