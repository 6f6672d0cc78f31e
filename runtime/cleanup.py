"""Reclaiming room in mea's state: scratch, caches, old runs, and the objects that only they needed."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..sandbox import backends
from ..sandbox.files import locked, remove
from ..sandbox.snapshots.scratch import reclaim
from ..sandbox.store import EMPTY, Store
from ..sandbox.trees import Trees
from . import reuse
from .errors import MeaError
from .home import RunFolder, home
from .ledger import erase_logs, read_state
from .state import OPEN, State

_UNOPENED_SECONDS = 86400
"""How long a run's folder may wait for its ledger before it counts as a leftover."""


@dataclass(frozen=True)
class Policy:
    older_than: float
    max_size: int | None = None
    named: Sequence[RunFolder] = ()
    """Only these runs, whatever their age."""
    force: bool = False
    erase_logs: bool = False
    """Keep the runs, and erase their logs."""
    dry_run: bool = False


@dataclass
class Cleanup:
    removed: list[str] = field(default_factory=list)
    erased: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    """Runs that were due, each with why it stays."""
    freed: int = 0
    size: int = 0


def collect(projects: Sequence[Path], policy: Policy) -> Cleanup:
    """`projects` are folders in mea's state."""
    done, before = Cleanup(), _size(projects)
    cutoff = time.time() - policy.older_than
    folders = sorted(
        (RunFolder(path.parent) for project in projects for path in project.glob("runs/*/ledger.db")),
        key=lambda run: run.id,
    )
    for folder in policy.named or [folder for folder in folders if _last_used(folder.ledger) <= cutoff]:
        _take(folder, policy, done)
    if not policy.dry_run:
        backends.reclaim(home())
        for project in projects:
            _tidy(project, cutoff)
    if policy.max_size is not None and not policy.dry_run:
        _shrink(projects, [folder for folder in folders if folder.id not in (*done.removed, *done.kept)], policy, done)
    done.size = _size(projects)
    done.freed = max(0, before - done.size)
    return done


def _shrink(projects: Sequence[Path], folders: list[RunFolder], policy: Policy, done: Cleanup) -> None:
    """Caches go first, then the oldest runs, some at a time since each sweep reads the whole store."""
    step = max(1, len(folders) // 10)
    for batch in ([], *(folders[at : at + step] for at in range(0, len(folders), step))):
        if _size(projects) <= (policy.max_size or 0):
            return
        for folder in batch:
            _take(folder, policy, done)
        for project in {folder.project_state for folder in batch} or projects:
            _tidy(project, time.time())


def why_keep(state: State) -> str | None:
    if state.applying:
        return "it was interrupted while writing to the project"
    if state.head != state.delivered and not (state.branched and state.branched.tree == state.head):
        return "it holds verified work that is not applied"
    if any(record.attempts for record in state.with_status(*OPEN)) or state.open_questions():
        return "it has work under way, and can be resumed"
    return None


def _take(folder: RunFolder, policy: Policy, done: Cleanup) -> None:
    if folder.has_driver():
        done.kept[folder.id] = "it is running"
        return
    with folder.owned():
        if policy.erase_logs:
            if not policy.dry_run:
                erase_logs(folder.ledger)
            done.erased.append(folder.id)
            return
        try:
            why = why_keep(read_state(folder.ledger))
        except MeaError as error:
            why = str(error)
        # The journal of an unfinished transaction is the only way back for the user's folder.
        marker = folder.project_state / "applying"
        if marker.is_symlink() and marker.readlink().parent.name == folder.id:
            done.kept[folder.id] = "it was interrupted while writing to the project; `mea resume` ends that"
        elif why and not policy.force:
            done.kept[folder.id] = f"{why}; --force removes it"
        else:
            if not policy.dry_run:
                folder.ledger.unlink()  # From here on it is no run, however far the rest gets.
                remove(folder.path)
            done.removed.append(folder.id)


def _tidy(project: Path, cutoff: float) -> None:
    """Remove scratch that nobody holds, caches unused since `cutoff`, and objects that no run needs."""
    if (scratch := project / "snapshots" / "scratch").exists():
        with locked(scratch.with_suffix(".lock")):
            reclaim(scratch)
    for path in project.glob("setup/*"):
        if path.is_dir() and _last_used(path) <= cutoff:
            _remove_if_free(path)
    for folder in map(RunFolder, project.glob("runs/*")):
        if (
            not folder.ledger.exists()
            and _last_used(folder.path) < time.time() - _UNOPENED_SECONDS
            and not folder.has_driver()
        ):
            remove(folder.path)
    with contextlib.closing(Store(project)) as store, contextlib.suppress(MeaError):
        if store.claim():
            # A ledger that can't be read may need any object, so its error leaves them all.
            roots = {tree for ledger in project.glob("runs/*/ledger.db") for tree in _trees(read_state(ledger))}
            keep = Trees(store).reachable(roots)
            for base in project.glob("snapshots/bases/*/"):
                if not _is_within(base, keep) or _last_used(base / "state") <= cutoff:
                    remove(base)
            remove(project / "gateway")
            if not roots:
                remove(project / "stat-cache")
                remove(project / reuse.FILE)
            store.sweep(keep)


def _trees(state: State) -> Iterator[str]:
    yield from (state.opened.tree, state.opened.survey.private, state.start, state.survey.private, state.delivered)
    yield from (landing.tree for landing in state.landings)
    for transaction in filter(None, (*state.applies, state.applying)):
        yield from (transaction.before, transaction.tree)
    for record in state.contracts.values():
        for attempt in record.attempts:
            yield from filter(
                None,
                (attempt.base, attempt.branch, *(attempt.captured or ()), attempt.failure and attempt.failure.tree),
            )


def _is_within(base: Path, keep: set[str]) -> bool:
    """A base moves by difference, for which the trees that it holds must still be stored."""
    try:
        state = json.loads((base / "state").read_bytes())
    except (OSError, ValueError):
        return False
    return {state["files"], state["objects"]} <= keep | {EMPTY}


def _remove_if_free(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Under another name first, so that half of it is never taken for the whole.
            remove(folder.rename(folder.with_name(f"removed-{os.urandom(4).hex()}")))
    finally:
        os.close(descriptor)


def _last_used(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def _size(folders: Sequence[Path]) -> int:
    """Bytes on disk. Files with several names count once."""
    blocks = {}
    for parent, _, names in (found for folder in folders for found in os.walk(folder)):
        for name in names:
            with contextlib.suppress(OSError):
                st = os.lstat(f"{parent}/{name}")
                blocks[st.st_ino] = st.st_blocks
    return 512 * sum(blocks.values())
