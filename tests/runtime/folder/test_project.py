import os
import shutil
import socket
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.runtime.errors import MeaError
from mea.runtime.folder import statcache
from mea.runtime.folder.project import MAX_DEPTH, Project
from mea.sandbox.files import remove
from mea.sandbox.store import LARGE, Store
from projects import Folder, on_disk
from stored import lay_out, loaded, models, open_trees, stored
from users import run_python

BASE = {".gitignore": "*.log\n.env\ndist/\n", "src/a.py": "a", "other/b.py": "b"}
EXTRA = {"new.py": "new", "src/a.py": "dirty", ".env": "secret", "src/x.log": "", "dist/out.js": ""}
VISIBLE = {".gitignore", "src/a.py", "other/b.py", "new.py"}


class Scanner:
    def __init__(self, folder):
        self.folder = folder
        self.trees = open_trees(folder / "store")

    def __call__(self, root, writes=(), reads=(), **more):
        return Project(Folder(root).path, self.trees, self.folder, **more).scan(writes, reads)

    def files(self, tree):
        return {path for path, content in loaded(self.trees, tree).items() if content is not None}

    def visible(self, root):
        return self.files(self(root).tree)


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Scanner(tmp_path / "state")


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that were read."""
    names, put_path = [], Store.put_path

    def spy(store, path, *status, **how):
        names.append(os.path.basename(path))
        return put_path(store, path, *status, **how)

    monkeypatch.setattr(Store, "put_path", spy)
    return names


def settle():
    time.sleep(0.08)


def plain(folder):
    return folder.commit(BASE)


def no_commit(folder):
    folder.write(BASE).git("init", "-q")
    return folder


def locked(folder):
    return plain(folder).write({".git/index.lock": "", ".git/config.lock": ""})


def worktree(folder):
    plain(folder).git("worktree", "add", "-q", "../linked")
    return Folder(folder / "../linked")


def subfolder(folder):
    folder.commit({".gitignore": "*.log\n/deep/er/dist/", "deep/.gitignore": ".env", "outside": ""})
    inner = Folder(folder / "deep/er").write(BASE | {".gitignore": ""})
    folder.commit()
    return inner


def ignored_subfolder(folder, rule="tmp/"):
    folder.commit({".gitignore": f"*.log\n{rule}"})
    return Folder(folder / "tmp/inner").write(BASE | {".gitignore": "dist/"})


def all_ignored(folder):
    return ignored_subfolder(folder, "*")


def sparse(folder):
    plain(folder).commit({"far/away/c.py": ""}).git("sparse-checkout", "set", "--sparse-index", "src", "other")
    return folder


def partial(folder):
    plain(folder).commit({"far/.gitignore": "x"}).git("config", "uploadpack.allowFilter", "true")
    folder.git("clone", "-q", "--filter=blob:none", "--sparse", f"file://{folder.path}", "../clone")
    clone = Folder(folder / "../clone")
    clone.git("sparse-checkout", "set", "src", "other")
    return clone


def sha256(folder):
    return folder.commit(BASE, "--object-format=sha256")


def no_git(folder):
    return folder.write(BASE)


@pytest.mark.parametrize(
    "make",
    [plain, no_commit, locked, worktree, subfolder, ignored_subfolder, all_ignored, sparse, partial, sha256, no_git],
)
def test_every_kind_of_repository_gives_the_same_files_and_is_left_alone(scan, tmp_path, monkeypatch, make):
    root = make(Folder(tmp_path / "all/project")).write(EXTRA)
    before = on_disk(tmp_path / "all", skip=())
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_TRACE"):
        monkeypatch.setenv(name, str(tmp_path / "all/nowhere"))
    found = scan(root)
    assert scan.files(found.tree) == VISIBLE
    assert loaded(scan.trees, found.tree)["src/a.py"][0] == b"dirty"
    assert found.hidden == (".env", "dist", "src/x.log")
    assert [found.rules.ignored(path, False) for path in ("dist/new", "y.log", "src/y.py")] == [True, True, False]
    assert on_disk(tmp_path / "all", skip=()) == before


def test_reftable(scan, project, monkeypatch):
    if program := os.environ.get("MEA_TEST_GIT"):
        monkeypatch.setenv("PATH", os.path.dirname(program) + os.pathsep + os.environ["PATH"])
    if subprocess.run(["git", "init", "-q", "--ref-format=reftable", project], capture_output=True).returncode:
        pytest.skip("reftable needs git 2.45 or later: put one on PATH, or name it in MEA_TEST_GIT")
    assert scan.visible(plain(project).write(EXTRA)) == VISIBLE


def test_no_git_program(scan, project, monkeypatch):
    plain(project).write(EXTRA | {".git/info/exclude": "mine", "mine": ""})
    monkeypatch.setenv("PATH", "")
    assert scan.visible(project) == VISIBLE


@pytest.mark.parametrize("damage", [{".git/HEAD": "?"}, {".git/index": "?" * 99}, {".git/config": "["}])
def test_a_repository_that_git_cannot_read_is_refused(scan, project, damage):
    inner = plain(Folder(plain(project) / "inner")).write(damage)
    with pytest.raises(MeaError, match="git can't read the repository"):
        scan(inner)


def test_the_repository_runs_no_program(scan, project, tmp_path):
    plain(project).write({".gitattributes": "* filter=f", "src/a.py": "z"})
    for key in ("core.fsmonitor", "filter.f.clean", "filter.f.process", "core.pager"):
        project.git("config", key, f"touch {tmp_path}/ran #")
    assert "src/a.py" in scan.visible(project)
    assert not (tmp_path / "ran").exists()


def test_personal_excludes_count_and_tracked_files_outrank_rules(scan, project, tmp_path):
    Folder(tmp_path / "home").write({".gitconfig": "[core]\nexcludesFile = ~/skip", "skip": "*.key"})
    project.commit({"dist/kept": "", "t.key": ""}).write({".git/info/exclude": "dist", "dist/x/y": "", "u.key": ""})
    found = scan(project)
    assert scan.files(found.tree) == {"dist/kept", "t.key"}
    assert found.hidden == ("dist/x", "u.key")
    assert found.rules.ignored("v.key", False)


def test_submodules_and_nested_repositories_are_plain_files(scan, project, tmp_path):
    library = Folder(tmp_path / "library").commit({".gitignore": "*.tmp", "kept.log": ""})
    plain(project).git("submodule", "add", "-q", library.path, "sub")
    Folder(project / "deep/nested").commit({"n.py": ""}).write({".git/info/exclude": "own", "own": ""})
    project.write({"sub/x.tmp": "", "sub/new": ""})
    found = scan(project)
    inner = {"sub/.gitignore", "sub/kept.log", "sub/new", "deep/nested/n.py"}
    assert scan.files(found.tree) == {*BASE, ".gitmodules", *inner}
    assert found.hidden == ("deep/nested/own", "sub/x.tmp")
    assert not found.rules.ignored("sub/more.log", False)


@pytest.mark.parametrize("make", [plain, no_git])
def test_ignored_files_by_kind(scan, project, tmp_path, make):
    make(project).write({".gitignore": ".env\ndist/\ndata/\ntarget/\n*.so\n*.egg-info\n_version.py\n.venv/\nnode_*"})
    built = {"src/fast.so", "src/_version.py", "p.egg-info/PKG-INFO"}
    others = [".env", "dist/a.js", "data/in.csv", "data/big.csv", "target/deep/x.so", "src/__pycache__/a.pyc"]
    project.write(dict.fromkeys([*built, *others, "web/node_modules/m/i.js", "tools/e/pyvenv.cfg"], "x"))
    project.write({"tools/e/.gitignore": "*"})
    (project / ".venv").symlink_to(Folder(tmp_path / "elsewhere").write({"pyvenv.cfg": ""}))
    (project / "empty/too").mkdir(parents=True)
    writes, wanted = ["dist/**", "src/**", "src/_version.py"], [".env", "data/in.csv", "dist/a.js", ".venv/**", "**"]
    found = scan(project, writes, wanted)
    assert scan.files(found.tree) == {*BASE, *built, "dist/a.js"}
    assert found.built == built - {"src/_version.py"}
    assert scan.files(found.private) == {".env", "data/in.csv"}
    assert found.outputs == ("dist/**", "src/_version.py")
    assert found.dependencies == (".venv", "tools/e", "web/node_modules")
    assert found.hidden == (".env", "data", "target")
    assert all(loaded(scan.trees, found.tree)[path] is None for path in (*found.dependencies, "empty/too"))
    found = scan(project, ["web/node_modules/m/new.js"])
    assert "web/node_modules" not in found.dependencies and "web/node_modules/m/i.js" in found.built


def test_without_git_env_files_are_hidden(scan, project):
    project.write(dict.fromkeys([".env", "a/.env.local", ".env.example", "node_modules/x"], ""))
    assert scan.visible(project) == {".env.example"}


def test_home_and_special_files_are_left_out(scan, project, monkeypatch):
    project.commit({"a": ""}).write({"home/x": ""})
    os.mkfifo(project / "fifo")
    monkeypatch.chdir(project)
    with socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
    found = scan(project, ["home/**"], skip=project / "home")
    assert set(loaded(scan.trees, found.tree)) == {"a"}


@settings(max_examples=40)
@given(series=st.lists(models(), min_size=2, max_size=3), with_git=st.booleans())
def test_each_scan_is_the_disk_whatever_was_there_before(tmp_path_factory, series, with_git):
    folder = tmp_path_factory.mktemp("scans")
    root, trees = Folder(folder / "root"), open_trees(folder / "store")
    project = Project(root.path, trees, folder)
    for model in series:
        for name in set(os.listdir(root)) - {".git"}:
            remove(root / name)
        lay_out(root.path, model)
        assert project.scan().tree == stored(trees, model)
        if with_git:
            root.commit()


def test_only_changed_files_are_read_again(scan, project, reads):
    plain(project).write({"dist/out.js": ""})
    settle()
    scan(project, ["dist"])
    old = (project / "src/a.py").stat()
    project.write({"src/a.py": "A"})
    os.utime(project / "src/a.py", ns=(old.st_atime_ns, old.st_mtime_ns))
    reads.clear()
    assert loaded(scan.trees, scan(project, ["dist"]).tree)["src/a.py"][0] == b"A"
    assert reads == ["a.py"]


def test_a_file_as_new_as_the_scan_is_not_trusted(scan, project, reads, monkeypatch):
    changed = (project.write({"a": ""}) / "a").stat().st_ctime_ns
    monkeypatch.setattr(statcache.time, "time_ns", lambda: changed + 1000)
    assert scan(project) == scan(project)
    assert reads == ["a", "a"]


@pytest.mark.parametrize("lost", ["cache", "store", "store/large"])
def test_a_damaged_cache_or_lost_objects_do_no_harm(scan, project, lost):
    project.write({"d/small": "x", "d/large": "y" * (LARGE + 1)})
    settle()
    scan(project)
    scan.trees.store.close()
    if lost == "cache":
        cache = scan.folder / "stat-cache"
        cache.write_bytes(cache.read_bytes()[:-9] + b"0" * 9)
    else:
        shutil.rmtree(scan.folder / lost)
    again = Scanner(scan.folder)
    assert loaded(again.trees, again(project).tree) == on_disk(project.path)


def test_files_that_vanish_or_grow_as_they_are_read(scan, project, monkeypatch):
    project.write({"gone": "", "grows": "x" * (LARGE + 1), "swapped": "old"})
    actions = {
        "gone": (project / "gone").unlink,
        "grows": lambda: project.write({"grows": "x" * (LARGE + 2)}),
        "swapped": lambda: ((project / "swapped").unlink(), (project / "swapped").symlink_to("gone")),
    }
    put_path = Store.put_path

    def meddle(store, path, *status, **how):
        actions.pop(os.path.basename(path), lambda: None)()
        return put_path(store, path, *status, **how)

    monkeypatch.setattr(Store, "put_path", meddle)
    assert loaded(scan.trees, scan(project).tree) == on_disk(project.path)


@pytest.mark.parametrize("closed", ["src/a.py", "src"])
def test_an_unreadable_path_is_named(project, tmp_path, closed):
    (plain(project) / closed).chmod(0)
    snippet = "from test_project import *; Scanner(Folder('state').path)('project')"
    here = os.path.dirname(__file__)
    done = run_python(snippet, folder=tmp_path, env={"PYTHONPATH": f"{here}:{here}/../.."})
    assert f"MeaError: Can't read {project / closed}" in done.stderr


def test_too_deep_a_tree_is_refused(scan, project):
    project.write({"d/" * MAX_DEPTH + "f": ""})
    assert len(scan.visible(project)) == 1
    project.write({"d/" * (MAX_DEPTH + 1) + "f": ""})
    with pytest.raises(MeaError, match="folders deep"):
        scan(project)


def test_ignore_rules_that_gits_variables_name_count(scan, tmp_path, monkeypatch):
    root = Folder(tmp_path / "project").commit({"f": ""}).write({"secret": ""})
    (tmp_path / "rules").write_text("secret\n")
    for name, value in {"COUNT": "1", "KEY_0": "core.excludesFile", "VALUE_0": str(tmp_path / "rules")}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    found = scan(root)
    assert found.hidden == ("secret",) and found.rules.ignored("secret", False)
