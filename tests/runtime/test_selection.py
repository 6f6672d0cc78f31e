import pytest
from hypothesis import given
from hypothesis import strategies as st

from mea.runtime.selection import differs, files, select, whole_folders
from mea.sandbox.store import EMPTY
from mea.scheduler.paths import PathSet, normalize
from stored import loaded, models, open_trees, stored, text

PATTERNS = st.lists(st.sampled_from(["a", "a0", "a.b", "*", "**", "a?", "*.b"]), min_size=1, max_size=3).map("/".join)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return open_trees(tmp_path_factory.mktemp("store"))


@given(series=st.lists(models(), min_size=1, max_size=3), patterns=st.lists(PATTERNS.map(normalize), max_size=3))
def test_a_selection_is_what_the_set_covers_whatever_was_selected_before(trees, series, patterns):
    paths = PathSet(patterns)
    for model in series:
        covered = {path: content for path, content in model.items() if paths.covers(path)}
        tree = stored(trees, model)
        assert loaded(trees, select(trees, tree, paths)) == loaded(trees, stored(trees, covered))
        assert sorted(files(trees, tree, paths)) == sorted(path for path in covered if covered[path] is not None)


@given(one=models(), other=models(), patterns=st.lists(PATTERNS.map(normalize), max_size=3))
def test_the_short_cuts_agree_with_whole_selections(trees, one, other, patterns):
    paths, before, after = PathSet(patterns), stored(trees, one), stored(trees, other)
    selected = select(trees, before, paths)
    assert differs(trees, before, after, paths) == (selected != select(trees, after, paths))
    whole = [path for path, entry in trees.walk(before) if entry.is_folder and trees.entry(selected, path) == entry]
    topmost = [path for path in whole if path.rpartition("/")[0] not in whole]
    assert sorted(whole_folders(trees, before, paths)) == sorted(topmost)


def test_a_second_selection_looks_only_at_what_differs(trees):
    asked = []

    class Counting(PathSet):
        def covers(self, path):
            asked.append(path)
            return super().covers(path)

    model = {f"d{folder}/f{file}.py": text("x") for folder in range(10) for file in range(10)}
    assert select(trees, stored(trees, model), Counting(["**/*.py"])) != EMPTY
    asked.clear()
    changed = stored(trees, model | {"d3/f4.py": text("y")})
    assert select(trees, changed, Counting(["**/*.py"])) == changed
    assert asked == ["d3/f4.py"]
