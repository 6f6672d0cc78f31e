import json
import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.runtime.folder.ignore import IgnoreRules, is_cache
from projects import GIT_ENV, Folder

FOLDERS = ["a", "b", "a/a", "a/b", "a/b/a", "b/à"]
FILES = [f"{folder}/{name}".lstrip("/") for folder in ["", *FOLDERS] for name in ("c", "x.o", "ab", "c ", "#c", "é")]
NAMES = ["a", "b", "c", "*", "**", "*.o", "a*", "?", "??", "[ab]", "[a-c]b", "à", "c\\ ", "\\#c", "#c", "c "]
LINES = st.builds(
    lambda start, names, end: start + "/".join(names) + end,
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", " ", "\r"]),
) | st.sampled_from(["[", "c\\", "!", "/", "[[:lower:]]b", "![![:digit:]]"])


def rules_of(texts, **more):
    rules = IgnoreRules(**more)
    for folder, text in texts.items():
        rules.add(folder, text)
    return rules


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository")).write(dict.fromkeys(FILES, ""))
    folder.git("init", "-q")
    return folder


@settings(max_examples=400)
@given(texts=st.fixed_dictionaries({folder: st.lists(LINES, max_size=4).map("\n".join) for folder in ("", "a/")}))
def test_rules_agree_with_git(repository, texts):
    repository.write({f"{folder}.gitignore": text for folder, text in texts.items()})
    said = subprocess.run(
        ["git", "check-ignore", "-z", "--stdin"],
        input="\0".join(FOLDERS + FILES).encode(),
        cwd=repository,
        env=os.environ | GIT_ENV,
        capture_output=True,
    )
    ignored = set(said.stdout.decode().split("\0")[:-1])
    whole, inner = rules_of(texts), rules_of(texts, prefix="a/")
    assert {path for path in FOLDERS + FILES if whole.ignored(path, path in FOLDERS)} == ignored
    assert all(inner.ignored(path[2:], False) == (path in ignored) for path in FILES if path.startswith("a/"))


@pytest.mark.parametrize(
    ("text", "outright", "not_outright"),
    [
        ("dist/", ["dist", "dist/**", "dist/a/*.js", "web/dist/x"], ["**", "**/dist/**", "dis*", "web/**"]),
        ("*.csv", ["data/in.csv"], ["data/*.csv", "data/**", "data"]),
        ("data/*\n!data/.gitkeep", ["data", "data/**", "data/x"], ["data/.gitkeep", "*/x"]),
        ("*\n!*/\n!*.py", ["src/.env"], ["src/**", "src/a.py"]),
    ],
)
def test_naming_outright(text, outright, not_outright):
    rules = rules_of({"": text})
    assert list(filter(rules.names_outright, outright + not_outright)) == outright


def test_rules_travel_as_plain_data():
    rules = rules_of({"": "\ufeff*.log\n\udcff", "sub/": "*.TMP"}, repositories=["sub/"], folders=["v"], fold_case=True)
    for copy in (pickle.loads(pickle.dumps(rules)), IgnoreRules.from_json(json.loads(json.dumps(rules.to_json())))):
        paths = ["a.log", "\udcff", "sub/a.tmp", "v/x", "sub/a.log", "vx"]
        assert [path for path in paths if copy.ignored(path, False)] == paths[:4]


def test_caches_are_known_at_any_depth():
    assert is_cache("a/__pycache__/b.pyc") and is_cache(".pytest_cache")
    assert not is_cache("a/my__pycache__") and not is_cache(".cache/x")


def test_an_ordinary_run_does_not_load_pathspec(project):
    project.commit({".gitignore": "*.log\n*.py[cod]\nbuild/\n/out\n", "a": ""}).write({"build/x": "", "x.log": ""})
    work = {"id": "c", "run": "echo > a; touch new out", "writes": ["a", "new", "src/**"], "checks": "true"}
    script = (
        f"import sys, mea.runtime as m; print(m.run({{'contract': [{work}]}}, '.').status, 'pathspec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=project, text=True) == "completed False\n"
