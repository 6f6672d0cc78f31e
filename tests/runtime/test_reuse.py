import pytest

from commandline import mea
from projects import contract


def executed(report):
    assert report.status == "completed"
    return [c.id for c in report.contracts if not c.attempts[-1].reused]


def shards(command="mkdir -p out; tr a-z A-Z < {item} > out/{stem}", **more):
    keys = {"each": "in/*", "reads": "{item}", "hermetic": True} | more
    return contract("s", command, "out/{stem}", "test -s out/{stem}", **keys)


@pytest.fixture
def data(project):
    return project.write({".gitignore": "in/\nout/\n", "in/a": "a", "in/b": "b"})


def test_only_the_shard_whose_input_changed_runs_again(data):
    assert executed(data.run(shards())) == ["s:in/a", "s:in/b"]
    for text in ("new", "newer"):
        report = data.write({"in/b": text, "unrelated": text}).run(shards())
        assert executed(report) == ["s:in/b"] and data.read("out/b") == text.upper()
    assert "unchanged" in report.contracts[0].evidence[0].detail
    assert executed(data.run(shards())) == []


def test_a_lost_output_comes_back_and_a_damaged_one_is_made_again(data):
    data.run(shards())
    (data / "out/a").unlink()
    assert executed(data.write({"out/b": "junk"}).run(shards())) == ["s:in/b"]
    assert (data.read("out/a"), data.read("out/b")) == ("A", "B")


@pytest.mark.parametrize("change", [{"env": {"X": "1"}}, {"command": "cp {item} out/{stem}"}, {"hermetic": False}])
def test_nothing_is_reused_for_another_command(data, change):
    data.run(shards())
    assert len(executed(data.run(shards(**change)))) == 2


def test_a_new_check_is_run_on_a_reused_result(data):
    data.run(shards())
    assert data.run(shards() | {"checks": "false"}).status == "failed"


def test_a_change_deep_in_a_mount_counts(data, tmp_path):
    (tmp_path / "m/deep").mkdir(parents=True)
    work = contract("c", f"cp {tmp_path}/m/deep/f copy", "copy", hermetic=True, reads="in", mounts=f"{tmp_path}/m")
    for text in ("1", "2"):
        (tmp_path / "m/deep/f").write_text(text)
        assert executed(data.run(work)) == ["c"] and data.read("copy") == text


def test_a_file_changed_in_place_is_an_input(project):
    project.write({"f": ""})
    for _ in range(2):
        project.run(contract("c", "echo x >> f", "f", hermetic=True))
    assert project.read("f") == "x\nx\n"


def test_reuse_can_be_turned_off_and_survives_gc(data):
    data.run(shards())
    assert len(executed(data.run(shards(), reuse=False))) == 2
    mea(data, "gc", "--older-than", "0s")
    assert len(executed(data.run(shards()))) == 2


def test_a_result_is_not_reused_once_its_dropped_files_would_be_kept(project):
    make = contract("c", "mkdir -p out; touch out/a out/b.log", "out", hermetic=True)
    project.write({".gitignore": "*.log\n"}).run(make)
    assert executed(project.write({".gitignore": ""}).run(make)) == ["c"] and (project / "out/b.log").exists()
