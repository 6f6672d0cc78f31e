"""The main job on published source packages, embedded and on Ray."""

import json
import shutil
import subprocess
import sys

import pytest

import isolated
import users
from projects import contract, on_disk

pytestmark = pytest.mark.registry
each_placement = pytest.mark.parametrize("placement", [[], ["--ray", "local"]], ids=["embedded", "ray"])


def mea(tmp_path, project, *arguments):
    argv = [sys.executable, "-m", "mea.runtime.cli", *arguments, "-j", "2", "--json"]
    done = isolated.run(argv, tmp_path / "home", cwd=project.path, timeout=600)
    report = json.loads(done.stdout)
    assert "contracts" in report, done.stderr
    print(f"{len(report['contracts'])} contracts in {report['finished'] - report['started']:.1f} s")
    return done.returncode, report


@each_placement
def test_formatting_django_file_by_file_equals_plain_ruff(tmp_path, source, placement):
    project = source("django", "5.2.7", tmp_path / "django")
    plain = shutil.copytree(project, tmp_path / "plain", symlinks=True)
    # Django is already formatted in ruff's default style, which would leave nearly nothing to change.
    ruff = "ruff format --line-length 100"
    subprocess.run(f"{ruff} -q --no-cache django", shell=True, cwd=plain, check=True)
    commands = ["--run", f"{ruff} {{item}}", "--check", f"{ruff} --check {{item}}"]
    status, report = mea(tmp_path, project, "map", "django/**/*.py", *commands, *placement)
    assert status == 0 and len(report["contracts"]) == len(list(plain.glob("django/**/*.py")))
    assert sum(len(c["changed"]) for c in report["contracts"]) > 300
    assert on_disk(project) == on_disk(plain)


@each_placement
def test_the_one_edit_that_breaks_a_librarys_suite_is_named(tmp_path, source, placement):
    project = source("toolz", "1.0.0", tmp_path / "toolz")
    sound = ["_signatures", "compatibility", "dicttoolz", "functoolz", "recipes", "utils"]
    sound += ["sandbox/core", "sandbox/parallel", "curried/exceptions"]
    edits = dict.fromkeys(sound, "$a # Edited.") | {"itertoolz": "s/return len(seq)/return len(seq) + 1/;$a # Edited."}
    work = [
        contract(name, f"sed -i '{edits[name]}' toolz/{name}.py", f"toolz/{name}.py", f"grep -q Edited toolz/{name}.py")
        for name in sorted(edits)
    ]
    (tmp_path / "plan.json").write_text(json.dumps({"guards": ["python -m pytest -q toolz"], "contract": work}))
    status, report = mea(tmp_path, project, "run", tmp_path / "plan.json", *placement)
    (broken,) = [c for c in report["contracts"] if c["status"] != "verified"]
    assert (
        (status, broken["id"]) == (1, "itertoolz") and "pytest" in broken["reason"] and "test_count" in broken["output"]
    )
    assert [name for name in edits if "Edited" in project.read(f"toolz/{name}.py")] == sound


def test_an_ordinary_user_upgrades_a_dirty_project_and_takes_it_back(tmp_path, source):
    project = source("toolz", "0.12.1", tmp_path / "toolz").commit({".gitignore": ".venv\n*.egg-info\n"})
    subprocess.run(["uv", "venv", "-q", "-p", sys.executable], cwd=project, check=True)
    install = ["uv", "pip", "install", "-q", "--link-mode=copy", "-p", ".venv", "-e", ".", "pytest", "pyupgrade"]
    subprocess.run(install, cwd=project, check=True)
    project.write({"notes": "mine", "toolz/functoolz.py": "# Mine.\n" + project.read("toolz/functoolz.py")})

    def user(*arguments, status=0):
        done = users.run_mea(*arguments, folder=tmp_path, cwd=project, env={"MEA_HOME": "", "PATH": "/usr/bin:/bin"})
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    job = ["map", "toolz/*.py", "--check", "python -c 'import toolz'", "--guard", "pytest -q", "--no-apply"]
    assert "|| true" in user(*job, "--run", "pyupgrade --py311-plus {item}", status=1)
    # `nth` needs a real sequence, so the second edit breaks the suite in one file.
    codemod = "pyupgrade --py311-plus {item} || true; sed -i s/Sequence/Iterable/ {item}"
    summary = user(*job, "--run", codemod, status=1)
    assert "8 of 9 contracts landed" in summary and "test_nth" in user("logs", "toolz/itertoolz.py")
    assert "1 failed" in user("shell", "toolz/itertoolz.py", "--", "pytest", "-q", status=1)
    project.write({"toolz/functoolz.py": project.read("toolz/functoolz.py") + "# Later.\n"})
    before = on_disk(project / "toolz")
    user("apply", status=1)
    upgraded = project.read("toolz/functoolz.py")
    assert upgraded.startswith("# Mine.") and upgraded.endswith("# Later.\n") and "\nclass curry:" in upgraded
    assert "was undone" in user("undo") and on_disk(project / "toolz") == before
    assert "Removed 2 runs" in user("gc", "--older-than", "0", "--force") and project.read("notes") == "mine"
