import pickle
import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.scheduler.anchors import AnchorIndex
from mea.scheduler.paths import PathIndex, PathSet, anchor, escape, literal_start, normalize, overlap, with_contents

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
names = st.sampled_from(["a", "b", "ab", "**", "*", "?", "a*", "*b", "?b", "a*b", "*a*", "??", "b*", "*a", "?*"])
patterns = st.lists(names, min_size=1, max_size=3).map(lambda names: normalize("/".join(names)))
PATHS = ["/".join(names) for depth in (1, 2, 3) for names in product(["a", "b", "ab", "bab"], repeat=depth)]


def reference(pattern, path):
    names = pattern.split("/")
    regex = "".join(
        "([^/]+/)*" if name == "**" else name.replace("?", "[^/]").replace("*", "[^/]*") + "/" for name in names
    )
    below = "" if set(names[-1]) & set("*?") else ".*"
    return bool(re.fullmatch(regex + below, path + "/"))


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("./src/", "src"),
        (".", "**"),
        (" src\\lib\\*.py ", "src/lib/*.py"),
        ("a//b/../c", "a/c"),
        ("src/**.py", "src/**/*.py"),
        ("a/**/**/", "a/**"),
        ("src/*/", "src/*/**"),
        ("a:b,c d", "a:b,c d"),
        ("./~", "{x7e}"),
    ],
)
def test_normalize(typed, normal):
    assert normalize(typed) == normal == normalize(normal)


@pytest.mark.parametrize(
    "typed",
    ["", "/etc", "..", "a/../..", "**/..", "C:\\x", "~/x", "a\0", "!a", "*.{js,ts}", "a**b", "{dir}/..", "a" * 5000],
    ids=lambda typed: ascii(typed[:20]),
)
def test_normalize_refuses(typed):
    with pytest.raises(ValueError):
        normalize(typed)


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("src", ["src", "src/a/b"], ["srcs", "a/src"]),
        ("src/**", ["src", "src/.a/b"], ["srcs"]),
        ("src/*", ["src/a", "src/.a"], ["src", "src/a/b"]),
        (with_contents("src/*"), ["src/a", "src/a/b"], ["src"]),
        ("*.py", ["a.py", ".py", "a\nb.py"], ["d/a.py", "a.py/b"]),
        ("*/src", ["a/src", "a/src/b"], ["src"]),
        ("**/conftest.py", ["conftest.py", "a/b/conftest.py"], ["aconftest.py"]),
        ("app/[id]/page.tsx", ["app/[id]/page.tsx"], ["app/i/page.tsx"]),
    ],
)
def test_covers(pattern, covered, not_covered):
    assert list(filter(PathSet([pattern]).covers, covered + not_covered)) == covered


@quick
@given(st.lists(st.text("a*?\\{}x2,~! :\n\udcff", min_size=1, max_size=6), min_size=1, max_size=3).map("/".join))
def test_an_escaped_path_is_a_normal_pattern_for_itself_alone(path):
    pattern = escape(path)
    assert normalize(pattern) == pattern
    assert literal_start(pattern) == path
    assert PathSet([pattern]).covers(path)
    assert not PathSet([pattern]).covers(path[:-1] + "z")


def test_literal_start():
    assert [literal_start(pattern) for pattern in ("a/b/*.py", "**/a", "a/b", "a/b?/c")] == ["a/b", "", "a/b", "a"]


@quick
@given(st.lists(patterns, max_size=14))
def test_sets_and_indexes_agree_with_the_reference(some):
    paths, index = PathSet(some), PathIndex()
    for number, pattern in enumerate(some):
        index.add(pattern, number)
    for path in PATHS:
        covering = [number for number, pattern in enumerate(some) if reference(pattern, path)]
        assert sorted(index.covering(path)) == covering
        assert paths.covers(path) == bool(covering)
        parts = path.split("/")
        for depth, name in enumerate(parts):
            folder = "/".join(parts[:depth])
            if covering:
                assert paths.reaches(folder)
                assert paths.names(folder) is None or name in paths.names(folder)
            else:
                assert not paths.covers_all(folder)


def test_a_walk_can_skip_folders():
    paths = PathSet(["src/a.py", "src/lib/**", "docs/*.md", "all/**/*"])
    assert set(paths.names("")) == {"src", "docs", "all"}
    assert set(paths.names("src")) == {"a.py", "lib"}
    assert paths.names("docs") is None
    assert paths.covers_all("src/lib") and paths.covers_all("all") and not paths.covers_all("src")
    assert not paths.reaches("tests") and not paths.reaches("docs/old")


def test_a_set_is_a_value():
    paths = PathSet(["a", "b/*"])
    assert paths.covers("a")
    assert {pickle.loads(pickle.dumps(paths))} == {PathSet(["b/*", "a"])}
    assert paths and not PathSet([])


@quick
@given(patterns, patterns)
def test_patterns_that_touch_one_path_overlap(a, b):
    ours, theirs = ([path + "/" for path in PATHS if reference(pattern, path)] for pattern in (a, b))
    if any(x.startswith(y) or y.startswith(x) for x in ours for y in theirs):
        assert overlap(a, b) and overlap(b, a)


@pytest.mark.parametrize(("a", "b"), [("a", "ab"), ("a/**", "b/**"), ("d/*.py", "d/*.md"), ("*/a", "*/b"), ("?", "ab")])
def test_patterns_that_stay_apart(a, b):
    assert not overlap(a, b)


@quick
@given(st.lists(patterns, max_size=30, unique_by=anchor))
def test_the_anchor_index_finds_exactly_the_overlaps(some):
    index = AnchorIndex()
    for number, pattern in enumerate(some):
        _, found = index.add(anchor(pattern), pattern)
        assert sorted(found) == sorted(other for other in some[:number] if overlap(pattern, other))


def test_patterns_that_would_make_a_regex_backtrack():
    assert not PathSet(["*a" * 100 + "*b*"]).covers("a" * 250)
    assert not PathSet(["**/a/" * 50 + "b"]).covers("/".join("a" * 200))
