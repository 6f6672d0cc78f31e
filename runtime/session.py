"""Opens all that a run needs, drives it, and closes it again however it ends."""

import asyncio
import contextlib
import errno
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..sandbox.protocol import Sandbox, SandboxError
from ..sandbox.snapshots import Draft
from ..sandbox.store import Store, StoreError
from ..sandbox.trees import Trees
from ..scheduler.placement import Embedded, Placement
from . import inbox, livelogs
from .admission import admit, choose_sandbox
from .context import Context
from .driver import Ending, drive
from .errors import MeaError, plainly
from .events import Ended, Line, Options, RunStatus
from .folder.delivery import holding
from .folder.project import Project, Scan
from .folder.survey import scan_for, survey
from .home import RunFolder, home, make_project_state
from .ledger import Ledger
from .outset import Ground, Outset
from .plans.expand import Item
from .plans.models import Plan
from .resumption import Resumption
from .roles.budget import with_budget
from .state import State
from .tasks import task_group, to_completion
from .terms import restored_plan
from .worker import Job, Result, Site, Worker

Observer = Callable[[State, list[Line]], None]
"""Called on the event loop with events that have become durable. The state may be further on."""

T = TypeVar("T")

_INBOX_SECONDS = 0.1


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """The one place where failures of the machine become the error that users see."""
    try:
        yield
    except (SandboxError, StoreError) as error:
        raise MeaError(str(error)) from error
    except sqlite3.Error as error:
        raise MeaError(f"Can't use mea's state in {home()}: {error}.") from error
    except OSError as error:
        if error.errno == errno.ENOSPC and not error.filename:
            raise MeaError(f"The disk of {home()} is full. Make room, perhaps with `mea gc`.") from error
        raise MeaError(plainly(error)) from error


