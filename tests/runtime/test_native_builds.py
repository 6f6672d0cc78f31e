"""Everyday projects with their own build tools as checks."""

import json
import subprocess
import zipfile

import pytest

from engine import IMAGE
from mea.runtime import MeaError, Plan
from mea.runtime.cli.driving import start
from mea.runtime.cli.flags import Running
from projects import Folder, contract, statuses

each_kind = pytest.mark.parametrize("snapshots", ["overlay", "copy"])

BUILT = ["a.o", "main.o", "app"]
C_PROJECT = {
    ".gitignore": "*.o\n/app\n",
    "a.c": "int a(void) { return 0; }\n",
    "main.c": "int a(void);\nint main(void) { return a(); }\n",
    "Makefile": "app: a.o main.o\n\t$(CC) -o $@ $^\ntest: app\n\t./app\n",
}
BREAK = "sed -i s/0/1/ a.c"
MAKE_TEST = [{"run": "make test", "scratch": True}]


def on_host(script, project):
    subprocess.run(script, shell=True, cwd=project, check=True, capture_output=True)


@pytest.fixture
def built(project):
    on_host("make", project.commit(C_PROJECT))
    return project


@pytest.mark.needs("make", "cc")
@each_kind
@pytest.mark.parametrize("reads", [[], BUILT], ids=["hidden", "shown"])
def test_make_never_passes_on_the_users_objects(built, snapshots, reads):
    sound = contract("sound", "echo 'int b;' >> main.c", "main.c", MAKE_TEST, reads=reads)
    report = built.run(sound, contract("broken", BREAK, "a.c", MAKE_TEST, reads=reads), snapshots=snapshots)
    assert statuses(report) == {"sound": "verified", "broken": "failed"}
    assert report.contract("broken").reason.endswith("`make test` exited with 2")


@pytest.mark.needs("make", "cc")
@each_kind
def test_make_rebuilds_an_output_that_was_stale_before_the_run(built, snapshots):
    on_host(BREAK, built)
    assert statuses(built.run(contract("c", "make", BUILT, "./app"), snapshots=snapshots)) == {"c": "failed"}


@pytest.mark.needs("make", "cc")
@each_kind
def test_make_rebuilds_an_output_whose_source_changed_later_in_the_run(project, snapshots):
    work = [contract("build", "make", BUILT, "./app"), contract("broken", BREAK, "a.c", MAKE_TEST, needs="build")]
    report = project.commit(C_PROJECT).run(*work, snapshots=snapshots)
    assert statuses(report) == {"build": "verified", "broken": "failed"}


@pytest.mark.needs("make", "cc")
@each_kind
def test_make_rebuilds_a_library_that_was_stale_before_the_run(project, snapshots):
    rules = "liba.so: a.c\n\t$(CC) -shared -o $@ $^\ntest: liba.so\n\t$(CC) -o app main.c ./liba.so && ./app\n"
    on_host(f"make && {BREAK}", project.commit(C_PROJECT | {"Makefile": rules, ".gitignore": "*.so\n"}))
    assert statuses(project.run(contract("c", "true", checks=MAKE_TEST), snapshots=snapshots)) == {"c": "failed"}


@pytest.mark.needs("cargo")
@each_kind
def test_cargo_fixes_and_tests_a_crate_that_was_built(project, snapshots):
    manifest = '[package]\nname = "x"\nversion = "0.1.0"\nedition = "2021"\n'
    code = "use std::fs;\npub fn f()->i32{1}\n#[test] fn t(){assert_eq!(f(),1);}\n"
    on_host("cargo check", project.write({".gitignore": "/target\n", "Cargo.toml": manifest, "src/lib.rs": code}))
    work = [contract("fix", "cargo fix", "src"), contract("broken", "sed -i 's/{1}/{2}/' src/lib.rs", "src")]
    report = project.commit().run(*work, guards=["cargo test --lib"], snapshots=snapshots)
    assert statuses(report) == {"fix": "verified", "broken": "failed"}
    assert "std::fs" not in project.read("src/lib.rs")


