"""Comparing the user's folder with a stored tree, and listing the renames that turn it into another."""

import errno
import os
import stat
from typing import NamedTuple

from ...sandbox.store import EMPTY, Entry, file_id, file_mode, object_id
from ...sandbox.trees import FOLDER, Trees
from .ignore import DISPOSABLE
from .renames import Place, same_mount

STAGING = ".mea-apply-"
"""How the name of a transaction's private folder starts."""

UNKNOWN = Entry(0, "")
"""Something that is in no tree: a folder with files in it, a socket, a file that can't be read."""

MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""What opening a path gives when it is gone, or has become something else."""


class Clash(Exception):
    """The user's folder is not as expected at `paths`. Nothing was changed."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(paths)
        self.paths = paths

    def __str__(self) -> str:
        return "changed meanwhile, or in the way: " + ", ".join(self.paths)


class Step(NamedTuple):
    """One rename. A file that becomes a folder, or the reverse, takes two: one removes and one adds."""

    path: str
    old: Entry | None
    new: Entry | None
    home: str
    """The topmost folder on the same mount, which holds the staging folder."""
    owner: tuple[int, int]
    """The user and group for `new`; -1 leaves either as created."""
    optional: bool = False
    """The removal of a folder that may stay if it holds files that mea didn't see."""


def look(place: Place) -> Entry | None:
    """What is at `place`, as a tree would record it. `FOLDER` is a folder with nothing but caches in it."""
    try:
        st = os.lstat(place.name, dir_fd=place.folder)
        if stat.S_ISLNK(st.st_mode):
            target = os.readlink(place.name, dir_fd=place.folder)
            return Entry(stat.S_IFLNK, object_id(b"blob", os.fsencode(target)))
        if stat.S_ISDIR(st.st_mode):
            return FOLDER if DISPOSABLE.issuperset(_names(place)) else UNKNOWN
        return _hashed(place, st) if stat.S_ISREG(st.st_mode) else UNKNOWN
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno in (*MOVED, errno.EACCES, errno.EINVAL, errno.EISDIR):
            return UNKNOWN
        raise


def _hashed(place: Place, st: os.stat_result) -> Entry:
    descriptor = place.open(os.O_RDONLY)
    try:
        return Entry(file_mode(st.st_mode), file_id(descriptor, st.st_size))
    finally:
        os.close(descriptor)


def _names(place: Place) -> list[str]:
    descriptor = place.open_folder()
    try:
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


class _Parent(NamedTuple):
    descriptor: int | None
    """None for a folder that is yet to be made."""
    prefix: str
    home: str
    owner: tuple[int, int]


def _parent(descriptor: int, prefix: str, home: str) -> _Parent:
    st = os.fstat(descriptor)
    is_root = os.geteuid() == 0
    owner = (st.st_uid if is_root else -1, st.st_gid if is_root or st.st_mode & stat.S_ISGID else -1)
    return _Parent(descriptor, prefix, home, owner)


def plan(root: int, trees: Trees, before: str, after: str) -> list[Step]:
    """The steps from `before` to `after` in the open folder `root`. Raises `Clash` with every path at fault."""
    planner = _Planner(trees)
    planner.folder(_parent(root, "", ""), before, after)
    if planner.clashes:
        raise Clash(sorted(set(planner.clashes)))
    return planner.steps


class _Planner:
    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self.steps: list[Step] = []
        self.clashes: list[str] = []

    def folder(self, parent: _Parent, before: str, after: str, *, must_go: bool = False) -> None:
        for name, old, new in self._trees.differing(before, after):
            place = None if parent.descriptor is None else Place(parent.descriptor, name)
            st = place.lstat() if place else None
            if name.lower() in (".", "..", ".git") or name.startswith(STAGING) or "/" in name:
                self.clashes.append(parent.prefix + name)
            elif place and st and stat.S_ISDIR(st.st_mode) and (first := old or new) and first.is_folder:
                self._existing_folder(parent, place, old, new, must_go)
            elif (old and old.is_folder) or (look(place) if place and old else st) != old:
                self.clashes.append(parent.prefix + name)
            elif old and st and new and not new.is_folder:
                owner = (st.st_uid if os.geteuid() == 0 else -1, st.st_gid)
                self.steps.append(Step(parent.prefix + name, old, new, parent.home, owner))
            else:
                if old:
                    self.steps.append(Step(parent.prefix + name, old, None, parent.home, parent.owner))
                if new:
                    self._add(parent, name, new)

    def _add(self, parent: _Parent, name: str, new: Entry) -> None:
        path = parent.prefix + name
        self.steps.append(Step(path, None, FOLDER if new.is_folder else new, parent.home, parent.owner))
        if new.is_folder:
            self.folder(parent._replace(descriptor=None, prefix=f"{path}/"), EMPTY, new.id)

    def _existing_folder(
        self, parent: _Parent, place: Place, old: Entry | None, new: Entry | None, must_go: bool
    ) -> None:
        """A folder that is new to the tree may be on disk already, hidden because it is ignored."""
        path = parent.prefix + place.name
        stays = new is not None and new.is_folder
        must_go = must_go or (new is not None and not stays)
        before = old.id if old else EMPTY
        descriptor = place.open_folder()
        try:
            if must_go:
                unseen = set(os.listdir(descriptor)) - self._trees.listing(before).keys() - DISPOSABLE
                self.clashes += [f"{path}/{name}" for name in unseen]
            own_mount = not same_mount(place.folder, descriptor)
            inner = _parent(descriptor, f"{path}/", path if own_mount else parent.home)
            self.folder(inner, before, new.id if new and stays else EMPTY, must_go=must_go)
        finally:
            os.close(descriptor)
        if own_mount and must_go:
            self.clashes.append(path)
        elif not stays and not own_mount:
            self.steps.append(Step(path, FOLDER, None, parent.home, parent.owner, optional=not must_go))
            if new:
                self._add(parent, place.name, new)
