import errno
import itertools
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings

from mea.runtime.folder import renames
from mea.runtime.folder.transaction import Clash, recover, transact
from mea.sandbox.files import remove
from mea.sandbox.store import LARGE
from projects import on_disk
from stored import lay_out, loaded, models, open_trees, stored, text
from users import IS_ROOT

OLD = {"edit": text("old"), "gone/f": text("old"), "to_file/f": text("old"), "to_folder": text("old"), "link": "old"}
NEW = {"edit": text("new", 0o600), "made/f": text("new"), "to_file": text("new"), "to_folder/f": "new", "link": "new"}
EFFECTS = ("mkdir", "rmdir", "unlink", "symlink", "link", "rename", "fchmod", "fsync")


class Case:
    def __init__(self, folder, old=OLD, new=NEW):
        self.root, self.journal = folder / "project", folder / "journal"
        self.trees = open_trees(folder / "store")
        self.before, self.after = stored(self.trees, old), stored(self.trees, new)
        self.old, self.new = loaded(self.trees, self.before), loaded(self.trees, self.after)
        self.trees.store.sync()
        self.reset()

    def reset(self):
        remove(self.root)
        remove(self.journal)
        lay_out(self.root, self.old)

    def transact(self):
        transact(self.root, self.trees, self.before, self.after, self.journal)

    def recover(self):
        return recover(self.root, self.trees, self.journal)

    def disk(self):
        return on_disk(self.root, skip=())

    def save(self, path, content="mine"):
        """As an editor saves: a new file, renamed into place."""
        lay_out(self.root.parent, {"saved": text(content)})
        os.replace(self.root.parent / "saved", self.root / path)

    def clashes(self):
        disk = self.disk()
        with pytest.raises(Clash) as clash:
            self.transact()
        assert self.disk() == disk and not self.recover()
        return clash.value.paths

    def killed(self, method, at):
        """Whether a child that calls `method` met its SIGKILL, due before its effect number `at`."""
        if not (child := os.fork()):
            try:
                self.trees = open_trees(self.trees.store.folder)
                before_effect(pytest.MonkeyPatch(), at, lambda: os.kill(os.getpid(), signal.SIGKILL))
                getattr(self, method)()
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)


def before_effect(monkeypatch, at, action):
    """Call `action` just before the change to the disk with this number. The list returned shows if it came."""
    count, fired = itertools.count(), []

    def hooked(call):
        def hook(*arguments, **options):
            if next(count) == at:
                fired.append(True)
                action()
            return call(*arguments, **options)

        return hook

    for module, name in [*((os, name) for name in EFFECTS), (renames, "_atomically")]:
        monkeypatch.setattr(module, name, hooked(getattr(module, name)))
    return fired


@pytest.fixture(params=["exchange", "plain renames"])
def either_rename(request, monkeypatch):
    if request.param != "exchange":
        monkeypatch.setattr(renames, "_system_call", lambda: None)


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


@settings(max_examples=60)
@given(old=models(), new=models())
def test_any_tree_becomes_any_other_and_back(tmp_path_factory, old, new):
    case = Case(tmp_path_factory.mktemp("case"), old, new)
    case.transact()
    assert case.disk() == new and case.recover() and case.recover()
    transact(case.root, case.trees, case.after, case.before, case.journal.with_name("undo"))
    assert case.disk() == old


def test_a_kill_at_any_step_leaves_all_old_or_all_new(case, either_rename):
    outcomes = set()
    for at in itertools.count():
        case.reset()
        if not case.killed("transact", at):
            break
        outcomes.add(done := case.recover())
        assert case.disk() == (case.new if done else case.old), at
        assert case.recover() == done
    assert outcomes == {False, True}


def last_moment(case):
    """The last step at which a kill still undoes everything."""
    at = 0
    while case.killed("transact", at + 1) and not case.recover():
        at += 1
    return at


@pytest.mark.parametrize("cleaned", [False, True], ids=["as left", "staging deleted"])
def test_recovery_itself_can_be_killed_at_any_step(case, either_rename, cleaned):
    moment = last_moment(case)
    for at in itertools.count():
        case.reset()
        case.killed("transact", moment)
        assert case.new.items() <= case.disk().items()
        for staging in case.root.glob(".mea-*") if cleaned else ():
            remove(staging)
        killed = case.killed("recover", at)
        assert not case.recover() and case.disk() == case.old, at
        if not killed:
            break


def test_edits_made_after_a_kill_are_kept(case):
    for at in itertools.count():
        case.reset()
        if not case.killed("transact", at):
            break
        case.save("edit")
        (case.root / "link").unlink()
        mine = {"edit": text("mine")}
        if (case.root / "made").is_dir():
            case.save("made/mine")
            mine |= {"made": None, "made/mine": text("mine")}
        expected = (case.new if case.recover() else case.old) | mine
        assert case.disk() == {path: content for path, content in expected.items() if path != "link"}, at


