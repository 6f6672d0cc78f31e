"""Opens all that a run needs, drives it, and closes it again however it ends."""

import asyncio
import contextlib
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..sandbox.protocol import Sandbox, SandboxError
from ..sandbox.store import Store, StoreError
from ..sandbox.trees import Trees
from ..scheduler.placement import Embedded, Placement
from .admission import admit, choose_sandbox
from .context import Context, Rules
from .driver import drive
from .errors import MeaError
from .events import Ended, Line, Opened, Options, Planned, RunStatus, Terms
from .expand import Item
from .home import RunFolder, home, make_project_state
from .jobs import Jobs
from .ledger import Ledger
from .plan import Plan
from .project import Project
from .state import State
from .survey import for_ledger, survey
from .tasks import to_completion
from .views import Views
from .worker import Job, Result, Site, Worker

Observer = Callable[[State, list[Line]], None]
"""Called on the event loop with events that have become durable. The state may be further on."""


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
        raise MeaError(f"{error.strerror or error}" + (f": {error.filename}" if error.filename else "")) from error


class Session:
    """One process's time as the driver of one run."""

    def __init__(self, root: Path, options: Options, observer: Observer | None = None) -> None:
        self.folder: RunFolder | None = None
        self.state: State | None = None
        self._root, self._options, self._observer = root, options, observer
        self._resources = contextlib.ExitStack()
        self._loop = asyncio.get_running_loop()
        self._home = make_project_state(root)
        with plain_errors():
            self._trees = Trees(Store(self._home))
        self._resources.callback(self._trees.store.close)
        self._project = Project(root, self._trees, self._home, skip=home())

    async def start(self, plan: Plan, limit: int | None = None) -> None:
        """Import the project and run the plan. A cancellation is recorded, then raised."""
        with plain_errors(), self._resources:
            await self._drive(await to_completion(lambda: self._open(plan, limit)))

    def _open(self, plan: Plan, limit: int | None) -> Context:
        root, trees = str(self._root), self._trees
        with ThreadPoolExecutor(1) as meanwhile:
            opening = meanwhile.submit(self._sandbox, plan)
            scan, items = survey(self._project, trees, plan, limit)
        sandbox = opening.result()
        admit(plan, self._options, root, sandbox)
        found = for_ledger(scan)
        rules = Rules(Views(trees, root, scan.tree, found, plan), plan)
        jobs = Jobs(plan, self._options, root, scan.tree, found)
        for item in items:
            rules.add(item.contract)
        placement = self._placement(sandbox, jobs.site)
        ledger = self._ledger(RunFolder.create(self._home))
        ledger.record(
            Opened(
                tree=scan.tree,
                run_id=ledger.path.parent.name,
                project=root,
                options=self._options,
                plan=plan.model_dump(exclude_defaults=True, exclude={"contracts"}),
                survey=found,
                sandbox=sandbox.name,
                environment=sandbox.fingerprint,
                guards=[guard.key for guard in rules.guards],
                end_guards=[guard.key for guard in rules.end_guards],
            )
        )
        ledger.record(Planned(tree=scan.tree, contracts=terms_for(items, rules)))
        self.state = ledger.state
        return Context(ledger, trees, rules, jobs, placement)

    def _sandbox(self, plan: Plan) -> Sandbox:
        sandbox = choose_sandbox(plan, self._options, str(self._root))
        self._resources.callback(sandbox.close)
        return sandbox

    def _placement(self, sandbox: Sandbox, site: Site) -> Placement[Job, Result]:
        options = self._options
        if options.ray:
            from .cluster import connect

            return self._resources.enter_context(connect(options.ray, site, self._trees))
        worker = Worker(site, self._trees, sandbox, self._home, "local")
        # As many threads again for the checks of the merge queue.
        embedded = Embedded(worker.work, 2 * options.jobs)
        for close in (worker.close, embedded.close, worker.stop.set):
            self._resources.callback(close)
        return embedded

    def _ledger(self, folder: RunFolder) -> Ledger:
        def tell(lines: list[Line]) -> None:
            if self._observer:
                self._loop.call_soon_threadsafe(self._observer, ledger.state, lines)

        self._resources.enter_context(folder.owned())
        ledger = Ledger(folder.ledger, self._trees.store.sync, tell)
        self._resources.callback(ledger.close)
        self.folder = folder
        return ledger

    async def _drive(self, context: Context) -> None:
        assert self.folder

        async def end(status: RunStatus, reason: str | None) -> None:
            context.record(Ended(tree=context.state.head, status=status, reason=reason))
            await context.synced()

        try:
            ending = await drive(context, self._project, self.folder)
        except asyncio.CancelledError:
            await end("cancelled", None)
            raise
        except MeaError as error:
            await end("failed", str(error).partition("\n")[0])
            raise
        await end(*ending)


def terms_for(items: Sequence[Item], rules: Rules) -> list[Terms]:
    """Needs are recorded by group, or one `each` that needs another would take room for every pair."""
    groups = {item.contract.id: item.group for item in items if item.group}
    sizes = Counter(groups.values())
    short: dict[int, list[str]] = {}
    terms = []
    for item in items:
        contract, checks = item.contract, rules.checks_of[item.contract.id]
        if id(contract.needs) not in short:
            named = Counter(groups.get(need) for need in set(contract.needs))
            whole = {
                need: group for need in contract.needs if (group := groups.get(need)) and named[group] == sizes[group]
            }
            short[id(contract.needs)] = list(dict.fromkeys(whole.get(need, need) for need in contract.needs))
        lasting = {check.key for check in checks if not check.check.once}
        terms.append(
            Terms(
                id=contract.id,
                spec=contract.model_dump(exclude_defaults=True, exclude={"id", "needs"}),
                checks=[check.key for check in checks],
                once=[check.key for check in checks if check.key not in lasting],
                needs=short[id(contract.needs)],
                group=item.group,
                item=item.item,
            )
        )
    return terms
