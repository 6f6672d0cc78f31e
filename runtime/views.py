"""What each contract may see of a tree, and what it may change."""

import functools
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..sandbox.snapshots import Capture, View
from ..sandbox.store import EMPTY, Entry
from ..sandbox.trees import FOLDER, Change, ShapeError, Trees, removed_files
from ..scheduler.paths import PathSet, literal_start
from .events import Survey
from .folder.ignore import IgnoreRules, is_cache
from .plans.models import Contract, Plan
from .selection import outright, select, whole_folders
from .wording import some

DROPPED_LIMIT = 200
"""How many dropped paths an attempt lists."""

_KEEPERS = (".gitkeep", ".keep", ".gitignore", "README.md")
"""Files that keep a folder of ignored ones in git."""


class WriteSetError(Exception):
    """The Executor changed a path that its contract does not allow."""


@dataclass(frozen=True, slots=True)
class Scope:
    """A contract's paths. The default is a guard's: it sees the whole tree."""

    writable: PathSet = PathSet(())  # noqa: RUF009
    declared: PathSet = PathSet(())  # noqa: RUF009
    hermetic: bool = False
    private: str = EMPTY
    """The ignored files that it alone sees, as a tree."""
    mounts: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Branch:
    tree: str
    changed: list[str]
    dropped: list[str]
    diff: str
    """A digest of the change, to tell when an attempt repeats an earlier one."""