@pytest.mark.parametrize("path", ["edit", "added", "removed"])
def test_a_save_at_any_instant_is_kept(tmp_path, either_rename, path):
    case = Case(tmp_path, {"edit": text("old"), "removed": text("old")}, {"edit": text("new"), "added": text("new")})
    for at in itertools.count():
        case.reset()
        with pytest.MonkeyPatch.context() as patch:
            fired = before_effect(patch, at, lambda: case.save(path))
            try:
                case.transact()
                expected = case.new
            except Clash as clash:
                assert clash.paths == [path]
                expected = case.old
        if not fired:
            break
        disk = case.disk()
        assert disk.pop("edit.mea-kept-1", text("old")) == text("old")
        assert disk == expected | {path: text("mine")}, at


def test_a_write_through_a_file_that_was_open_is_kept(case, monkeypatch):
    exchange = renames.exchange

    def write_late(spare, place):
        if place.name == "link" and not file.closed:
            file.write(" and mine")
            file.close()
        exchange(spare, place)

    monkeypatch.setattr(renames, "exchange", write_late)
    with (case.root / "edit").open("a") as file, pytest.raises(Clash, match="edit"):
        case.transact()
    assert case.disk() == case.old | {"edit": text("old and mine")}


def test_an_error_at_any_step_leaves_all_old_or_all_new(case):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    for at in itertools.count():
        case.reset()
        with pytest.MonkeyPatch.context() as patch:
            fired = before_effect(patch, at, fail)
            try:
                case.transact()
                done = True
            except OSError as error:
                assert error.filename.startswith(str(case.root)) and case.disk() == case.old
                done = False
        assert case.recover() == done and case.disk() == (case.new if done else case.old), at
        if not fired:
            break


def in_small_mounts(folder):
    """Runs in a mount namespace: the project on a small file system of its own, with a bind mount in it."""
    case = Case(Path(folder), OLD | {"bound/f": text("old")}, NEW | {"bound/f": text("x" * 2 * LARGE)})
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", case.root], check=True)
    lay_out(case.root, case.old)
    subprocess.run(["mount", "--bind", case.root / "bound", case.root / "bound"], check=True)
    with pytest.raises(OSError, match=r"No space left on device.*bound/f"):
        case.transact()
    assert case.disk() == case.old and not case.recover()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "remount,size=9m", "tmpfs", case.root], check=True)
    case.transact()
    assert case.disk() == case.new


def test_a_really_full_disk_and_mounts_inside_the_project(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    here = Path(__file__).parent
    snippet = "import sys, test_transaction; test_transaction.in_small_mounts(sys.argv[1])"
    command = ["unshare", "-m" if IS_ROOT else "-Urm", sys.executable, "-c", snippet, tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{here}:{here.parents[1]}"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_every_path_at_fault_is_named(case):
    lay_out(case.root, {"edit": text("OLD"), "made/f": text("hidden"), "to_file/.env": text("secret")})
    (case.root / "gone/f").chmod(0o600)
    assert case.clashes() == ["edit", "gone/f", "made/f", "to_file/.env"]


@pytest.mark.parametrize("folder", ["gone", "made"])
def test_nothing_is_written_through_a_link(case, tmp_path, folder):
    lay_out(tmp_path / "outside", {"f": text("old")})
    remove(case.root / folder)
    (case.root / folder).symlink_to(tmp_path / "outside")
    assert case.clashes() == [folder]
    assert on_disk(tmp_path / "outside") == {"f": text("old")}


def test_nothing_is_written_in_git_or_above_the_root(tmp_path):
    case = Case(tmp_path, {}, {".git/config": text(""), "../out": text("")})
    (case.root / ".git").mkdir()
    assert case.clashes() == ["..", ".git"]


def test_hidden_files_keep_their_folder_and_caches_do_not(case):
    hidden = {"gone": None, "gone/.env": text("secret"), "made/other": text("hidden")}
    lay_out(case.root, hidden | {"to_file/__pycache__/f.pyc": text("")})
    case.transact()
    assert case.disk() == case.new | hidden


def test_waiting_files_are_out_of_reach(case, monkeypatch):
    modes, exchange = [], renames.exchange
    monkeypatch.setattr(renames, "exchange", lambda a, b: (modes.append(os.fstat(a.folder).st_mode), exchange(a, b)))
    case.transact()
    assert {mode & 0o777 for mode in modes} == {0o700}


def test_ownership_is_kept(case):
    owner = (4242, 4243) if IS_ROOT else (os.getuid(), os.getgid())
    for path in [".", *case.old]:
        os.lchown(case.root / path, *owner)
    case.transact()
    assert {(case.root / path).lstat()[4:6] for path in case.new} == {owner}