@pytest.mark.registry
@pytest.mark.needs("go")
@each_kind
def test_go_uses_downloaded_modules_and_the_projects_cache(project, tmp_path, monkeypatch, snapshots):
    served = Folder(tmp_path / "proxy/example.com/leaf/@v")
    served.write({"v1.0.0.mod": "module example.com/leaf\n", "v1.0.0.info": json.dumps({"Version": "v1.0.0"})})
    with zipfile.ZipFile(served / "v1.0.0.zip", "w") as archive:
        archive.writestr("example.com/leaf@v1.0.0/leaf.go", "package leaf\nconst N = 1\n")
    monkeypatch.setenv("GOMODCACHE", str(tmp_path / "modules"))
    code = 'package main\nimport "example.com/leaf"\nfunc main(){if leaf.N!=1{panic("")}}\n'
    project.commit({".gitignore": ".gocache\n", "go.mod": "module x\ngo 1.20\n", "main.go": code})
    settings = f"GOPROXY=file://{tmp_path}/proxy GOSUMDB=off GOFLAGS=-modcacherw GOCACHE=$PWD/.gocache"
    on_host(f"export {settings}; go get example.com/leaf@v1.0.0 && go run .", project)
    warm = "! go build -n -o /tmp/x . 2>&1 | grep 'compile .* -p runtime '"
    work = [
        contract("format", "gofmt -w main.go", "main.go", warm),
        contract("broken", "sed -i s/1/2/ main.go", "main.go"),
    ]
    report = project.run(*work, guards=["go run ."], snapshots=snapshots)
    assert statuses(report) == {"format": "verified", "broken": "failed"}


def test_a_command_with_a_network_gets_a_module_cache_that_it_can_write(project, tmp_path, monkeypatch):
    tools = Folder(tmp_path / "go").write({"bin/go": "", "modules/leaf": ""})
    monkeypatch.setenv("PATH", str(tools / "bin"), prepend=":")
    monkeypatch.setenv("GOMODCACHE", str(tools / "modules"))
    online = contract("online", 'test -z "$GOMODCACHE"', network="modules.example.com")
    assert project.run(contract("offline", 'test -e "$GOMODCACHE/leaf"'), online).status == "completed"


@pytest.mark.parametrize("cached", [False, True])
def test_a_go_project_without_a_cache_is_told_how_to_get_one(project, capfd, cached):
    project.write({"go.mod": "module x\n", **({".gocache/README": ""} if cached else {})})
    check = f'test "$GOCACHE" = "{project / ".gocache" if cached else ""}" # go test'
    plan = Plan.model_validate({"contract": [contract("c", "true", checks=check)]})
    _, state = start(plan, project.path, Running().options(plan))
    assert state.status == "completed" and ("GOCACHE=$PWD/.gocache" in capfd.readouterr().err) != cached


@each_kind
def test_a_subfolder_is_formatted_by_its_repositorys_settings(tmp_path, snapshots):
    repository = Folder(tmp_path / "mon é repo").commit({"ruff.toml": "format.quote-style = 'single'\n", "notes": ""})
    repository.write({".env": "", "private": ""})
    (repository / ".editorconfig").symlink_to("private")
    project = Folder(repository / "packages/my lib").write({"a.py": 'a="b"\n'})
    checks = ["ruff format --check a.py", 'test "$(ls -A ../.. | xargs)" = "packages ruff.toml"']
    report = project.run(contract("c", "ruff format a.py", "a.py", checks), snapshots=snapshots)
    assert report.status == "completed" and project.read("a.py") == "a = 'b'\n"


def test_an_image_and_the_setup_see_those_settings_too_and_no_result_outlasts_them(tmp_path, engine):
    repository = Folder(tmp_path / "repo").commit({"notes": ""})
    project = Folder(repository / "lib").write({"keep": ""})
    setup = {"run": "mkdir built; cp ../ruff.toml built", "outputs": "built"}
    copy = contract("c", "cat ../ruff.toml built/ruff.toml > out; ! [ -e ../notes ]", "out", hermetic=True)
    for text in "first\n", "second\n":
        repository.write({"ruff.toml": text})
        project.run(copy, plan={"setup": setup}, image=IMAGE)
        assert project.read("out") == 2 * text


@pytest.mark.parametrize(
    "check",
    [
        "git diff --check",
        "git diff HEAD --check",
        "git diff --cached --check",
        "git diff --name-only -- '*.py' | xargs ruff check",
        "git diff --name-only --diff-filter=d HEAD | xargs ruff check",
        "pre-commit run",
        {"run": "git diff --check", "scratch": True},
    ],
)
def test_a_check_that_could_see_no_change_is_refused(project, check):
    for plan in {"contract": [contract("c", "true", checks=[check])]}, {"guards": [check]}:
        with pytest.raises(MeaError, match="would see no change"):
            project.run(contract("c", "true"), plan=plan)


@pytest.mark.parametrize(
    "check",
    [
        "git diff --exit-code",
        'test -z "$(git diff --name-only)"',
        "git diff --no-index --check /dev/null a.py",
        "git diff --check $(git hash-object -t tree /dev/null)",
        "pre-commit run --all-files",
        "grep -q 'git diff --check' Makefile",
        {"run": 'make fmt && test -z "$(git diff --name-only)"', "scratch": True},
    ],
)
def test_other_uses_of_git_diff_are_accepted(check):
    assert Plan.model_validate({"contract": [contract("c", "true", checks=[check])]}).contracts[0].checks
