"""A run's process on one Ray node: the worker, with the node's own store, snapshots and sandbox."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..sandbox.backends import open_sandbox
from ..sandbox.protocol import SandboxError
from ..sandbox.store import Store
from ..sandbox.transfer import Depot, Parcel, difference, one_parcel
from ..sandbox.trees import Trees
from .home import home, make_project_state
from .worker import Job, Result, Site, Worker


class NodeService:
    """The driver calls `open`, sends the base through the methods of `Depot`, and calls `start`. Then jobs may come."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._running = 0
        self._closed = False
        self._changed = threading.Condition()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Depot, name):
            raise AttributeError(name)
        return getattr(self._depot, name)

    def open(self, site: Site, node: str, mark: str, environ: Mapping[str, str] | None) -> bool:
        """Returns whether this node's store holds `mark`, and so is the driver's own."""
        if environ is not None:
            for name in [name for name in os.environ if not name.startswith("RAY_")]:
                del os.environ[name]
            os.environ.update(environ)
        self._site, self._node = site, node
        self._state = make_project_state(site.project)
        self._trees = Trees(self._resources.enter_context(contextlib.closing(Store(self._state))))
        self._depot = self._resources.enter_context(contextlib.closing(Depot(self._trees)))
        self._sandbox = open_sandbox(site.sandbox, home(), site.project, image=site.image, needs=site.needs)
        self._resources.callback(self._sandbox.close)
        return mark in self._trees.store

    def start(self) -> None:
        self._trees.store.flush()
        worker = Worker(self._site, self._trees, self._sandbox, self._state, self._node)
        self._worker = self._resources.enter_context(contextlib.closing(worker))

    def work_beside(self, job: Job) -> Result:
        """Run a job of a driver that reads this same store."""
        with self._working() as worker:
            result, store = worker.work(job), self._trees.store
            if result.capture:
                new = difference(self._trees, result.capture.tree, job.view.tree)
                # The driver syncs the database before its ledger names a tree, but knows nothing of our large files.
                store.sync() if any(store.small(made.id) is None for made in new) else store.flush()
            return result

    def work_apart(self, job: Job, parcel: Parcel) -> tuple[Result, Parcel | None]:
        """Run a job whose tree `parcel` completes. With the result comes what it changed, unless that is too much."""
        with self._working() as worker:
            self._depot.unpack(parcel)
            result = worker.work(job)
            after = result.capture.tree if result.capture else job.view.tree
            return result, one_parcel(self._trees, difference(self._trees, after, job.view.tree))

    @contextlib.contextmanager
    def _working(self) -> Iterator[Worker]:
        with self._changed:
            if self._closed or not self._worker:
                raise SandboxError("The worker is closed.")
            self._running += 1
        try:
            yield self._worker
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if not self._worker:
                return  # No sandbox has run, and what is half built survives the end of this process.
            self._worker.stop.set()
            self._changed.wait_for(lambda: not self._running)
        self._resources.close()
