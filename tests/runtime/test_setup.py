import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mea.runtime import MeaError
from projects import contract, statuses
from registry import publish
from webserver import serving

COPY = {"run": "test ! -e other && grep -v bad list && mkdir -p deps/lib && cp list deps/lib", "inputs": "list"}
COPY["outputs"] = "deps/lib"


@pytest.fixture
def registry(tmp_path):
    with serving(folder=tmp_path / "served") as server:
        publish(tmp_path / "served", server.url)
        yield server


def builds(home):
    return list(home.glob("projects/*/setup/*/done"))


@pytest.mark.parametrize("tool", [pytest.param("npm", marks=pytest.mark.needs("npm")), "pip"])
def test_a_contract_adds_a_dependency_and_the_next_run_reuses_the_build(project, registry, mea_home, tool):
    if tool == "npm":
        root = {"name": "app", "lockfileVersion": 3, "packages": {"": {"name": "app"}}}
        files = {"package.json": '{"name": "app"}', "package-lock.json": json.dumps(root)}
        project.write({".npmrc": f"registry={registry.url}/npm\naudit=false\nupdate-notifier=false\n"})
        setup = {"run": "npm ci", "inputs": [*files, ".npmrc"], "outputs": "node_modules"}
        add = "npm install tiny && echo 'module.exports = 0' > node_modules/tiny/index.js"
        check = "node -e 'process.exit(require(\"tiny\") - 42)'"
    else:
        files = {"requirements.txt": f"-i {registry.url}/simple\n"}
        install = "pip --python .venv install --disable-pip-version-check -r requirements.txt"
        setup = {"run": f"python -m venv --without-pip .venv && {install}", "inputs": [*files], "outputs": ".venv"}
        add = f"echo tiny >> requirements.txt && {install} && sed -i s/42/0/ .venv/lib/*/site-packages/tiny.py"
        check = "python -c 'import tiny; assert tiny.answer == 42'"
    plan = {"setup": {**setup, "network": registry.host}}
    report = project.write(files).run(contract("add", add, [*files], check, network=registry.host), plan=plan)
    assert report.status == "completed", report.contracts[0].output
    assert "tiny" in project.read(next(iter(files))) and not (project / setup["outputs"]).exists()
    registry.seen.clear()
    assert project.run(contract("use", check, checks=check), plan=plan).status == "completed"
    assert (len(builds(mea_home)), registry.seen) == (2, [])


def workspace(project, registry):
    """Only the root's files are named, and the user's own install in the package is out of date."""
    root = {"name": "app", "workspaces": ["./packages/*", "!nothing", "../outside"]}
    project.write({"package.json": json.dumps(root), "packages/a/package.json": '{"name": "a", "version": "1.0.0"}'})
    project.write(
        {".npmrc": f"registry={registry.url}/npm\naudit=false\nupdate-notifier=false\ninstall-strategy=nested"}
    )
    inputs = ["package.json", ".npmrc"]
    return {"setup": {"run": "npm install", "inputs": inputs, "outputs": "node_modules", "network": registry.host}}


@pytest.mark.needs("npm")
def test_a_workspaces_packages_are_linked_and_the_users_own_install_in_one_is_hidden(project, registry):
    plan = workspace(project, registry)
    project.write({"packages/a/node_modules/tiny/index.js": "module.exports = 0"})
    check = "test -f node_modules/a/made && test ! -e packages/a/node_modules/tiny"
    report = project.run(contract("a", "touch node_modules/a/made", "packages/a", check), plan=plan)
    assert report.status == "completed" and report.contracts[0].changed == ["packages/a/made"]


