"""A watch that goes by notices finds all that one which looks everywhere does."""

import contextlib
import mmap
import os
import subprocess
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commandline import document, plan_file
from mea.sandbox.snapshots.copy import LARGE
from mea.sandbox.snapshots.mirror import Mirror
from mea.sandbox.snapshots.watch import Watch
from projects import contract, on_disk
from stored import lay_out, text

PATHS = ("a", "a/x", "a/d", "a/d/y", "b", "b/x", "b/d", "b/d/y")


@pytest.fixture(params=[True, False], ids=["each file", "folders alone"])
def watch(request, tmp_path):
    (root := tmp_path / "files").mkdir()
    watch = Watch(str(root))
    watch.listen(each_file=request.param)
    for path in PATHS:
        (root / path).write_text("old") if path[-1] in "xy" else (root / path).mkdir()
        watch.note(path)
    watch.settle()
    yield watch
    watch.close()


@pytest.mark.parametrize(
    ("script", "touched"),
    [
        ("cat b/x; echo new > a/d/y", ["a/d/y"]),
        ("mkdir n; ln a/d/y n/link; echo new > n/link; rm -r n", ["a/d/y"]),
        ("ln a/d/y b/link; echo new > b/link; rm b/link", ["a/d/y"]),
        ("cat a/x b/d/y", []),
        ("chmod +x a/x; rm b/d/y; touch b/new", ["a/x", "b/d/y", "b/new"]),
        ("mv a c; mv b a; mv c b", ["a", "b"]),
        ("mv a/d/y b/x; truncate -s 1 a/x", ["a/d/y", "a/x", "b/x"]),
        ("rm -r a/d; mkdir a/d; touch a/d/z", ["a/d"]),
        ("touch a/d/y; rm -r a; ln -s b a", ["a"]),
        ("touch a/d/y; chmod 0 a/d a", ["a/d/y"]),
    ],
)
def test_changes_are_found(watch, tmp_path, script, touched):
    subprocess.run(["sh", "-ec", script], cwd=tmp_path / "files", check=True)
    assert sorted(watch.touched()) == touched


def test_a_write_through_a_map_that_is_still_open(watch, tmp_path):
    with (tmp_path / "files/a/d/y").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"new"
        assert sorted(watch.touched()) == ["a/d/y"]


@pytest.mark.parametrize("others", [0, LARGE])
def test_a_write_that_changes_no_time_is_captured_and_then_undone(project, monkeypatch, others):
    """On tmpfs, a mapped page that has been read can be written without the kernel's taking note."""
    project.commit({"d/a": "old", "d/b": "old"} | {f"m/{n}": "" for n in range(others)})
    write = "python3 -c \"import mmap; f = open('d/%s', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:] = m[:].upper()\""
    plan = plan_file(
        project,
        contract("bad", write % "b" + "; exit 1", ["d/b"], "true"),
        contract("good", write % "a" + "; grep old d/b", ["d/a"], "true", reads=["d/b"]),
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        monkeypatch.setenv("MEA_HOME", state)
        document(project, "run", plan, "--snapshots", "copy", "-j", "1", status=1)
    assert (project.read("d/a"), project.read("d/b")) == ("OLD", "old")


def test_only_visited_folders_are_read(watch, tmp_path, monkeypatch):
    (tmp_path / "files/a/d/y").write_text("new")
    read, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: read.append(path) or scandir(path))
    assert list(watch.touched()) == ["a/d/y"] and read == [f"{tmp_path}/files/{path}" for path in ("", "a/d")]


def test_when_notices_are_lost_everything_is_read(watch, tmp_path):
    with open("/proc/sys/fs/inotify/max_queued_events") as most:
        for number in range(int(most.read()) + 1):
            os.utime(tmp_path / "files" / ("a/x", "a/d/y")[number % 2])
    (tmp_path / "files/b/d/y").write_text("new")
    assert sorted(watch.touched()) == ["a/d/y", "a/x", "b/d/y"]


def test_nothing_of_a_failed_attempt_stays_in_a_large_copy(project):
    project.commit({f"d{n % 20}/{n}": "old\n" for n in range(LARGE)})
    hidden = "ln d1/1 d2/link; echo bad > d2/link; rm d2/link; mv d3 d4/in; echo bad > .git/left; exit 1"
    after = "! [ -e .git/left ] && cat d1/1 d3/3 > d0/0"
    plan = plan_file(project, contract("bad", hidden, ["**"], "true"), contract("good", after, ["d0/0"], "true"))
    document(project, "run", plan, "--snapshots", "copy", "-j", "1", status=1)
    assert (project / "d0/0").read_text() == "old\nold\n"


STEPS = st.builds(
    str.format,
    st.sampled_from(
        ["echo new >> {}", "rm -r {}", "mkdir {}", "mv -T {} {}", "ln {} {}", "cat {}", "chmod 700 {}", "ln -s {} {}"]
    ),
    *[st.sampled_from([*PATHS, "n", "n/x"])] * 2,
)


@given(rounds=st.lists(st.lists(STEPS, max_size=6), max_size=4))
def test_a_mirror_is_as_new_after_each_command(tmp_path_factory, rounds):
    folder = tmp_path_factory.mktemp("mirror")
    lay_out(folder / "source", {path: text(path) if path[-1] in "xy" else None for path in PATHS})
    with contextlib.closing(Mirror(str(folder / "source"), str(folder / "copy/files"))) as mirror:
        for steps in [*rounds, *([f"echo last >> {path}"] for path in PATHS if path[-1] in "xy")]:
            subprocess.run(["sh", "-c", "; ".join(steps)], cwd=mirror.folder, capture_output=True)
            mirror.reset()
            assert on_disk(folder / "copy/files") == on_disk(folder / "source")