class Views:
    def __init__(self, trees: Trees, project: str, start: str, survey: Survey, plan: Plan) -> None:
        self.rules = IgnoreRules.from_json(survey.rules)
        self._trees, self._project, self._start, self._private = trees, project, start, survey.private
        self._built, self._protect = frozenset(survey.built), PathSet(plan.protect)
        self._named, self._hidden, self._planned = PathSet(survey.outputs), survey.hidden, plan.demands
        self._dependencies = {path: os.path.realpath(f"{project}/{path}") for path in survey.dependencies}
        self._inputs, self._outputs = (plan.setup.inputs, plan.setup.outputs) if plan.setup else ((), ())
        self._mount_points = trees.edit(EMPTY, dict.fromkeys(self._outputs, FOLDER)) if self._outputs else EMPTY
        self._visible = functools.lru_cache(1024)(self._visible_tree)

    def scope(self, contract: Contract) -> Scope:
        writable = PathSet((*contract.writes, *contract.shared))
        declared = PathSet((*writable.patterns, *contract.reads)) if contract.reads else writable
        if contract.hermetic and self._inputs:
            # What the setup built is part of what it sees, so its evidence must not outlive a change of these.
            declared = PathSet((*declared.patterns, *self._inputs))
        private = EMPTY
        if self._private != EMPTY:
            named = outright(self._trees, self._start, self.rules, contract.reads)
            private = select(self._trees, self._private, named)
        mounts = []
        for path in host_paths(contract, self._project):
            inner = path.removeprefix(self._project + "/")
            if inner != path:
                if (held := self._trees.entry(self._start, inner)) and not self._is_for_ignored(inner, held, declared):
                    continue  # The snapshot has it, and the live folder must not cover that.
                point = FOLDER if os.path.isdir(path) else Entry(0o100644, self._trees.store.put(b""))
                private = self._trees.edit(private, {inner: point})
            mounts.append(path)
        return Scope(writable, declared, contract.hermetic, private, tuple(mounts))

    def _is_for_ignored(self, path: str, held: Entry, declared: PathSet) -> bool:
        """Whether it is a folder that is there for its ignored files, with no work of the run's to be hidden in it."""
        inside = f"{path}/"
        if not held.is_folder or path in self._dependencies or self._named.reaches(path):
            return False
        if not all(entry.is_folder or name.endswith(_KEEPERS) for name, entry in self._trees.walk(held.id)):
            return False
        if any(f"{start}/".startswith(inside) for start in (*map(literal_start, declared.patterns), *self._written)):
            return False
        return self.rules.ignores_all_in(inside) or any(hidden.startswith(inside) for hidden in self._hidden)

    @functools.cached_property
    def _written(self) -> set[str]:
        return {literal_start(pattern) for one in self._planned for pattern in (*one.writes, *one.shared)}

    def _visible_tree(self, scope: Scope, tree: str) -> str:
        trees = self._trees
        added: dict[str, Entry | None] = {}
        if scope.hermetic:
            tree = select(trees, tree, scope.declared)
            parents = {path: path.rpartition("/")[0] for path in self._dependencies}
            added = {path: FOLDER for path, parent in parents.items() if not parent or trees.entry(tree, parent)}
        added.update(self._absent(tree, scope.private))
        tree = trees.edit(tree, added) if added else tree
        return trees.edit(tree, dict(self._absent(tree, self._mount_points))) if self._outputs else tree

    def _absent(self, tree: str, extra: str, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """The parts of `extra` that fit beside what the tree holds."""
        for name, entry in self._trees.listing(extra).items():
            held = self._trees.child(tree, name)
            if held is None:
                yield prefix + name, entry
            elif held.is_folder and entry.is_folder:
                yield from self._absent(held.id, entry.id, f"{prefix}{name}/")

    def for_check(self, scope: Scope, tree: str, *, scratch: bool) -> View:
        return View(self._visible(scope, tree), scratch, (), scope.hermetic, self._dependencies)

    def for_executor(self, scope: Scope, tree: str) -> View:
        visible = self._visible(scope, tree)
        # Only those can be renamed within the write set.
        movable = tuple(whole_folders(self._trees, visible, scope.writable))
        return View(visible, True, movable, scope.hermetic, self._dependencies)

    def branch(self, scope: Scope, base: str, view: View, capture: Capture) -> Branch:
        """The Executor's change, laid on the tree that it started from. Raises `WriteSetError`."""
        changes = list(self._trees.diff(view.tree, capture.tree))
        ignored = {change.path for change in changes if self._is_ignored(scope, base, change)}
        ignored |= self._strays(scope, changes, ignored)
        kept = [change for change in changes if change.path not in ignored and _counts(scope, change)]
        paths = [change.path for change in kept if not change.is_folder]
        if protected := [path for path in paths if self._protect.covers(path)]:
            raise WriteSetError(f"changed {some(protected)}, which the plan protects")
        if outside := [path for path in paths if not scope.writable.covers(path)]:
            raise WriteSetError(f"changed {some(outside)}, outside its write set")
        tree = capture.tree
        if base != view.tree or len(kept) != len(changes):
            try:
                tree = self._trees.edit(base, {change.path: change.new for change in kept})
            except ShapeError as error:
                raise WriteSetError(f"replaced {error.path}, which holds files outside its write set") from None
        dropped = {*capture.dropped, *(change.path for change in changes if change.path in ignored)}
        listed = sorted(path for path in dropped if not is_cache(path) and not self._is_output(path))[:DROPPED_LIMIT]
        return Branch(tree, paths, listed, hashlib.sha256(repr(kept).encode()).hexdigest()[:16])

    def _is_ignored(self, scope: Scope, base: str, change: Change) -> bool:
        """Ignored files that were shown to the Executor are still not its to change."""
        if change.path in self._built or self._is_output(change.path):
            return True
        if scope.private == EMPTY:
            return False
        return bool(self._trees.entry(scope.private, change.path)) and not self._trees.entry(base, change.path)

    def _strays(self, scope: Scope, changes: list[Change], ignored: set[str]) -> set[str]:
        """A capture holds files that were moved to ignored paths. Only the project's own stay, and in the write set."""
        gone = removed_files(changes)
        contents, own = {oid for _, oid in gone}, {oid for path, oid in gone if path not in ignored}
        moved = {
            path: new.id
            for path, old, new in changes
            if new
            and not old
            and new.id in contents
            and not self._named.covers(path)
            and self.rules.ignored(path, False)
        }
        strays = {path for path, oid in moved.items() if oid not in own or not scope.writable.covers(path)}
        staying = moved.keys() - strays
        made = {change.path for change in changes if change.is_folder and change.new} if strays else set()
        return strays | {path for path in (_above(strays) - _above(staying)) & made if self.rules.ignored(path, True)}

    def _is_output(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{output}/") for output in self._outputs)

    def tampered(self, view: View, capture: Capture) -> list[str]:
        """The files of the audited tree that a check on a throwaway view changed. Ignored inputs may be rebuilt."""
        changes = self._trees.diff(view.tree, capture.tree)
        paths = (change.path for change in changes if not change.is_folder and change.path not in self._built)
        return [path for path in paths if not self._trees.entry(self._private, path)]


def host_paths(contract: Contract, project: str) -> list[str]:
    return sorted(os.path.normpath(os.path.join(project, path)) for path in contract.mounts)


def _above(paths: Iterable[str]) -> set[str]:
    return {str(folder) for path in paths for folder in PurePosixPath(path).parents}


def _counts(scope: Scope, change: Change) -> bool:
    """Outside the write set, what tools do in passing is neither kept nor held against the Executor."""
    if scope.writable.covers(change.path):
        return True
    old, new = change.old, change.new
    if change.is_folder:
        # A folder that a command emptied and removed goes too, unless it was empty before.
        return new is None and scope.writable.reaches(change.path)
    # git and editors write a file back with default permissions.
    return not (old and new and old.id == new.id and not (old.mode ^ new.mode) & (stat.S_IXUSR | 0o170000))
