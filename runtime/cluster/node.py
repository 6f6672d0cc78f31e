"""A run's process on one Ray node: the worker, with the node's own store, snapshots and sandbox."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...adapters import shell
from ...sandbox.backends import open_sandbox
from ...sandbox.protocol import Launch, SandboxError
from ...sandbox.store import Store
from ...sandbox.transfer import Depot, Object, Parcel, difference, one_parcel
from ...sandbox.trees import Trees
from ..errors import MeaError
from ..home import home, project_state
from ..worker import Job, Result, Site, Worker
from . import digests
from .cache import Cache
from .sealed import Safe

if TYPE_CHECKING:
    from ..agents.meter import Tally, Usage

_LEAST_ROOM = 16 << 20
_PROBE_SECONDS = 60


class NodeService:
    """The driver calls `open`, sends the base through the methods of `Depot`, and calls `start`. Then jobs may come."""

    path_digest = staticmethod(digests.path_digest)

    def __init__(self, version: str | None) -> None:
        if version not in (None, own := digests.version()):
            raise MeaError(f"it has mea {own}, and the driver has {version}; install the same on both")
        self._lasting, self._resources = contextlib.ExitStack(), contextlib.ExitStack()
        self._safe = Safe()
        self._cache: Cache | None = None
        self._worker: Worker | None = None
        self._tallies: dict[str, Tally] = {}
        self._running = 0
        self._closed = False
        self._changed = threading.Condition()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Depot, name):
            raise AttributeError(name)
        return getattr(self._depot, name)

    def confide(self, name: str, number: int, part: bytes) -> None:
        self._safe.add(name, number, part)

    def adopt_environment(self, secret: str) -> None:
        for name in [name for name in os.environ if not name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(self._safe.get(secret))

    def open(self, site: Site, node: str, mark: str) -> bool:
        """Returns whether this node's store holds `mark`, and so is the driver's own."""
        self._site, self._node = site, node
        self._sandbox = open_sandbox(
            site.sandbox, home(), site.project, image=site.image, needs=site.needs, settings=site.settings
        )
        self._lasting.callback(self._sandbox.close)
        if ((state := project_state(site.project)) / "objects.db").exists():
            if mark in (store := Store(state)):
                self._use(store)
                return True
            store.close()
        self._cache = Cache(site.project)
        self._lasting.callback(self._cache.close)
        self._use(self._cache.open())
        return False

    def _use(self, store: Store) -> None:
        self._trees = Trees(self._resources.enter_context(contextlib.closing(store)))
        self._depot = self._resources.enter_context(contextlib.closing(Depot(self._trees)))

    def start(self) -> None:
        self._trees.store.flush()
        worker = Worker(self._site, self._trees, self._sandbox, self._trees.store.folder, self._node)
        self._worker = self._resources.enter_context(contextlib.closing(worker))
        if self._cache:
            self._cache.settle()

    def make_room(self, latest: str) -> None:
        """The driver calls it while no job or transfer is under way, and then relies only on the base and `latest`."""
        assert self._cache
        with self._working():
            self._worker = None
            self._resources.close()
            self._cache.shrink([self._site.base, latest])
            self._use(self._cache.open())
            # Another process may have evicted it while it was closed.
            if self._site.base not in self._trees.store or latest not in self._trees.store:
                os._exit(1)
            self.start()

    def work_beside(self, packed: bytes) -> Result:
        """Run a job of a driver that reads this same store."""
        job = self._unpack(packed)
        with self._working() as worker:
            result, store = worker.work(job), self._trees.store
            if result.capture:
                new = difference(self._trees, result.capture.tree, job.view.tree)
                # The driver syncs the database before its ledger names a tree, but knows nothing of our large files.
                store.sync() if any(store.small(made.id) is None for made in new) else store.flush()
            return result

    def work_apart(self, packed: bytes, parcel: Parcel) -> tuple[Result, list[Object], Parcel | None, bool]:
        """Run a job whose tree `parcel` completes.

        With the result come the objects that it made, their contents unless they are too much, and whether the cache
        is full.
        """
        assert self._cache
        job = self._unpack(packed)
        with self._working() as worker:
            self._depot.unpack(parcel)
            result = worker.work(job)
            made = difference(self._trees, result.capture.tree, job.view.tree) if result.capture else []
            return result, made, one_parcel(self._trees, made), bool(made) and self._cache.is_full()

    def _unpack(self, packed: bytes) -> Job:
        job: Job = self._safe.unpack(packed)
        if job.agent:
            self._tallies[job.agent.tally.name] = job.agent.tally
        return job

    def usage(self, tally: str) -> "Usage | None":
        return self._tallies[tally].usage if tally in self._tallies else None

    def live(self) -> dict[str, bytes]:
        return worker.live() if (worker := self._worker) else {}

    def probe(self, image: str | None, gpus: tuple[str, ...]) -> str:
        """Why no command can run here with an image and GPUs, if none can."""
        if shutil.disk_usage(home()).free < _LEAST_ROOM:
            return f"the disk of {home()} is full"
        try:
            outcome = self._sandbox.run(Launch(shell.argv(":"), "/", (), _PROBE_SECONDS, image=image, gpus=gpus))
        except (SandboxError, OSError) as error:
            return str(error)
        return "" if outcome.exit_code == 0 else f"a trial command failed: {outcome.output.decode(errors='replace')}"

    def examine(self, choice: str, image: str | None) -> Any:
        from ..cli.doctor import examine

        return examine(choice, image, home())

    @contextlib.contextmanager
    def _working(self) -> Iterator[Worker]:
        with self._changed:
            if self._closed or not (worker := self._worker):
                raise SandboxError("The worker is closed.")
            self._running += 1
        try:
            yield worker
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            was_closed, self._closed = self._closed, True
            if was_closed or not self._worker:
                return  # No sandbox is running, and what is half built survives the end of this process.
            self._worker.stop.set()
            self._changed.wait_for(lambda: not self._running)
        with self._lasting:
            self._resources.close()
