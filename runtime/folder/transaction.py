"""Changing the user's folder, all or nothing.

New files are written to a staging folder inside the project. Each then changes places with the old file, which is
compared once it is out of the user's reach, so a save can't slip in between comparing and swapping. Until the journal
says DONE, the same renames in reverse bring the old state back, and the files themselves show which were made.
"""

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ...sandbox.files import fsync
from ...sandbox.store import Entry
from ...sandbox.trees import FOLDER, Trees
from ..errors import MeaError
from . import renames
from .renames import Place
from .staging import Folders, stage
from .steps import MOVED, Clash, Step, look, plan

__all__ = ["Clash", "recover", "transact"]

# The journal's first byte. It is overwritten in place, which needs no space on a full disk.
_UNTOUCHED = b"U"  # The user's files are as they were, and the staging folders hold nothing of value.
_SWAPPING = b"S"
_RESTORING = b"R"  # Rolling back after someone deleted a staging folder: the old files come from the store.
_DONE = b"D"
_FORMAT = 1


def transact(root: Path, trees: Trees, before: str, after: str, journal: Path) -> None:
    """Make the changes from `before` to `after` in `root`. Raises `Clash` or `OSError` with the folder as it was.

    What is displaced stays in the store as `before`. The file `journal` remains if and only if the changes were made,
    or `recover` has yet to be called.
    """
    token = os.urandom(8).hex()
    with _naming(root), contextlib.closing(Folders(root, token)) as folders:
        steps = plan(folders.root, trees, before, after)
        trees.store.sync()
        transaction = _Transaction(root, trees, folders, steps, journal)
        journal.parent.mkdir(parents=True, exist_ok=True)
        journal.touch(0o600, exist_ok=False)
        try:
            transaction.begin(token)
            transaction.stage()
            transaction.swap()
        except BaseException as error:
            if not recover(root, trees, journal) or not isinstance(error, Exception):
                raise
        else:
            transaction.clear()


