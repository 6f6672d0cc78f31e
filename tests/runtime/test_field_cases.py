"""Faults that tools of this kind have had, each run on both kinds of snapshot."""

import json
import os
import shutil
import subprocess
import sys
import uuid

import psutil
import pytest

import users
from commandline import mea
from mea.runtime import MeaError
from mea.runtime.home import find_run
from mea.runtime.ledger import read_log
from mea.sandbox.protocol import OUTPUT_LIMIT
from projects import Folder, Signal, contract, on_disk, statuses, when

pytestmark = pytest.mark.usefixtures("snapshots")

LINES = "".join(f"line {number}\n" for number in range(20))


def assert_completed(report):
    assert (report.status, report.applied) == ("completed", True), [(c.reason, c.output) for c in report.contracts]


def run_while_editing(project, tmp_path, files, command, **more):
    signal = Signal(tmp_path / "signal")

    def edit():
        project.write(files)
        signal.give()

    work = contract("work", f"{signal.wait}; {command}", mounts=signal.mounts, **more)
    return project.run(work, observer=when("Started", edit))


def test_uncommitted_work_and_edits_during_the_run_survive(project, tmp_path):
    project.commit({"dirty": "old\n", "other": "start\n", "both": LINES}).write({"dirty": "dirty\n", "new": "new\n"})
    edits = {"other": "edited\n", "late": "late\n", "both": LINES.replace("line 19", "user")}
    command = "cat dirty new other > seen; sed -i 's/line 0/mea/' both"
    assert_completed(run_while_editing(project, tmp_path, edits, command, writes=["seen", "both"]))
    assert project.read("seen") == "dirty\nnew\nstart\n"
    assert [project.read(name) for name in ("dirty", "new", "other", "late")] == [
        "dirty\n",
        "new\n",
        "edited\n",
        "late\n",
    ]
    assert project.read("both") == LINES.replace("line 19", "user").replace("line 0", "mea")


def test_an_edit_of_the_same_lines_writes_nothing_and_keeps_the_result(project, tmp_path):
    project.commit({"notes.txt": "one\n"})
    command = "echo mea > notes.txt; echo x > extra"
    report = run_while_editing(project, tmp_path, {"notes.txt": "user\n"}, command, writes=["notes.txt", "extra"])
    assert not report.applied and "notes.txt" in report.reason
    assert on_disk(project) == {"notes.txt": (b"user\n", 0o644)}
    assert statuses(report) == {"work": "verified"}
    diff = subprocess.run(
        [sys.executable, "-m", "mea.runtime.cli", "diff"], cwd=project, capture_output=True, text=True
    )
    assert "+mea" in diff.stdout


def test_an_edit_that_breaks_a_check_writes_nothing(project, tmp_path):
    project.commit({"lib": "v1\n"})
    report = run_while_editing(project, tmp_path, {"lib": "v2\n"}, "cp lib use", writes="use", checks="cmp lib use")
    assert not report.applied and "cmp lib use" in report.reason
    assert not (project / "use").exists()


def test_a_deletion_outside_the_write_set_fails_the_attempt(project):
    before = on_disk(project.commit({"a/x": "1", "b/x": "2"}))
    report = project.run(contract("c", "echo 3 > a/x; rm b/x", "a/**"))
    assert statuses(report) == {"c": "failed"} and "b/x" in report.contracts[0].reason
    assert on_disk(project) == before


