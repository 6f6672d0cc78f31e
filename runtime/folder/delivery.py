"""Taking the verified tree to the user's folder, and taking it back."""

import asyncio
import contextlib
import fcntl
import functools
import os
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from ...sandbox.files import fsync
from ...sandbox.trees import Trees
from ..audit import Auditor
from ..checks import BoundCheck
from ..context import Context, Rules
from ..events import Applied, Applying
from ..merge import Conflict, merge
from ..tasks import to_completion
from ..views import Views
from ..wording import some
from .project import Project, Scan
from .survey import scan_for
from .transaction import Clash, recover, transact


class NotAppliedError(Exception):
    """Nothing was written to the user's folder, and the result is kept."""


@contextlib.asynccontextmanager
async def holding(project: Project, trees: Trees) -> AsyncIterator[None]:
    """Be the only mea that reads or writes the user's folder, with no run's transaction left half done in it."""
    with (trees.store.folder / "apply.lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        if os.path.lexists(_marker(trees)):
            await to_completion(lambda: finish_transaction(project.root, trees))
        yield


def _marker(trees: Trees) -> Path:
    """A link to the journal of the transaction that is under way in the project."""
    return trees.store.folder / "applying"


def finish_transaction(root: Path, trees: Trees) -> None:
    """The journal keeps the outcome, for the run's own ledger to learn when it is resumed."""
    marker = _marker(trees)
    if marker.is_symlink():
        recover(root, trees, marker.parent / marker.readlink())
        marker.unlink()


async def learn_outcome(context: Context, project: Project) -> None:
    """Record how a transaction ended whose driver did not live to."""
    if pending := context.state.applying:
        async with holding(project, context.trees):
            made = recover(project.root, context.trees, context.ledger.path.with_name(pending.journal))
        context.record(Applied(tree=pending.tree, journal=pending.journal, made=made))


async def apply(context: Context, auditor: Auditor, project: Project) -> None:
    """Merge the result with the folder as it is now, and write it. Raises `NotAppliedError`."""
    state, rules = context.state, context.rules
    if state.head == state.delivered:
        if not state.applied:
            await _write(context, project, state.head, state.head)
        return
    async with holding(project, context.trees):
        scan = await _folder_now(context, project, [(state.delivered, state.head)])
        now = scan.tree
        try:
            result = merge(context.trees, state.delivered, now, state.head)
        except Conflict as conflict:
            raise NotAppliedError(f"your edits to {some(conflict.paths)} clash with the result") from None
        lasting = _lasting(context, rules)
        if scan.private != state.survey.private:
            lasting += _lasting(context, _with_inputs(context, project, scan.private))
        edits = [(state.delivered, now), (state.survey.private, scan.private)]
        await require_passing(context, auditor, [*rules.guards, *rules.end_guards, *lasting], result, edits)
        await _write(context, project, now, result)


def _lasting(context: Context, rules: Rules) -> list[BoundCheck]:
    """The landed contracts' lasting checks, and a task's last audit."""
    state = context.state
    checks = rules.lasting(landing.contract for landing in state.landings)
    if state.task and state.task.audit:
        from ..roles.manager import last_audit

        checks.append(last_audit(context, rules.views))
    return checks


def _with_inputs(context: Context, project: Project, private: str) -> Rules:
    """The rules for the landed contracts, with the ignored files that they read as those are now."""
    state, plan = context.state, context.rules.plan
    views = Views(context.trees, str(project.root), state.start, replace(state.survey, private=private), plan)
    rules = Rules(views, plan, state.opened.run_id)
    for landing in state.landings:
        rules.add(context.rules.contracts[landing.contract])
    return rules


async def require_passing(
    context: Context, auditor: Auditor, checks: list[BoundCheck], tree: str, edits: list[tuple[str, str]]
) -> None:
    """`edits` are the user's, each from one tree to another. Raises `NotAppliedError`."""
    for check in await auditor.failing(checks, tree, "apply"):
        detail = context.state.evidence_for(check.key, tree)[-1].detail
        edited = some([change.path for edit in edits for change in context.trees.diff(*edit)])
        raise NotAppliedError(f"with your edits to {edited} merged in, {check} {detail}")


async def undo(context: Context, project: Project) -> None:
    """Take all that the run applied out of the folder, and keep the edits made since. Raises `NotAppliedError`."""
    async with holding(project, context.trees):
        moves = [(transaction.tree, transaction.before) for transaction in reversed(context.state.applies)]
        result = now = (await _folder_now(context, project, moves)).tree
        try:
            for after, before in moves:
                result = merge(context.trees, after, result, before)
        except Conflict as conflict:
            raise NotAppliedError(f"your later edits to {some(conflict.paths)} clash with undoing the run") from None
        await _write(context, project, now, result, undo=True)


async def _folder_now(context: Context, project: Project, moves: list[tuple[str, str]]) -> Scan:
    """With what the moves from tree to tree change, even if that has become ignored, and would pass for deleted."""
    rules, trees = context.rules, context.trees

    def read() -> Scan:
        scan = functools.partial(scan_for, project, rules.plan, rules.contracts.values(), context.state.managed)
        now = scan()
        paths = (change.path for move in moves for change in trees.diff(*move) if change.old and not change.is_folder)
        unseen = [path for path in paths if not trees.entry(now.tree, path) and os.path.lexists(project.root / path)]
        return scan(unseen) if unseen else now

    return await to_completion(read)


async def _write(context: Context, project: Project, before: str, after: str, *, undo: bool = False) -> None:
    journal = context.ledger.path.with_name(f"journal-{os.urandom(4).hex()}")
    marker = _marker(context.trees)
    context.record(Applying(tree=after, before=before, journal=journal.name, undo=undo))

    def write() -> None:
        """Recorded here, so that a cancellation that arrives meanwhile finds the ledger up to date."""
        try:
            marker.symlink_to(journal.relative_to(marker.parent))
            fsync(marker.parent)
            transact(project.root, context.trees, before, after, journal)
        except (Clash, OSError):
            marker.unlink(missing_ok=True)
            context.record(Applied(tree=after, journal=journal.name, made=False))
            raise
        marker.unlink()
        context.record(Applied(tree=after, journal=journal.name))

    if before == after:
        context.record(Applied(tree=after, journal=journal.name))
        return
    await context.synced()
    try:
        await to_completion(write)
    except Clash as clash:
        raise NotAppliedError(f"{some(clash.paths)} in your folder is in the way") from None
    except OSError as error:
        raise NotAppliedError(f"the folder could not be written: {error}") from None