@pytest.mark.needs("npm")
def test_a_dependency_that_is_installed_inside_a_package_is_shown_and_is_no_change(project, registry, snapshots):
    plan, uses = workspace(project, registry), "cd packages/a && node -e 'process.exit(require(\"tiny\") - 42)'"
    report = project.run(
        contract("add", "npm install --no-package-lock tiny -w a", "packages/a", uses, network=registry.host),
        contract("use", f"{uses} && touch made", "packages/a", {"run": uses, "scratch": True}),
        plan=plan,
    )
    assert report.status == "completed" and sorted(os.listdir(project / "packages/a")) == ["made", "package.json"]


def test_a_link_in_place_of_a_packages_dependencies_shows_nothing(project, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/file").touch()
    project.write({"a/list": "", "a/node_modules/own": ""})
    setup = {"run": f"ln -s {tmp_path}/private a/node_modules", "inputs": "a/list", "outputs": "node_modules"}
    report = project.run(contract("a", "ls -A a/node_modules > seen", "seen"), plan={"setup": setup})
    assert (report.status, project.read("seen")) == ("completed", "")


def test_outputs_replace_the_hosts_folder_and_are_thrown_away(project, mea_home, snapshots):
    project.write({"list": "one\n", "other": "", "deps/lib/host": "mine"})
    same = "grep -qx one deps/lib/list && test ! -e deps/lib/host"
    report = project.run(
        contract("spoil", f"{same} && echo spoilt > deps/lib/list && touch deps/a", "deps", same),
        contract("hermetic", f"{same} && touch b", "b", same, hermetic=True),
        plan={"setup": COPY},
    )
    assert report.status == "completed" and report.contracts[0].changed == ["deps/a"]
    assert os.listdir(project / "deps/lib") == ["host"] and len(builds(mea_home)) == 1


def test_a_setup_that_fails_on_a_branch_fails_its_audit(project):
    project.write({"list": "one\n"})
    setup = {**COPY, "run": COPY["run"] + " || { echo no such package; false; }"}
    report = project.run(
        contract("bad", "echo bad > list", "list"), contract("b", "touch b", "b"), plan={"setup": setup}
    )
    assert statuses(report) == {"bad": "failed", "b": "verified"} and not (project / "deps").exists()
    assert "the setup" in report.contracts[0].reason and "no such package" in report.contracts[0].output


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"run": "echo the cause; seq 99; false"}, "(?s)the cause.*99"),
        ({"run": "echo no such package; false"}, "(?s)the setup .* exited with 1.*no such package"),
        ({"run": "sleep 60", "timeout": 0.2}, "timed out"),
        ({"run": "yes", "output": "1M"}, "output limit of 1M"),
        ({"run": "ln -s /etc deps"}, "left deps as a link"),
        ({"outputs": "packages/*/lib"}, "expected one folder"),
        ({"inputs": ".env"}, "input .env is ignored"),
    ],
)
def test_a_setup_that_fails_at_the_start_stops_the_run(project, mea_home, keys, message):
    with pytest.raises(MeaError, match=message):
        project.write({".env": ""}).run(contract("a", "touch a", "a"), plan={"setup": COPY | keys})
    assert not (project / "a").exists() and not builds(mea_home)


@pytest.mark.needs("curl")
def test_runs_at_once_share_one_build(project, registry):
    setup = {"run": f"curl -fsS {registry.url}/tiny.tgz && sleep 0.5", "outputs": "out", "network": registry.host}
    with ThreadPoolExecutor(3) as threads:
        reports = list(threads.map(lambda name: project.run(contract(name, "ls out"), plan={"setup": setup}), "abc"))
    assert [report.status for report in reports] == ["completed"] * 3 and len(registry.seen) == 1


def test_a_contract_runs_on_the_build_that_its_place_in_the_plan_gives_it(project):
    report = project.write({"list": "old"}).run(
        contract("before", "cp deps/lib/list a", "a"),
        contract("bump", "printf new > list", "list"),
        contract("after", "cp deps/lib/list b", "b"),
        plan={"setup": COPY},
        jobs=3,
    )
    assert report.applied and (project.read("a"), project.read("b")) == ("old", "new")