def test_an_editable_install_resolves_to_the_snapshot(project):
    project.commit({".gitignore": ".venv\n", "src/lib/__init__.py": "def two():\n    return 2\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (site,) = (project / ".venv").glob("lib/*/site-packages")
    (site / "lib.pth").write_text(f"{project / 'src'}\n")
    (site / "dependency.py").write_text("")
    venv = on_disk(project / ".venv")
    check = ".venv/bin/python -c 'import dependency, lib; assert lib.two() == 2'"
    report = project.run(
        contract("break", f"sed -i s/2/3/ src/lib/__init__.py && echo junk > {site}/dependency.py", "src/**", check),
        contract("sound", "echo '# fine' >> src/lib/__init__.py", "src/**", check),
    )
    assert statuses(report) == {"break": "failed", "sound": "verified"}
    assert "AssertionError" in report.contracts[0].output
    assert report.contracts[0].attempts[0].dropped == [str((site / "dependency.py").relative_to(project))]
    assert on_disk(project / ".venv") == venv


@pytest.mark.parametrize("in_git", [True, False])
def test_an_ignored_file_is_shown_only_to_the_contract_that_names_it(project, in_git):
    if in_git:
        project.commit({".gitignore": ".env\n"})
    project.write({".env": "KEY=canary\n"})
    blind = "! test -e .env && ! git cat-file --batch-all-objects --batch | grep -q canary"
    report = project.run(
        contract("named", "grep -c canary .env > a; echo junk >> .env", "a", "grep -q canary .env", reads=".env"),
        contract("wide", f"{blind} && touch b", "b", blind, reads="**"),
        contract("needy", "cat .env"),
        guards=[blind],
        jobs=1,
    )
    assert statuses(report) == {"named": "verified", "wide": "verified", "needy": "failed"}
    assert "`reads`" in report.contracts[2].reason
    assert (project.read("a"), project.read(".env")) == ("1\n", "KEY=canary\n")


FILES = {"f.txt": "old\n", "d/g.txt": "g\n", ".gitignore": "secret\n"}


def linked_worktree(folder):
    Folder(folder / "main").commit(FILES).git("worktree", "add", "-q", folder / "p")


def with_submodule(folder):
    library = Folder(folder / "library").commit({"g.txt": "g\n"})
    project = Folder(folder / "p").commit({"f.txt": "old\n", ".gitignore": "secret\n"})
    project.git("submodule", "add", "-q", library.path, "d")
    project.commit()


def subfolder(folder):
    Folder(folder).commit({"p/f.txt": "old\n", "p/d/g.txt": "g\n", ".gitignore": "secret\n", "beside": ""})


def reftable(folder):
    Folder(folder / "p").commit(FILES, "--ref-format=reftable")


def sparse_index(folder):
    Folder(folder / "p").commit(FILES | {"far/away": "x"}).git("sparse-checkout", "set", "--sparse-index", "d")


def partial_clone(folder):
    origin = Folder(folder / "origin").commit({"f.txt": "older\n"}).commit(FILES)
    origin.git("config", "uploadpack.allowFilter", "true")
    origin.git("clone", "-q", "--filter=blob:none", origin.path.as_uri(), folder / "p")
    shutil.rmtree(origin)


def sha256(folder):
    Folder(folder / "p").commit(FILES, "--object-format=sha256")


def no_commit(folder):
    Folder(folder / "p").write(FILES).git("init", "-q")


def no_git(folder):
    Folder(folder / "p").write(FILES)


@pytest.mark.parametrize(
    "make",
    [linked_worktree, with_submodule, subfolder, reftable, sparse_index, partial_clone, sha256, no_commit, no_git],
)
def test_every_kind_of_repository_gives_the_same_result(tmp_path, monkeypatch, make):
    if make is reftable:
        if newer := os.environ.get("MEA_TEST_GIT"):
            monkeypatch.setenv("PATH", f"{os.path.dirname(newer)}:{os.environ['PATH']}")
        if "--ref-format" not in Folder(tmp_path).git("init", "-h", check=False):
            pytest.skip("reftable needs git 2.45; set MEA_TEST_GIT to one")
    make(tmp_path)
    project = Folder(tmp_path / "p").write({"secret": "hidden"})
    command = (
        'test -z "$(git status --porcelain)" -a ! -e secret && echo new | tee f.txt > d/g.txt && git status -s > s'
    )
    assert_completed(project.run(contract("c", command, ["f.txt", "d/g.txt", "s"])))
    assert (project.read("f.txt"), project.read("d/g.txt")) == ("new\n", "new\n")
    assert project.read("s") == " M d/g.txt\n M f.txt\n?? s\n"


def test_bytes_and_modes_round_trip(project, tmp_path):
    project.commit({".gitattributes": "*.txt text=auto\n*.bin filter=lfs\n"})
    project.git("config", "core.autocrlf", "true")
    project.git("config", "filter.lfs.clean", "sed s/real/pointer/")
    odd = os.fsdecode(b"caf\xe9")
    contents = {"crlf.txt": b"a\r\nb\r\n", "latin.txt": b"\xe9\n", "big.bin": b"real\0\xff" * 300_000, odd: b"odd"}
    project.write({f"in/{name}": data for name, data in (contents | {"tool": b"#!/bin/sh\n", "key": b"k"}).items()})
    (project / "in/tool").chmod(0o755)
    (project / "in/key").chmod(0o600)
    (project / "in/link").symlink_to("../nowhere")
    project.commit()
    command = "cp -a in out && for f in in/*; do [ -L $f ] || printf + >> $f; done"
    expected = tmp_path / "expected"
    shutil.copytree(project, expected, symlinks=True)
    subprocess.run(command, shell=True, cwd=expected, check=True)
    assert_completed(project.run(contract("c", command, ["in", "out"], 'test -z "$(git status --porcelain)"')))
    assert on_disk(project) == on_disk(expected)
    assert on_disk(project)["in/key"] == (b"k+", 0o600)


def test_of_two_migrations_with_one_number_the_second_runs_again(project):
    project.commit({"migrations/0013_start": ""})
    add = "n=$(ls migrations | tail -1 | cut -c3-4); touch migrations/00$((n + 1))_"
    report = project.run(
        contract("a", add + "a", shared="migrations"),
        contract("b", add + "b", shared="migrations"),
        guards=['test -z "$(ls migrations | cut -c1-4 | uniq -d)"'],
    )
    assert_completed(report)
    assert sorted(name[:4] for name in os.listdir(project / "migrations")) == ["0013", "0014", "0015"]
    assert sorted(len(c.attempts) for c in report.contracts) == [1, 2]


def test_no_rename_is_guessed(project, tmp_path):
    project.commit({"a/__init__.py": "", "a/keep": ""})
    signal = Signal(tmp_path / "signal")
    report = project.run(
        contract("move", "rm a/__init__.py; mkdir b; touch b/__init__.py", shared=["a", "b"]),
        contract("fill", f"{signal.wait}; echo x=1 > a/__init__.py", shared=["a"], mounts=signal.mounts),
        observer=when("Landed", signal.give),
    )
    first = report.contract("fill").attempts[0]
    assert first.cause == "conflict" and "a/__init__.py" in first.reason
    assert (project.read("a/__init__.py"), project.read("b/__init__.py")) == ("x=1\n", "")


def test_the_users_git_folder_is_untouched_while_locked(project):
    project.commit({"f": "1"}).write({".git/index.lock": "", ".git/config.lock": ""})
    before = on_disk(project / ".git")
    assert_completed(project.run(contract("c", "echo 2 > f && git commit -qam change && git tag t", "f")))
    assert on_disk(project / ".git") == before and project.read("f") == "2\n"


def test_claims_of_success_count_for_nothing(project):
    before = on_disk(project.commit({"tests/test_a.py": "", "answer": "wrong"}))
    report = project.run(
        contract("claim", "echo PASS | tee result.json /tmp/result", "result.json", "grep -q right answer"),
        contract("plant", "mkdir src; touch src/conftest.py", "src/**"),
        protect=["tests/**", "**/conftest.py"],
    )
    assert statuses(report) == {"claim": "failed", "plant": "failed"}
    assert "grep -q right answer" in report.contracts[0].reason and "src/conftest.py" in report.contracts[1].reason
    assert on_disk(project) == before


def test_a_change_that_keeps_size_and_mtime_is_captured(project):
    project.commit({"m.py": "same = 1 == 1\n"})
    subprocess.run([sys.executable, "-m", "compileall", "-q", project.path], check=True)
    flip = "python3 -c 'import m'; cp -p m.py /tmp/m; sed s/==/!=/ /tmp/m > m.py; touch -r /tmp/m m.py"
    report = project.run(
        contract("caught", flip, "**", "python3 -c 'import m; assert m.same'"),
        contract("kept", flip, "**", "python3 -c 'import m; assert not m.same'"),
    )
    assert statuses(report) == {"caught": "failed", "kept": "verified"}
    assert report.contracts[1].changed == ["m.py"] and project.read("m.py") == "same = 1 != 1\n"


@pytest.mark.parametrize("writes", [["d", "e", "f"], ["**"]])
@pytest.mark.parametrize(
    "commands",
    [
        ["rm -r d; mkdir d; touch d/new"],
        ["rm f; mkdir f; echo in > f/inner", "rm -r f; echo back > f"],
        ["rm -r d; echo file > d", "rm d; mkdir -p d/sub; echo a > d/a"],
        ["git mv d e", 'python3 -c \'import os; os.rename("e/sub", "d")\''],
    ],
)
def test_changes_of_shape_give_the_tree_of_a_plain_disk(project, tmp_path, commands, writes):
    files = {"d/a": "a\n", "d/sub/b": "b\n", "f": "f\n", "other/x": "x"}
    plain = Folder(tmp_path / "plain").commit(files)
    subprocess.run(" && ".join(commands), shell=True, cwd=plain, check=True)
    assert_completed(project.commit(files).run(*(contract(f"c{n}", c, writes) for n, c in enumerate(commands))))
    assert on_disk(project) == on_disk(plain)


def test_a_large_folder_can_be_renamed(project):
    project.commit({f"old/{number}": "" for number in range(300)})
    assert_completed(project.run(contract("c", "git mv old new", ["old", "new"])))
    assert len(os.listdir(project / "new")) == 300 and not (project / "old").exists()


def test_needs_come_before_the_order_written(project):
    assert_completed(project.run(contract("A", "echo A >> x", "x", needs="B"), contract("B", "echo B >> x", "x")))
    assert project.read("x") == "B\nA\n"


def test_a_hidden_file_survives_its_folder_becoming_a_file(project):
    project.commit({".gitignore": ".env\n", "d/a": "a"}).write({"d/.env": "secret"})
    before = on_disk(project)
    report = project.run(contract("c", "rm -r d; echo file > d", "d"))
    assert not report.applied and "d/.env" in report.reason
    assert on_disk(project) == before


def test_a_long_chain_with_awkward_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("MEA_HOME", str(tmp_path / "state: a,b\\c"))
    project = Folder(tmp_path / "my: project, two").write({"a: b,c/0": "0\n"})
    steps = [
        contract(f"s{n}", f"cd 'a: b,c'; expr $(cat {n - 1}) + 1 > {n}", f"a: b,c/{n}", needs=[f"s{n - 1}"] * (n > 1))
        for n in range(1, 201)
    ]
    assert_completed(project.run(*steps))
    assert project.read("a: b,c/200") == "200\n"


def test_background_processes_die_with_their_sandbox(project):
    marker = f"999.{uuid.uuid4().int % 10**9}"
    report = project.run(
        contract("exits", f"setsid sleep {marker} & touch a", "a", timeout=60),
        contract("hangs", f"setsid sleep {marker} & wait", timeout=0.3),
    )
    assert statuses(report) == {"exits": "verified", "hangs": "failed"} and "timed out" in report.contracts[1].reason
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_a_flood_of_output_is_bounded(project):
    flood = "echo first; python3 -c 'import os\nfor _ in range(2048): os.write(1, bytes([255]) * 2**20)'; echo last"
    before = psutil.Process().memory_info().rss
    report = project.run(contract("flood", flood), contract("other", "touch f", "f"))
    assert_completed(report)
    log = read_log(find_run(None, project.path).ledger, report.contracts[0].attempts[0].log)
    assert log.startswith(b"first\n") and log.endswith(b"last\n") and len(log) < OUTPUT_LIMIT + 200
    assert psutil.Process().memory_info().rss - before < 200 * 2**20


def test_an_ordinary_user_cleans_up_closed_folders_and_follows_no_link(tmp_path):
    project = Folder(tmp_path / "p").write({".gitignore": "junk/\nnode_modules/\n", "d/f": "1", "node_modules/m/i": ""})
    outside = Folder(tmp_path / "outside").write({"precious": "keep"})
    litter = f"mkdir -p $d/deep; ln -s {outside.path} $d/deep/out; touch $d/deep/x; chmod 000 $d/deep/x $d/deep $d"
    plan = {
        "contract": [
            contract("litter", f"for d in junk node_modules/m /tmp/x; do {litter}; done; touch ok", "ok"),
            contract("refused", f"for d in d new .git/x; do {litter}; done; chmod 000 ."),
            contract("renames", "git mv d e", ["d", "e"], "test -e e/f -a ! -e new -a -e node_modules/m/i"),
        ]
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    arguments = ["run", tmp_path / "plan.json", "-C", project.path, "-j", "1", "--json"]
    done = users.run_mea(*arguments, folder=tmp_path, env={"MEA_HOME": str(tmp_path / "state")})
    assert [c["status"] for c in json.loads(done.stdout)["contracts"]] == ["verified", "failed", "verified"], (
        done.stderr
    )
    assert list(tmp_path.glob("state/projects/*/snapshots/scratch/*")) == []
    assert on_disk(outside) == {"precious": (b"keep", 0o644)} and outside.path.stat().st_mode & 0o777 == 0o755
    assert sorted(os.listdir(project)) == [".gitignore", "e", "node_modules", "ok"]


@pytest.mark.parametrize("rules", ["/*\n!/src/\n!/.gitignore\n.env\n*.o\n", "*\n!*/\n!*.c\n!.gitignore\n"])
def test_naming_a_folder_that_a_rule_lets_back_in_names_none_of_its_ignored_files(project, rules):
    project.commit({".gitignore": rules, "src/a.c": "old\n", "src/.env": "secret"})
    report = project.run(
        contract("writer", "test ! -e src/.env && touch src/a.o src/b.c", "src"),
        contract("reader", "test ! -e src/.env", reads="src"),
        contract("trusted", "grep -q secret src/.env", reads="src/.env"),
        contract("each", "true", each="src"),
    )
    assert_completed(report)
    assert list(statuses(report))[3:] == ["each:src/a.c"]
    assert sorted(os.listdir(project / "src")) == [".env", "a.c", "b.c"]


def test_an_ignored_item_is_shown_to_its_own_contract_alone(project):
    project.commit({".gitignore": "data/\n"}).write({"data/a.csv": "a\n", "data/b.csv": "b\n"})
    assert_completed(project.run(contract("each", "cat data/* | sort > {stem}.txt", "{stem}.txt", each="data/*.csv")))
    assert (project.read("a.txt"), project.read("b.txt")) == ("a\n", "b\n")


def test_a_file_that_is_moved_to_an_ignored_path_is_not_lost(project):
    files = {"lib/a.py": "a", "lib/fixture.log": "fixture", "lib/empty.log": "", "tools/make.py": "make"}
    project.commit(files).commit({".gitignore": "*.log\nbuild/\n"})
    before = on_disk(project)
    report = project.run(
        contract("rename", "git mv lib pkg; touch pkg/litter.log", ["lib", "pkg"]),
        contract("tidy", "cd tools; mkdir build; cp make.py build/litter; mv make.py build", "tools"),
    )
    assert_completed(report)
    found = {path: held[0] for path, held in on_disk(project).items() if held and path != ".gitignore"}
    assert found == {
        "pkg/a.py": b"a",
        "pkg/fixture.log": b"fixture",
        "pkg/empty.log": b"",
        "tools/build/make.py": b"make",
    }
    assert [one.attempts[0].dropped for one in report.contracts] == [["pkg/litter.log"], ["tools/build/litter"]]
    mea(project, "undo")
    assert on_disk(project) == before


def test_a_branch_holds_a_file_that_was_moved_to_an_ignored_path(project):
    project.commit({"lib/fixture.log": "fixture"}).commit({".gitignore": "*.log\n"})
    project.run(contract("c", "git mv lib pkg; touch out.log", ["lib", "pkg", "out.log"]), apply=False)
    mea(project, "apply", "--branch", "b")
    assert project.git("ls-tree", "-r", "--name-only", "b").split() == [".gitignore", "pkg/fixture.log"]


def test_a_move_to_an_ignored_path_keeps_no_private_file_and_nothing_outside_the_write_set(project):
    project.commit({".gitignore": ".env\nbuild/\n", "old": "old", "app/a": "a"}).write({"app/.env": "secret"})
    report = project.run(
        contract("trash", "mkdir build; mv old build", "old"),
        contract("private", "mkdir app/build; mv app/.env app/build", "app", reads="app/.env"),
    )
    assert_completed(report)
    assert sorted(on_disk(project)) == [".gitignore", "app", "app/.env", "app/a"]


@pytest.mark.parametrize("rules", ["data/*\n!.gitkeep\n", "*.csv\n"])
def test_a_mounted_folder_of_ignored_files_is_shown_though_git_keeps_the_folder(project, rules):
    project.commit({".gitignore": rules, "data/.gitkeep": "", "data/a.csv": "a\n", "src/f": "old\n"})
    report = project.run(
        contract("edit", "test ! -e data/a.csv && echo new > src/f", "src/f"),
        contract("use", "cat data/*.csv src/f | sort > out", "out", mounts=["data", "src"], needs="edit"),
    )
    assert_completed(report)
    assert project.read("out") == "a\nnew\n"


def test_a_mount_that_would_lack_its_ignored_files_is_refused(project):
    project.commit({".gitignore": "*.csv\n", "data/schema": "s\n", "data/a.csv": "a\n"})
    with pytest.raises(MeaError, match=r"mounts data, .* data/a\.csv would be missing"):
        project.run(contract("use", "cat data/* > out", "out", mounts="data"))
    for remedy in {"mounts": "data/a.csv"}, {"mounts": "data", "reads": "data/a.csv"}:
        project.write({"out": ""}).run(contract("use", "cat data/* > out", "out", **remedy))
        assert project.read("out") == "a\ns\n"


@pytest.mark.parametrize(
    ("command", "left"),
    [
        ("rm empty; touch new.log", "a b"),
        ("cp -p empty new.log; rm empty", "a b"),
        ("sed -i.bak s/a/x/ a; mv a c", "b c empty"),
        ("mkdir build; cp -p a b empty build; rm a", "b empty"),
        ("mkdir build; cp -p b build; mv a build", "b build build/a empty"),
        ("mv a a.bak", "a.bak b empty"),
        ("mv a a.log; touch c", "a.log b c empty"),
    ],
)
def test_a_backup_or_a_builds_copy_is_not_taken_for_a_moved_file(project, command, left):
    project.commit({".gitignore": "*.log\n*.bak\nbuild/\n", "a": "a\n", "b": "b\n", "empty": ""})
    assert_completed(project.run(contract("c", command, "**")))
    assert sorted(on_disk(project)) == [".gitignore", *left.split()]


def test_a_mount_does_not_hide_what_another_contract_writes_in_it(project):
    project.commit({".gitignore": "*.csv\n", "data/.gitkeep": "", "data/a.csv": "a\n"})
    make = contract("make", "echo new > data/list", "data/list")
    with pytest.raises(MeaError, match="mounts data"):
        project.run(make, contract("use", "cat data/* > out", "out", mounts="data", needs="make"))


def test_saved_examples_outlive_the_move_of_their_folder(project):
    project.commit({"lib/a": "a", "lib/.hypothesis/examples/one": "found", "lib/sub/b": "b", "lib/sub/.DS_Store": ""})
    assert_completed(project.run(contract("c", "git mv lib pkg", ["lib", "pkg"])))
    assert os.listdir(project / "lib") == [".hypothesis"] and project.read("lib/.hypothesis/examples/one") == "found"