class Session:
    """One process's time as the driver of one run. A cancellation of `start` or `resume` is recorded, then raised."""

    def __init__(self, root: Path, observer: Observer | None = None, pool: asyncio.Semaphore | None = None) -> None:
        """Sessions with one `pool` run no more jobs between them than it has places."""
        self._pool = pool
        self.folder: RunFolder | None = None
        self.state: State | None = None
        self._root, self._observer = root, observer
        self._resources = contextlib.ExitStack()
        # Given up last, so that a run with no driver has no sandbox either.
        self._ownership = self._resources.enter_context(contextlib.ExitStack())
        self._loop = asyncio.get_running_loop()
        self._home = make_project_state(root)
        with plain_errors():
            self._trees = Trees(Store(self._home))
        self._resources.callback(self._trees.store.close)
        self._project = Project(root, self._trees, self._home, skip=home())

    async def start(
        self, plan: Plan, options: Options, limit: int | None = None, folder: RunFolder | None = None
    ) -> None:
        """Import the project and run the plan, as a new run or in an empty `folder` made for it."""
        options = with_budget(options, plan)
        with plain_errors(), self._resources:
            sandbox, (scan, items) = await self._import(
                plan, options, lambda opening: self._survey(plan, options, limit, opening)
            )
            folder = self._own(folder or RunFolder.create(self._home))
            ground, ledger = Ground(self._root, self._trees, sandbox, plan, items), self._ledger(folder)
            context = await to_completion(
                lambda: self._begin(sandbox, ground.new_run(folder.id, options, scan), ledger)
            )
            await self._drive(context)

    async def resume(self, folder: RunFolder, how: Resumption) -> None:
        """Go on from the ledger, with the run's own settings."""
        with plain_errors(), self._resources:
            ledger = self._ledger(self._own(folder))
            state = ledger.state
            how = replace(how, amended=any(isinstance(message, inbox.Amend) for _, message in inbox.waiting(folder)))
            if not how.has_work(state):
                self.state = state
                return
            plan, items = restored_plan(state)
            options, adopts = how.options(state), how.adopts(state)
            sandbox, scan = await self._import(
                plan,
                options,
                lambda _: scan_for(self._project, plan, plan.contracts, state.managed) if adopts else None,
            )
            ground = Ground(self._root, self._trees, sandbox, plan, items)
            context = await to_completion(lambda: self._begin(sandbox, ground.later_session(state, how, scan), ledger))
            await self._drive(context, scan and scan.tree)

    async def _import(self, plan: Plan, options: Options, read: Callable[[Future[Sandbox]], T]) -> tuple[Sandbox, T]:
        """Read the user's folder, and open the sandbox meanwhile."""

        def open_sandbox() -> Sandbox:
            sandbox = choose_sandbox(plan, options, str(self._root))
            self._resources.callback(sandbox.close)
            admit(plan, options, str(self._root), sandbox)
            return sandbox

        with ThreadPoolExecutor(1) as meanwhile:
            opening = meanwhile.submit(open_sandbox)
            async with holding(self._project, self._trees):
                found = await to_completion(lambda: read(opening))
            return await to_completion(opening.result), found

    def _survey(
        self, plan: Plan, options: Options, limit: int | None, opening: Future[Sandbox]
    ) -> tuple[Scan, list[Item]]:
        snapshots = self._home / "snapshots"
        elsewhere = options.ray or options.image or options.sandbox.startswith("docker")
        if elsewhere or options.snapshots == "copy" or not Draft.is_of_use(snapshots):
            return survey(self._project, self._trees, plan, limit)
        with contextlib.closing(Draft(self._trees, snapshots)) as draft:
            self._project.on_folder = draft.offer
            scan, items = survey(self._project, self._trees, plan, limit)
            if "overlay" in opening.result().features:
                draft.finish(scan.tree)
        return scan, items

    def _begin(self, sandbox: Sandbox, outset: Outset, ledger: Ledger) -> Context:
        """The workers come first, so that nothing is on record of a session that can't have any."""
        placement = self._placement(outset.options, sandbox, outset.jobs.site)
        with ledger.together():
            for event in outset.events:
                ledger.record(event)
        self.state = ledger.state
        return Context(ledger, self._trees, outset.rules, outset.jobs, placement, sandbox.image_id)

    def _placement(self, options: Options, sandbox: Sandbox, site: Site) -> Placement[Job, Result]:
        self._workers = workers = self._resources.enter_context(contextlib.ExitStack())

        def place() -> Placement[Job, Result]:
            if options.ray:
                from .cluster import connect

                return workers.enter_context(connect(options.ray, site, self._trees))
            worker = Worker(site, self._trees, sandbox, self._home, "local")
            # As many threads again for the checks of the merge queue, and one for the Manager.
            embedded = Embedded(worker.work, 2 * options.jobs + 1, worker.live)
            for close in (worker.close, embedded.close, worker.stop.set):
                workers.callback(close)
            return embedded

        self._place = place
        return place()

    def _own(self, folder: RunFolder) -> RunFolder:
        # A cancellation that nobody took was meant for an earlier driver. One that comes from here on is for this.
        earlier = list(inbox.waiting(folder)) if folder.ledger.exists() else ()
        self._ownership.enter_context(folder.owned())
        self.folder = folder
        for path, message in earlier:
            if isinstance(message, inbox.Cancel):
                path.unlink(missing_ok=True)
        return folder

    def _ledger(self, folder: RunFolder) -> Ledger:
        def tell(lines: list[Line]) -> None:
            if self._observer and lines:
                self._loop.call_soon_threadsafe(self._observer, ledger.state, lines)

        ledger = Ledger(folder.ledger, self._trees.store.sync, tell)
        self._resources.callback(ledger.close)
        return ledger

    async def _drive(self, context: Context, adopt: str | None = None) -> None:
        async def end(status: RunStatus, reason: str | None) -> None:
            context.record(Ended(tree=context.state.head, status=status, reason=reason))
            await context.synced()

        self._resources.callback(context.reuse.close)
        context.pool = self._pool or context.pool
        try:
            ending = await self._until_told(context, adopt)
        except asyncio.CancelledError:
            await end("cancelled", None)
            raise
        except MeaError as error:
            began = any(record.attempts for record in context.state.contracts.values())
            await end("blocked" if began else "failed", str(error).partition("\n")[0])
            raise
        await end(*ending)

    async def _until_told(self, context: Context, adopt: str | None) -> Ending:
        """Drive the run, and take the messages that people send it meanwhile."""
        assert self.folder
        while not await inbox.take(self.folder, context):
            async with task_group() as tasks:
                driving = tasks.create_task(drive(context, self._project, adopt))
                following = tasks.create_task(livelogs.follow(context.placement, self.folder))
                while not (await asyncio.wait([driving], timeout=_INBOX_SECONDS))[0]:
                    if await inbox.take_answers(self.folder, context):
                        driving.cancel()
                        break
                following.cancel()
            if not driving.cancelled():
                return driving.result()
            # Whatever ran is for a goal that is gone, or for a run that is ending.
            self._workers.close()
            if not any(isinstance(message, inbox.Cancel) for _, message in inbox.waiting(self.folder)):
                context.placement = await to_completion(self._place)
                adopt = adopt if context.state.adopting else None
        return "cancelled", None
