"""Importing the user's folder. Nothing here writes to it."""

import contextlib
import itertools
import os
import re
import stat
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ...sandbox.store import EMPTY, Entry
from ...sandbox.trees import Trees
from ...scheduler.paths import PathSet, escape, literal_start
from ..errors import MeaError
from ..selection import outright
from . import git
from .ignore import CACHES, DEPENDENCIES, WITHOUT_GIT, IgnoreRules
from .statcache import Stamp, StatCache, is_storable
from .steps import STAGING

MAX_DEPTH = 200

_NEVER_IMPORTED = CACHES | {".git"}
_BUILT_FILE = re.compile(r".+\.(so(\.\d+)*|pyd|dylib|node|egg-info)|_?_?version(__)?\.py")
_BUILT_FOLDER = re.compile(r".+\.(egg|dist)-info")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_DEPENDENCIES_IF_IGNORED = ("/vendor", "/vendor/bundle", "/Pods")

_Stamps = dict[str, Stamp]


@dataclass(frozen=True)
class Scan:
    tree: str
    """The working bytes, with built code, existing outputs, and an empty folder for each dependency."""
    built: frozenset[str]
    """The ignored files in `tree` that no `writes` pattern names outright."""
    private: str
    """A tree of the other ignored files that a `reads` pattern names outright."""
    outputs: tuple[str, ...]
    """The `writes` patterns that name an ignored path outright."""
    dependencies: tuple[str, ...]
    hidden: tuple[str, ...]
    """The topmost ignored paths that `tree` lacks, wholly or in part."""
    rules: IgnoreRules


class Project:
    """`state` is this project's folder in mea's state. `skip` is a folder never imported, such as mea's home."""

    def __init__(self, root: Path, trees: Trees, state: Path, skip: Path | None = None) -> None:
        self.root = root.resolve()
        self._trees = trees
        self._cache = StatCache(state / "stat-cache", trees)
        self._lock = threading.Lock()
        self.on_folder: Callable[[str, str], None] | None = None
        """Told of each folder that is not ignored, and its tree, after those below it."""
        own = (folder.resolve() for folder in (skip, state, trees.store.folder) if folder)
        self._skipped = [str(folder.relative_to(self.root)) for folder in own if self.root in folder.parents]

    def scan(self, writes: Iterable[str] = (), reads: Iterable[str] = (), skip: Iterable[str] = ()) -> Scan:
        """Folders in `skip`, and links in their place, are left out as if they were not there."""
        if not self.root.is_dir():
            raise MeaError(f"The project {self.root} is not a folder. Name the project's folder with -C.")
        with self._lock:
            try:
                self._cache.begin()
                walk = _Walk(self.root, self._trees, self._cache, [*self._skipped, *skip], self.on_folder)
                scan = walk.scan(writes, reads)
                self._cache.save()
            except PermissionError as error:
                raise MeaError(
                    f"Can't read {error.filename}: {error.strerror}. Make it readable, or add it to .gitignore."
                ) from error
            except OSError as error:
                raise MeaError(f"Can't import {error.filename or self.root}: {error.strerror}.") from error
        return scan


