import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.runtime.patch import patch
from mea.sandbox.store import LARGE
from projects import Folder, on_disk
from stored import lay_out, models, open_trees, stored, text

CONTENT = st.lists(st.sampled_from([b"x\n", b"\xe9\r\n", b"@@ y", b"\n", b"-- z\n", b"\0"]), max_size=9).map(b"".join)
MODELS = models(st.tuples(CONTENT, st.sampled_from([0o644, 0o755])) | st.just("x"), ["a", "b c", '"\n\udcff'], 1)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return open_trees(tmp_path_factory.mktemp("store"))


def patched(trees, old, new, **how):
    return b"".join(patch(trees, stored(trees, old), stored(trees, new), **how))


@settings(max_examples=60)
@given(old=MODELS, new=MODELS)
def test_git_applies_the_patch(trees, tmp_path_factory, old, new):
    old, new = old | {"f": text("old")}, new | {"f": text("new")}
    folder = Folder(tmp_path_factory.mktemp("apply") / "project")
    lay_out(folder.path, old)
    (folder / "../patch").write_bytes(patched(trees, old, new, binary=True))
    folder.git("apply", "--whitespace=nowarn", "../patch")
    assert on_disk(folder.path) == new


@pytest.mark.parametrize("content", ["\0", "x" * (LARGE + 1)], ids=["binary", "large"])
def test_binary_and_large_files_get_a_note(trees, content):
    assert patched(trees, {}, {"f": text(content)}).endswith(b"\nBinary files /dev/null and b/f differ\n")


def test_a_mode_that_git_lacks_is_shown_and_does_not_spoil_the_patch(trees, project):
    old = {"a": text("1\n"), "b": text("1\n"), "c": text("1\n")}
    result = patched(trees, old, {"a": text("2\n"), "b": text("1\n", 0o600), "c": text("2\n")})
    assert b"# mode of b: 644 -> 600\n" in result
    lay_out(project.path, old)
    project.write({"patch": result}).git("apply", "patch")
    assert project.read("a") == project.read("c") == "2\n"
