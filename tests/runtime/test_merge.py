import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mea.runtime.merge import Conflict, merge
from mea.sandbox.store import LARGE
from stored import loaded, models, open_trees, stored, text


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """The merged model, or the list of paths in conflict."""
    trees = open_trees(tmp_path_factory.mktemp("store"))

    def merged(*sides):
        try:
            return loaded(trees, merge(trees, *(stored(trees, side) for side in sides)))
        except Conflict as conflict:
            return conflict.paths

    return merged


@given(base=models(), ours=models(), theirs=models())
def test_sides_are_symmetric_and_no_change_is_lost(merged, base, ours, theirs):
    result = merged(base, ours, theirs)
    assert result == merged(base, theirs, ours)
    assert merged(base, base, theirs) == merged(base, theirs, theirs) == theirs
    for path in {*base, *ours, *theirs} if isinstance(result, dict) else ():
        if ours.get(path) == base.get(path):
            assert result.get(path) == theirs.get(path)
        elif theirs.get(path) == base.get(path):
            assert result.get(path) == ours.get(path)


@given(data=st.data(), lines=st.lists(st.binary(max_size=3).map(lambda b: b.replace(b"\0", b"\r")), min_size=6))
def test_distant_edits_merge_as_git_merges_them(merged, tmp_path_factory, data, lines):
    base = [b"%d %s\n" % pair for pair in enumerate(lines)]
    sides = [base]
    for mark in (b"ours \xe9\r\n", b"theirs\n"):
        at = data.draw(st.integers(0, len(base)))
        sides.append(base[:at] + [mark] * data.draw(st.integers(0, 2)) + base[at + data.draw(st.integers(0, 2)) :])
    folder = tmp_path_factory.mktemp("merge")
    for name, side in zip(("base", "ours", "theirs"), sides, strict=True):
        (folder / name).write_bytes(b"".join(side))
    git = subprocess.run(["git", "merge-file", "-p", "ours", "base", "theirs"], cwd=folder, capture_output=True)
    result = merged(*({"f": (b"".join(side), 0o644)} for side in sides))
    assert result == (["f"] if git.returncode else {"f": (git.stdout, 0o644)})


def lines(first="1", last="5", middle="3"):
    return {"f": text(f"{first}\n2\n{middle}\n4\n{last}\n")}


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "expected"),
    [
        ({"a/__init__.py": text("")}, {"b/__init__.py": text("")}, {"a/__init__.py": text("x")}, ["a/__init__.py"]),
        ({}, {"f": text("")}, {"f": text("x")}, ["f"]),
        ({}, {"f": text("x")}, {"f": text("x", 0o755)}, ["f"]),
        ({}, {"f": text("x")}, {"f/g": text("x")}, ["f"]),
        ({"d/f": text("x")}, {"d": text("x")}, {"d/f": text("x"), "d/g": text("y")}, ["d"]),
        ({"f": "a"}, {"f": "b"}, {"f": "c"}, ["f"]),
        ({"f": text("x")}, {"f": text("x", 0o600)}, {"f": text("x", 0o755)}, ["f"]),
        (lines(middle="\0"), lines("a", middle="\0"), lines(last="b", middle="\0"), ["f"]),
        (*(lines(*ends, "x" * LARGE) for ends in ("15", "a5", "1b")), ["f"]),
        (lines(), lines("a"), lines(last="b"), lines("a", "b")),
        ({"f": text("\0")}, {"f": text("\0", 0o600)}, {"f": text("\0\0")}, {"f": text("\0\0", 0o600)}),
        ({"d/f": text("x")}, {}, {"d/f": text("x"), "d/g": text("y")}, {"d": None, "d/g": text("y")}),
    ],
)
def test_cases(merged, base, ours, theirs, expected):
    assert merged(base, ours, theirs) == merged(base, theirs, ours) == expected