class _Walk:
    """One scan. A `folder` is relative to the root and ends in `/`, or is ''."""

    def __init__(
        self,
        root: Path,
        trees: Trees,
        cache: StatCache,
        skipped: list[str],
        on_folder: Callable[[str, str], None] | None,
    ) -> None:
        self._root = root
        self._base = os.path.join(root, "")
        self._trees = trees
        self._cache = cache
        self._skipped = skipped
        self._on_folder = on_folder
        self._rules = IgnoreRules()
        self._dependencies: dict[str, Stamp] = {}
        self._left_out: dict[str, _Stamps] = {}
        self._listed: dict[str, tuple[_Stamps, _Stamps, bool]] = {}
        """Folders of the last scan, read while git was at work."""

    def scan(self, writes: Iterable[str], reads: Iterable[str]) -> Scan:
        """First what is not ignored, which also finds the rules; then the ignored paths that are wanted after all."""
        tree = self._visible("", self._start())
        self._rules.folders.extend([*self._skipped, *self._dependencies])
        outputs, inputs = (outright(self._trees, tree, self._rules, patterns) for patterns in (writes, reads))
        self._claim_dependencies(outputs)
        code = PathSet(escape(path) for path, mode in self._left_out_paths() if self._is_built(path, mode))
        shown = PathSet(outputs.patterns + code.patterns)
        extra = self._ignored("shown", shown, PathSet())
        built = self._trees.walk(self._trees.edit(EMPTY, extra))
        return Scan(
            tree=self._trees.edit(tree, extra) if extra else tree,
            built=frozenset(path for path, entry in built if not entry.is_folder and not outputs.covers(path)),
            private=self._trees.edit(EMPTY, self._ignored("private", inputs, shown)),
            outputs=outputs.patterns,
            dependencies=tuple(sorted(self._dependencies)),
            hidden=tuple(sorted(path for path, mode in self._left_out_paths() if not _holds(shown, path, mode))),
            rules=self._rules,
        )

    def _start(self) -> git.Listing | None:
        """Gather the rules from above the root. No listing means that the rules alone decide."""
        repository = git.enclosing(self._root)
        if repository is None:
            self._rules.add("", WITHOUT_GIT)
            return None
        names = self._root.relative_to(repository.top).parts
        above = ["".join(f"{name}/" for name in names[:depth]) for depth in range(len(names) + 1)]
        self._rules = rules = IgnoreRules(prefix=above.pop(), fold_case=repository.fold_case)
        with ThreadPoolExecutor(1) as meanwhile:
            asking = meanwhile.submit(repository.listing, self._root, "")
            for folder in itertools.takewhile(lambda _: not asking.done(), self._cache.folders()):
                with contextlib.suppress(OSError):  # It may be ignored by now.
                    self._listed[folder] = self._list(folder)
        listing = asking.result()
        for text in repository.excludes():
            rules.add("", text)
        for folder in above:
            rules.add(folder, git.read_text(repository.top / folder / ".gitignore", follow_links=False))
        if not listing and above and rules.ignores_all_in(""):
            # The repository wants nothing of this folder, which makes it a project without git.
            rules.drop_blanket_rules()
            listing = None
        if listing is None:
            rules.texts[""] = WITHOUT_GIT + rules.texts.get("", "")
        return listing

    def _nested(self, folder: str) -> git.Listing | None:
        """Gather the rules of a submodule or nested repository, or of a folder that git doesn't look into."""
        if not git.is_repository(self._root / folder):
            return None
        repository = git.Repository(self._root / folder)
        listing = repository.listing(repository.top, folder)
        if listing is not None:
            self._rules.repositories.append(self._rules.prefix + folder)
        for text in repository.excludes():
            self._rules.add(self._rules.prefix + folder, text)
        return listing

    def _visible(self, folder: str, listing: git.Listing | None) -> str:
        files, folders, has_git = self._listed.pop(folder, None) or self._list(folder)
        if has_git and folder and listing is None:
            listing = self._nested(folder)
        if ".gitignore" in files:
            text = git.read_text(self._root / folder / ".gitignore", follow_links=False)
            self._rules.add(self._rules.prefix + folder, text)
        subtrees = self._linked_dependencies(folder, files, listing)
        if listing is None:
            shown = {name for name in files if not self._rules.ignored(folder + name, False)}
        else:
            shown = listing.shown(folder, [*files, *folders])
        left_out = {name: files.pop(name) for name in files.keys() - shown}
        for name, stamp in folders.items():
            path = folder + name
            if name in shown:
                subtrees[name] = self._visible(f"{path}/", listing if listing and listing.looked_into(path) else None)
            elif self._is_dependency(path):
                subtrees[name], self._dependencies[path] = EMPTY, stamp
            elif self._rules.ignored(path, True):
                left_out[name] = stamp
            else:
                subtrees[name] = self._visible(f"{path}/", listing)
        if left_out:
            self._left_out[folder] = left_out
        tree = self._cache.tree(folder, self._base + folder, files, subtrees)
        if self._on_folder:
            self._on_folder(folder, tree)
        return tree

    def _list(self, folder: str) -> tuple[_Stamps, _Stamps, bool]:
        """The files and links in `folder`, its subfolders, and whether it has a .git. One that is gone is empty."""
        if folder.count("/") > MAX_DEPTH:
            raise MeaError(f"{self._base}{folder[:80]}... is over {MAX_DEPTH} folders deep. Add it to .gitignore.")
        files: _Stamps = {}
        folders: _Stamps = {}
        try:
            descriptor = os.open(self._base + folder[:-1], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            return files, folders, False
        try:
            names = os.listdir(descriptor)
            for name in names:
                if name in _NEVER_IMPORTED or name.startswith(STAGING):
                    continue
                try:
                    st = os.lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                # Spelt out, since this loop is most of a warm scan.
                stamp = (mode := st.st_mode, st.st_size, st.st_mtime_ns, st.st_ctime_ns, st.st_ino)
                if stat.S_ISREG(mode) or (is_storable(mode) and folder + name not in self._skipped):
                    files[name] = stamp
                elif stat.S_ISDIR(mode) and folder + name not in self._skipped:
                    folders[name] = stamp
        except OSError as error:
            error.filename = self._base + folder
            raise
        finally:
            os.close(descriptor)
        return files, folders, ".git" in names

    def _is_dependency(self, path: str) -> bool:
        """For a folder in which git shows nothing."""
        if path.rpartition("/")[2] in DEPENDENCIES:
            return True
        if any(os.access(f"{self._base}{path}/{mark}", os.F_OK) for mark in _ENVIRONMENT_MARKS):
            return True
        return f"/{path}".endswith(_DEPENDENCIES_IF_IGNORED) and self._rules.ignored(path, True)

    def _linked_dependencies(self, folder: str, files: _Stamps, listing: git.Listing | None) -> dict[str, str]:
        """Turn links to dependency folders into mount points. Git shows such a link despite the rule `.venv/`."""
        found = {}
        for name in [name for name, stamp in files.items() if stat.S_ISLNK(stamp[0])]:
            path = folder + name
            if not os.path.isdir(self._base + path) or not self._is_dependency(path):
                continue
            if listing is None or name not in listing.shown(folder, [name]) or listing.untracked(path):
                found[name], self._dependencies[path] = EMPTY, files.pop(name)
        return found

    def _claim_dependencies(self, outputs: PathSet) -> None:
        """A dependency folder that a contract writes is imported whole: a mount would hide what it wrote."""
        starts = [f"{literal_start(pattern)}/" for pattern in outputs.patterns]
        for path, stamp in list(self._dependencies.items()):
            if stat.S_ISDIR(stamp[0]) and any(start.startswith(f"{path}/") for start in starts):
                cut = path.rfind("/") + 1
                self._left_out.setdefault(path[:cut], {})[path[cut:]] = self._dependencies.pop(path)

    def _left_out_paths(self) -> list[tuple[str, int]]:
        return [(folder + name, stamp[0]) for folder, found in self._left_out.items() for name, stamp in found.items()]

    def _is_built(self, path: str, mode: int) -> bool:
        name = path.rpartition("/")[2]
        if stat.S_ISDIR(mode):
            return bool(_BUILT_FOLDER.fullmatch(name)) or path in self._rules.folders
        return bool(_BUILT_FILE.fullmatch(name))

    def _ignored(self, key: str, wanted: PathSet, unwanted: PathSet) -> dict[str, Entry]:
        """The left-out paths that are wanted, as edits."""
        edits = {}
        for folder, found in self._left_out.items() if wanted else ():
            tree = self._gather(key, folder, found, wanted, unwanted)
            edits |= {folder + name: entry for name, entry in self._trees.listing(tree).items()}
        return edits

    def _gather(self, key: str, folder: str, found: _Stamps, wanted: PathSet, unwanted: PathSet) -> str:
        def takes(path: str) -> bool:
            return wanted.covers(path) and not unwanted.covers(path)

        takes_all = wanted.covers_all(folder[:-1]) and not unwanted.reaches(folder[:-1])
        files: _Stamps = {}
        subtrees = {}
        for name, stamp in found.items():
            path = folder + name
            if not stat.S_ISDIR(stamp[0]):
                if takes_all or takes(path):
                    files[name] = stamp
            elif wanted.reaches(path) and not unwanted.covers_all(path):
                inner_files, inner_folders, _ = self._list(f"{path}/")
                tree = self._gather(key, f"{path}/", inner_files | inner_folders, wanted, unwanted)
                if tree != EMPTY or takes(path):
                    subtrees[name] = tree
        return self._cache.tree(f"{key}\0{folder}", self._base + folder, files, subtrees)


def _holds(paths: PathSet, path: str, mode: int) -> bool:
    return paths.covers_all(path) if stat.S_ISDIR(mode) else paths.covers(path)
