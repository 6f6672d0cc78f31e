"""Taking the verified tree to the user's folder."""

import asyncio
import contextlib
import fcntl
from collections.abc import AsyncIterator
from pathlib import Path

from .audit import Auditor
from .context import Context
from .events import Applied
from .home import RunFolder
from .merge import Conflict, merge
from .project import Project
from .survey import scan_for
from .tasks import to_completion
from .transaction import Clash, transact
from .wording import some


class NotAppliedError(Exception):
    """Nothing was written to the user's folder, and the result is kept."""


@contextlib.asynccontextmanager
async def project_lock(state: Path) -> AsyncIterator[None]:
    with (state / "apply.lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield


async def apply(context: Context, auditor: Auditor, project: Project, folder: RunFolder) -> None:
    """Merge the result with the folder as it is now, and write it. Raises `NotAppliedError`."""
    state, rules = context.state, context.rules
    if state.head == state.opened.tree:
        context.record(Applied(tree=state.head, before=state.head))
        return
    async with project_lock(folder.project_state):
        now = (await to_completion(lambda: scan_for(project, rules.plan, rules.contracts.values()))).tree
        try:
            result = merge(context.trees, state.opened.tree, now, state.head)
        except Conflict as conflict:
            raise NotAppliedError(f"your edits to {some(conflict.paths)} clash with the result") from None
        lasting = rules.lasting(landing.contract for landing in state.landings)
        for check in await auditor.failing([*rules.guards, *rules.end_guards, *lasting], result, "apply"):
            detail = state.evidence_for(check.key, result)[-1].detail
            edited = some([change.path for change in context.trees.diff(state.opened.tree, now)])
            raise NotAppliedError(f"with your edits to {edited} merged in, {check} {detail}")
        await context.synced()

        def write() -> None:
            transact(Path(state.opened.project), context.trees, now, result, folder.path / "journal")
            context.record(Applied(tree=result, before=now))

        try:
            await to_completion(write)
        except Clash as clash:
            raise NotAppliedError(f"{some(clash.paths)} in your folder is in the way of the result") from None
        except OSError as error:
            raise NotAppliedError(f"the folder could not be written: {error}") from None
