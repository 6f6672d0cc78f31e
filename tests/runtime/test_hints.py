import pytest

from mea.runtime import MeaError
from mea.runtime.home import find_run
from projects import contract


def test_a_hidden_path_is_blamed_only_if_the_contract_does_not_name_it(project):
    project.commit({".gitignore": "data/\n"}).write({"data/a.csv": "1\n", "data/b.csv": "2\n"})
    report = project.run(
        contract("named", "grep 9 data/a.csv", reads=["data/a.csv"]),
        contract("other", "grep 2 data/b.csv", reads=["data/a.csv"]),
        contract("whole", 'ls "$PWD/data"'),
    )
    assert report.contract("named").reason.endswith("exited with 1")
    assert "data is ignored" in report.contract("other").reason
    assert "data is ignored" in report.contract("whole").reason


def test_ignored_files_that_a_build_makes_are_not_blamed(project):
    project.commit({".gitignore": "*.o\n"}).write({"a.o": "old"})
    project.write({"build": "echo cc -o a.o; touch a.o; exit 2"})
    assert project.run(contract("c", "sh build")).contracts[0].reason.endswith("exited with 2")


@pytest.mark.parametrize(
    ("command", "remedy"),
    [("cat ../common/settings", "outside the project are hidden"), ("git diff HEAD~1", "has one commit")],
)
def test_what_a_snapshot_lacks_is_named(project, command, remedy):
    assert remedy in project.run(contract("c", command)).contracts[0].reason


def test_a_uv_project_that_was_never_synced_is_told_so(project):
    project.write({"pyproject.toml": '[project]\nname = "x"\nversion = "1"\n'})
    assert "run `uv sync`" in project.run(contract("c", "true", checks="uv run pytest")).contracts[0].reason


@pytest.mark.parametrize("command", ["blak file", "true && blak file", "uv run --no-project blak file"])
def test_a_missing_program_is_named(project, command):
    assert "there is no blak on the sandbox's PATH" in project.run(contract("c", command)).contracts[0].reason


@pytest.mark.parametrize(
    ("guard", "remedy"), [("touch out 2> /dev/null", "scratch = true"), ("test -e out", 'when = "end"')]
)
def test_a_guard_that_fails_at_the_start_gets_the_remedy_that_fits(project, guard, remedy):
    with pytest.raises(MeaError, match=remedy):
        project.run(contract("c", "true"), guards=[guard])


@pytest.mark.parametrize(("guard", "remedy"), [("touch out", "--scratch"), ("blak", "check its spelling")])
def test_a_guard_that_fails_at_the_start_gets_one_remedy(project, guard, remedy):
    with pytest.raises(MeaError) as refusal:
        project.run(contract("c", "true"), guards=[guard])
    assert str(refusal.value).count(remedy) == 1 and "when" not in str(refusal.value)


def test_a_change_that_breaks_a_guard_twice_is_not_called_a_clash(project):
    steady = [contract(f"ok{n}", f"sleep 0.{n}; touch ok{n}", f"ok{n}") for n in range(1, 9)]
    report = project.run(contract("bad", "sleep 0.3; touch bad", "bad"), *steady, guards=["test ! -e bad"], jobs=9)
    assert "guard `test ! -e bad` exited with 1" in report.contract("bad").reason
    assert "landed before" not in report.contract("bad").reason


def test_a_subfolder_points_to_the_project_that_has_runs(project):
    project.write({"sub/f": ""}).run(contract("c", "true"))
    with pytest.raises(MeaError, match=f"but there are of {project.path}"):
        find_run(None, project.path / "sub")
