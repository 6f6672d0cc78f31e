"""What the service does for its clients, apart from HTTP."""

import dataclasses
import hashlib
import json
import os
import threading
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .. import inbox
from ..api import as_options
from ..batch.jobs import BadJob, BatchJob, parse_job, parse_jobs
from ..cli import tasking
from ..control import amendment, deliver, reply
from ..errors import MeaError
from ..home import RunFolder, make_project_state
from ..plans.models import Plan
from ..reports.summaries import title_of
from ..resumption import Resumption
from ..state import OPEN, State
from ..terms import restored_plan
from .catalogue import Catalogue
from .errors import ConflictError, ForbiddenError, NotFoundError
from .orders import Order, Receipt
from .policy import TOKEN_VARIABLE, Policy
from .queue import Queue
from .reading import Reading
from .requests import Answer, BatchSubmission, Settings, Submission
from .shapes import Batch, BatchEntry, Overview, Run

_Placed = list[tuple[Order, dict]]


class Desk:
    def __init__(self, policy: Policy, token: str, queue: Path | None, at_once: int) -> None:
        environ = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE and value != token}
        self.policy = policy
        self.queue = Queue(queue, policy, at_once, environ)
        self.catalogue = Catalogue(policy, self.queue)
        self.closing = threading.Event()

    def reading(self, folder: RunFolder) -> Reading:
        if not folder.ledger.exists():
            raise NotFoundError(f"Run {folder.id} has not started.")
        return self.catalogue.readings.of(folder)

    def overview(self, folder: RunFolder) -> Overview:
        # The status first, so that a run is never said to be over beside contracts that are from before its end.
        run = self.catalogue.describe(folder)
        if folder.ledger.exists():
            reading = self.reading(folder)
            return reading.overview(run, self._actions(run, reading.state))
        actions = self._actions(run, None)
        return {"run": run, "seq": 0, "now": time.time(), "actions": actions, "report": None, "rows": [], "spans": []}

    def _actions(self, run: Run, state: State | None) -> list[str]:
        try:
            self.policy.path(run["project"])
        except ForbiddenError:
            return []
        status = run["status"]
        offered = {"cancel": status in ("running", "waiting", "interrupted")}
        if state:
            idle = status != "running"
            offered |= {
                "answer": bool(state.open_questions()),
                "amend": bool(state.task),
                "resume": status in ("interrupted", "blocked", "stopped")
                or (status == "cancelled" and not state.undone and bool(state.with_status(*OPEN))),
                "retry": idle and bool(run["failed"]),
                "apply": idle and bool(state.landings) and not state.applied,
                "undo": idle and bool(state.applies),
            }
        return [action for action, is_offered in offered.items() if is_offered]

    def submit(self, asked: Submission, key: str | None) -> Run:
        def prepare() -> tuple[_Placed, Any]:
            placed = self._order(_job(asked), asked)
            return [placed], placed[0].folder.id

        return self.catalogue.describe(self.catalogue.find(self._once(asked, key, 1, prepare)))

    def submit_batch(self, asked: BatchSubmission, key: str | None) -> Batch:
        def prepare() -> tuple[_Placed, Any]:
            placed: _Placed = []
            entries: list[BatchEntry] = []
            for job in parse_jobs((f"line {number}", line) for number, line in enumerate(asked.jobs, 1)):
                try:
                    placed.append(self._order(job, asked.settings))
                    entries.append({"id": job.id, "run_id": placed[-1][0].folder.id, "error": None})
                except MeaError as error:
                    entries.append({"id": job.id, "run_id": None, "error": str(error)})
            return placed, {"jobs": entries}

        return self._once(asked, key, len(asked.jobs), prepare)

    def _once(self, asked: BaseModel, key: str | None, count: int, prepare: Callable[[], tuple[_Placed, Any]]) -> Any:
        """A key is stored in one transaction with its orders, so a request that is sent again can't add more."""
        request = hashlib.sha256(json.dumps(asked.model_dump(), sort_keys=True).encode()).hexdigest()
        if not (earlier := key and self.queue.receipt(key)):
            self.queue.require_room(count)
            placed, answer = prepare()
            with self.queue.lock:
                if not (earlier := key and self.queue.receipt(key)):
                    self.queue.add(placed, Receipt(key, request, answer) if key else None)
                    return answer
            for order, _ in placed:
                order.folder.path.rmdir()
        if earlier.request != request:
            raise ConflictError("That Idempotency-Key was used for another request. Use a new key for each.")
        return earlier.answer

    def _order(self, job: BatchJob | BadJob, settings: Settings) -> tuple[Order, dict]:
        if isinstance(job, BadJob):
            raise MeaError(job.reason)
        if job.project is None:
            raise ForbiddenError("The service clones nothing. Put the project in an allowed folder, and name that.")
        root = self.policy.project(job.project)
        plan = self._plan(job, root)
        self.policy.admit(plan, root)
        most = as_options(self.policy.settings, plan).jobs
        jobs = min(filter(None, (settings.jobs, most)), default=None)
        options = {"jobs": jobs, "apply": settings.apply, "atomic": settings.atomic}
        stored = plan.model_dump(mode="json", exclude_defaults=True)
        title = title_of(stored, [contract.id for contract in plan.contracts])
        order = Order(RunFolder.create(make_project_state(root)), title)
        return order, {"plan": stored, "options": options, "limit": settings.limit}

    def _plan(self, job: BatchJob, root: Path) -> Plan:
        if job.task is not None and os.path.isfile(config := self.policy.path(tasking.CONFIG, root)):
            task = job.task if isinstance(job.task, dict) else {"text": job.task}
            given = {"task": {"max_rounds": job.max_rounds, **task}, "agents": {"agent": job.agent, "model": job.model}}
            return tasking.assemble(os.fspath(config), given, lambda _plan: None)
        if isinstance(job.plan, str):
            if not os.path.isfile(path := self.policy.path(job.plan, root)):
                raise MeaError(f"There is no plan file {job.plan} in {root}.")
            job = job.model_copy(update={"plan": os.fspath(path)})
        return job.load(root)

    def _admitted(self, folder: RunFolder) -> State:
        """Going on with a run uses this service's secrets, whoever started it."""
        self.policy.path(folder.project)
        state = self.reading(folder).state
        self.policy.admit(restored_plan(state)[0], folder.project)
        return state

    def cancel(self, folder: RunFolder) -> Run:
        self.policy.path(folder.project)
        self.queue.cancel(folder)
        return self.catalogue.describe(folder)

    def go_on(self, folder: RunFolder, how: Resumption) -> Run:
        self._require_idle(folder)
        if how.has_work(self._admitted(folder)):
            with self.queue.lock:
                self._require_idle(folder)
                self.queue.add([(Order(folder), dataclasses.asdict(how))])
        return self.catalogue.describe(folder)

    def _require_idle(self, folder: RunFolder) -> None:
        if self.catalogue.is_active(folder):
            raise ConflictError(f"Run {folder.id} is running or queued. Wait for its end, or cancel it.")

    def answer(self, folder: RunFolder, asked: Answer) -> Run:
        return self._tell(folder, reply(self._admitted(folder), asked.question, asked.text))

    def amend(self, folder: RunFolder, text: str) -> Run:
        return self._tell(folder, amendment(self._admitted(folder), text))

    def _tell(self, folder: RunFolder, message: inbox.Message) -> Run:
        if not deliver(folder, message):
            self.queue.add([(Order(folder), {})])
        return self.catalogue.describe(folder)


def _job(asked: Submission) -> BatchJob | BadJob:
    if [asked.plan, asked.toml, asked.task].count(None) != 2:
        raise MeaError("Give exactly one of `plan`, `toml` and `task`.")
    line = asked.model_dump(include=set(BatchJob.model_fields), exclude_none=True)
    if asked.toml is not None:
        try:
            line["plan"] = tomllib.loads(asked.toml.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise MeaError(f"The plan is not valid TOML: {error}.") from None
    return parse_job("the submission", line)