def recover(root: Path, trees: Trees, journal: Path) -> bool:
    """Finish or undo a transaction that was cut short. True if its changes are made, False if none is."""
    try:
        data = journal.read_bytes()
    except FileNotFoundError:
        return False
    state = data[:1]
    try:
        record = json.loads(data[1:])
    except ValueError:
        if state in (_SWAPPING, _RESTORING, _DONE):
            raise MeaError(f"The journal {journal} is damaged. Compare {root} with `mea diff` by hand.") from None
        journal.unlink()  # Cut short while it was written, before anything else was.
        return False
    if record["format"] > _FORMAT:
        raise MeaError(f"The journal {journal} was written by a later mea. Upgrade mea to finish what it began.")
    steps = [
        Step(path, old and Entry(*old), new and Entry(*new), home, (user, group), optional)
        for path, old, new, home, (user, group), optional in record["steps"]
    ]
    try:
        with contextlib.closing(Folders(root, record["token"])) as folders:
            transaction = _Transaction(root, trees, folders, steps, journal)
            if state == _DONE:
                transaction.rescue_late_writes()
                transaction.clear()
            else:
                transaction.roll_back(state)
    except OSError as error:
        raise MeaError(
            f"Can't tidy up after an interrupted apply in {root}: {error.strerror}. Fix that and run mea again."
        ) from error
    return state == _DONE


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put a path that the user knows in place of a name in some open folder."""
    try:
        yield
    except OSError as error:
        if isinstance(error.filename, str) and os.path.isabs(error.filename):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


class _Transaction:
    def __init__(self, root: Path, trees: Trees, folders: Folders, steps: list[Step], journal: Path) -> None:
        self._root = root
        self._store = trees.store
        self._folders = folders
        self._steps = {str(number): step for number, step in enumerate(steps)}
        self._homes = {step.home for step in steps}
        self._journal = journal

    def _mark(self, data: bytes) -> None:
        with self._journal.open("r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _sync(self, files: list[Place] | None = None) -> None:
        """Sync the staging folders, and either the files staged in them or the folders that the steps change."""
        parents = [] if files is not None else [step.path.rpartition("/")[0] for step in self._steps.values()]
        self._folders.sync([*self._homes, *map(self._folders.staging_path, self._homes), *parents], files or ())

    def begin(self, token: str) -> None:
        record = {"format": _FORMAT, "token": token, "steps": list(self._steps.values())}
        self._mark(_UNTOUCHED + json.dumps(record).encode())
        fsync(self._journal.parent)

    def stage(self) -> None:
        for home in self._homes:
            self._folders.make_staging(home)
        files = []
        for name, step in self._steps.items():
            if step.new:
                spare, path = self._folders.spare(step.home, name), self._root / step.path
                with _naming(path):
                    stage(self._store, step.new, step, spare, path if step.old else None)
                if not step.new.is_folder and not step.new.is_link:
                    files.append(spare)
        self._sync(files)
        self._mark(_SWAPPING)

    def swap(self) -> None:
        displaced = []
        for name, step in self._steps.items():
            spare = self._folders.spare(step.home, name)
            with _naming(self._root / step.path):
                if self._swap(step, spare) and step.old:
                    displaced.append((step, spare, _version(spare)))
                    if look(spare) != step.old:
                        raise Clash([step.path])
        self._sync()
        # A program that had a file open writes to it wherever it has gone.
        if written := [step.path for step, spare, version in displaced if _version(spare) != version]:
            raise Clash(written)
        self._mark(_DONE)
        for step, spare, version in displaced:
            if _version(spare) != version:
                self._keep(step, spare)

    def _swap(self, step: Step, spare: Place) -> bool:
        try:
            place = self._folders.place(step.path)
            if step.optional and look(place) != FOLDER:
                return False
            _change_places(spare, place, bool(step.new), bool(step.old))
        except OSError as error:
            if error.errno in (*MOVED, errno.EEXIST, errno.ENOTEMPTY):
                raise Clash([step.path]) from None
            raise
        return True

    def rescue_late_writes(self) -> None:
        present = set(filter(self._folders.has_staging, self._homes))
        for name, step in self._steps.items():
            if step.home in present and look(spare := self._folders.spare(step.home, name)) not in (None, step.old):
                self._keep(step, spare)

    def clear(self) -> None:
        for home in self._homes:
            # The outcome stands either way, and the next `recover` tries again.
            with contextlib.suppress(OSError):
                self._folders.remove_staging(home)

    def roll_back(self, state: bytes) -> None:
        if state != _UNTOUCHED:
            if not all(map(self._folders.has_staging, self._homes)):
                self._mark(state := _RESTORING)
                for home in self._homes:
                    self._folders.make_staging(home)
            for name, step in reversed(self._steps.items()):
                self._put_back(step, self._folders.spare(step.home, name), from_store=state == _RESTORING)
            self._sync()
            self._mark(_UNTOUCHED)
        for home in self._homes:
            self._folders.remove_staging(home)
        self._journal.unlink()

    def _put_back(self, step: Step, spare: Place, *, from_store: bool) -> None:
        """Reverse one step if it was made. Whatever is neither old nor new is the user's, and outranks both."""
        if place := self._reach(step.path):
            renames.repair(spare, place)
            if step.old and not spare.lstat() and (from_store or step.new) and look(place) == step.new:
                self._fetch(step.old, step, spare)
            if (held := look(spare)) != step.new and look(place) == step.new:
                _change_places(spare, place, bool(held), bool(step.new))
            # The user saved just before a swap, in either direction.
            if look(spare) not in (None, step.old, step.new) and (there := look(place)) in (None, step.old):
                _change_places(spare, place, True, bool(there))
        if look(spare) not in (None, step.old, step.new):
            self._keep(step, spare)
        if look(spare.aside) not in (None, step.new):
            self._keep(step, spare.aside)

    def _reach(self, path: str) -> Place | None:
        try:
            return self._folders.place(path)
        except OSError as error:
            if error.errno in MOVED:
                return None
            raise

    def _fetch(self, old: Entry, step: Step, spare: Place) -> None:
        """Under another name first, since a half-written file would pass for the user's."""
        partial = Place(spare.folder, os.urandom(8).hex())
        stage(self._store, old, step, partial, None)
        if not old.is_folder and not old.is_link:
            self._folders.sync((), [partial])
        renames.rename(partial, spare)

    def _keep(self, step: Step, spare: Place) -> None:
        """The user's bytes, whose own name is taken by something as valuable, go beside it."""
        place = self._reach(step.path) or self._folders.place(step.path.rpartition("/")[2])
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                renames.move(spare, Place(place.folder, f"{place.name[:60]}.mea-kept-{number}"))
                break


def _change_places(spare: Place, place: Place, spare_exists: bool, place_exists: bool) -> None:
    if spare_exists and place_exists:
        renames.exchange(spare, place)
    elif spare_exists:
        renames.move(spare, place)
    else:
        renames.rename(place, spare)


def _version(place: Place) -> tuple[int, int, int] | None:
    st = place.lstat()
    return (st.st_size, st.st_mtime_ns, st.st_ctime_ns) if st else None
