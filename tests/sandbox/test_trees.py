import os
import random
import stat
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.sandbox.store import EMPTY, LARGE, Entry, ResizedError, Store, StoreError
from mea.sandbox.trees import FOLDER, ShapeError
from projects import Folder
from stored import NAMES, lay_out, loaded, models, open_trees, stored, text


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return open_trees(tmp_path_factory.mktemp("store"))


@given(model=models())
def test_a_tree_reads_back_and_its_id_ignores_the_order_of_edits(trees, model):
    tree = stored(trees, model)
    assert loaded(trees, tree) == model
    assert stored(trees, dict(reversed(model.items()))) == tree
    assert all(trees.entry(tree, path) == entry for path, entry in trees.walk(tree))
    assert all(trees.entry(tree, f"{path}/missing") is None for path in model)


@given(old=models(), new=models())
def test_a_diff_is_exact_and_in_an_order_that_a_disk_can_follow(trees, old, new):
    before, after = stored(trees, old), stored(trees, new)
    changes = list(trees.diff(before, after))
    assert sorted(change.path for change in changes) == sorted({path for path, _ in old.items() ^ new.items()})
    disk = {path: FOLDER if entry.is_folder else entry for path, entry in trees.walk(before)}
    for path, was, now in changes:
        assert disk.pop(path, None) == was
        assert "/" not in path or disk[path.rpartition("/")[0]] == FOLDER
        assert not any(other.startswith(f"{path}/") for other in disk)
        disk |= {path: now} if now else {}
    assert trees.edit(before, {change.path: change.new for change in changes}) == after


@given(model=models(), path=st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join))
def test_putting_a_file_matches_a_dictionary(trees, model, path):
    parents = [path[:at] for at, char in enumerate(path) if char == "/"]
    edit = {path: Entry(0o100644, trees.store.put(b"new"))}
    if any(model.get(parent) is not None for parent in parents) or any(p.startswith(f"{path}/") for p in model):
        with pytest.raises(ShapeError):
            trees.edit(stored(trees, model), edit)
    else:
        assert loaded(trees, trees.edit(stored(trees, model), edit)) == model | dict.fromkeys(parents) | {
            path: text("new")
        }


@settings(max_examples=30)
@given(model=models(st.tuples(st.binary(max_size=8), st.sampled_from([0o644, 0o755])) | st.just("a"), least=1))
def test_ids_are_those_of_git(trees, tmp_path_factory, model):
    folder = Folder(tmp_path_factory.mktemp("git"))
    lay_out(folder.path, model)
    folder.git("init", "-q")
    folder.git("add", "-A")
    assert stored(trees, model) == folder.git("write-tree").strip()


@pytest.mark.parametrize("size", [0, LARGE, LARGE + 1, 3 * LARGE + 7])
def test_files_round_trip_under_the_id_that_git_gives(tmp_path, size):
    data = random.Random(size).randbytes(size)
    file = tmp_path / "file"
    file.write_bytes(data)
    file.chmod(0o4750)
    store = Store(tmp_path / "store")
    entry = store.put_path(str(file), file.lstat().st_mode, file.lstat().st_size)
    oid = subprocess.run(["git", "hash-object", "--stdin"], input=data, capture_output=True, cwd=tmp_path).stdout
    assert entry == Entry(stat.S_IFREG | 0o750, oid.decode().strip())
    assert store.put(data) == entry.id
    store.sync()
    other = Store(tmp_path / "store")
    assert (other.read(entry.id), other.size(entry.id), entry.id in other) == (data, size, True)


def test_missing_and_damaged_objects_are_errors(tmp_path):
    store = Store(tmp_path)
    oid = store.put(b"x" * (2 * LARGE))
    os.truncate(store.large_path(oid), LARGE)
    for bad in (oid, "0" * 40):
        with pytest.raises(StoreError):
            store.read(bad)
    with pytest.raises(ResizedError):
        store.put_large(LARGE + 2, [b"short"])
    assert store.read(EMPTY) == b""


def test_a_familiar_file_is_stored_again_only_if_it_was_cut_short(tmp_path):
    store, data = Store(tmp_path / "store"), os.urandom(LARGE + 1)
    (path := tmp_path / "file").write_bytes(data)

    def put():
        entry = store.put_path(str(path), 0o100644, len(data), familiar=True)
        assert store.read(entry.id) == data
        return store.large_path(entry.id)

    with put().open("rb") as first:
        assert os.path.samestat(os.fstat(first.fileno()), put().stat())
        os.truncate(put(), 9)
        assert not os.path.samestat(os.fstat(first.fileno()), put().stat())
