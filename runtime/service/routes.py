"""The routes under /api."""

from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from ...adapters.registry import OWN
from ..events import RunStatus
from ..home import RunFolder
from ..ledger import encode
from ..livelogs import read_live
from ..reports.models import Report
from ..reports.report import load_report
from ..resumption import Resumption
from . import requests, shapes
from .desk import Desk
from .errors import NotFoundError
from .reading import Reading, log_of
from .stream import events

_PROBLEM = {"model": shapes.Problem, "description": "Refused, with the reason."}

router = APIRouter(prefix="/api", responses={"4XX": _PROBLEM})


def document(content: Any, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


async def _desk(request: Request) -> Desk:
    return request.app.state.desk


TheDesk = Annotated[Desk, Depends(_desk)]


def _folder(desk: TheDesk, run_id: str) -> RunFolder:
    return desk.catalogue.find(run_id)


Folder = Annotated[RunFolder, Depends(_folder)]


def _reading(desk: TheDesk, folder: Folder) -> Reading:
    return desk.reading(folder)


TheRun = Annotated[Reading, Depends(_reading)]


def _position(
    reading: TheRun,
    contract: Annotated[str | None, Query(description="A contract's id.")] = None,
    position: Annotated[int | None, Query(ge=0, description="Or its place in the report's list, from 0.")] = None,
) -> int | None:
    found = position if contract is None else reading.positions.get(contract, len(reading.records))
    if found is not None and found >= len(reading.records):
        raise NotFoundError(f"Run {reading.folder.id} has no contract {position if contract is None else contract!r}.")
    return found


Position = Annotated[int | None, Depends(_position)]


def _named(position: Position) -> int:
    if position is None:
        raise NotFoundError("Name a contract, with `contract` or `position`.")
    return position


Named = Annotated[int, Depends(_named)]
Key = Annotated[
    str | None,
    Header(alias="Idempotency-Key", max_length=200, description="A request that repeats a key starts nothing more."),
]


@router.get("/service", response_model=shapes.About)
def about(desk: TheDesk) -> Response:
    return document({"projects": desk.policy.projects, "agents": OWN, "runs_at_once": desk.queue.at_once})


@router.post("/runs", status_code=202, response_model=shapes.Run)
def submit(desk: TheDesk, asked: requests.Submission, key: Key = None) -> Response:
    """Queue a plan or a task. Once this has answered, the run survives any crash."""
    return document(desk.submit(asked, key), 202)


@router.post("/batches", status_code=202, response_model=shapes.Batch)
def submit_batch(desk: TheDesk, asked: requests.BatchSubmission, key: Key = None) -> Response:
    """Queue a run for each job. A job that is refused stops no other."""
    return document(desk.submit_batch(asked, key), 202)


@router.get("/runs", response_model=shapes.Page)
def list_runs(
    desk: TheDesk,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    before: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    status: RunStatus | None = None,
    project: str | None = None,
) -> Response:
    """The latest first."""
    found = (run for run in desk.catalogue.runs(before, project) if status in (None, run["status"]))
    page = list(islice(found, limit + 1))
    return document({"runs": page[:limit], "next": page[limit - 1]["run_id"] if len(page) > limit else None})


@router.get("/runs/{run_id}", response_model=Report | shapes.Unstarted)
def report(desk: TheDesk, folder: Folder) -> Response:
    """What `mea report --json` prints, and `queued`. A run that waits for its turn counts as running."""
    run = desk.catalogue.describe(folder)
    if folder.ledger.exists():
        found = load_report(folder, desk.reading(folder).state).model_dump()
    else:
        found = {key: run[key] for key in ("run_id", "status", "applied", "project")} | {"contracts": []}
    if run["status"] == "running":
        found["status"] = "running"
    return document(found | {"queued": run["queued"], "reason": run["error"] or found.get("reason")})


@router.get(
    "/runs/{run_id}/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
)
def stream(
    desk: TheDesk,
    folder: Folder,
    after: Annotated[int, Query(ge=0, le=2**53)] = 0,
    last: Annotated[int | None, Header(alias="Last-Event-ID", ge=0, le=2**53)] = None,
) -> Response:
    """The ledger's events, numbered from 1, and then `end`."""
    found = events(desk, folder, after if last is None else last)
    return StreamingResponse(found, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@router.get("/runs/{run_id}/overview", response_model=shapes.Overview)
def overview(desk: TheDesk, folder: Folder) -> Response:
    return document(desk.overview(folder))


@router.get("/runs/{run_id}/graph", response_model=shapes.Graph)
def graph(reading: TheRun) -> Response:
    """What each contract waits for, and why."""
    return document(reading.graph)


@router.get("/runs/{run_id}/contract", response_model=shapes.Detail)
def contract(desk: TheDesk, reading: TheRun, position: Named) -> Response:
    """One contract, with its attempts and their evidence."""
    return document(reading.detail(position, desk.catalogue.describe(reading.folder)["status"]))


@router.get("/runs/{run_id}/diff", response_model=shapes.Diff)
def diff(reading: TheRun, position: Position, attempt: Annotated[int | None, Query(ge=1)] = None) -> Response:
    """What the run changed, or what one contract did or tried."""
    return document(reading.diff(_named(position) if attempt else position, attempt))


@router.get("/runs/{run_id}/logs/{digest}", response_model=shapes.Log)
def log(reading: TheRun, digest: Annotated[str, Path(pattern="^[0-9a-f]{32}$")]) -> Response:
    """The output or trajectory that the report names by this digest."""
    return document(log_of(reading.folder, digest))


@router.get("/runs/{run_id}/live", response_model=shapes.Log)
def live(reading: TheRun, position: Named) -> Response:
    """The latest output of a contract that is running."""
    output = read_live(reading.folder, reading.records[position].terms.id)
    return document({"text": (output or b"").decode(errors="replace")})


@router.post("/runs/{run_id}/cancel", response_model=shapes.Run)
def cancel(desk: TheDesk, folder: Folder) -> Response:
    """Answers once the run's sandboxes are dead."""
    return document(desk.cancel(folder))


@router.post("/runs/{run_id}/resume", status_code=202, response_model=shapes.Run)
def resume(desk: TheDesk, folder: Folder, asked: requests.Resume | None = None) -> Response:
    asked = asked or requests.Resume()
    budget = asked.model_dump(include=set(requests.Budget.model_fields), exclude_none=True)
    return document(desk.go_on(folder, Resumption(failed=asked.failed, repeat=tuple(asked.repeat), budget=budget)), 202)


@router.post("/runs/{run_id}/apply", status_code=202, response_model=shapes.Run)
def apply(desk: TheDesk, folder: Folder, asked: requests.Apply | None = None) -> Response:
    asked = asked or requests.Apply()
    return document(desk.go_on(folder, Resumption("apply", branch=asked.branch, partial=asked.partial)), 202)


@router.post("/runs/{run_id}/undo", status_code=202, response_model=shapes.Run)
def undo(desk: TheDesk, folder: Folder) -> Response:
    return document(desk.go_on(folder, Resumption("undo")), 202)


@router.post("/runs/{run_id}/answer", status_code=202, response_model=shapes.Run)
def answer(desk: TheDesk, folder: Folder, asked: requests.Answer) -> Response:
    return document(desk.answer(folder, asked), 202)


@router.post("/runs/{run_id}/amend", status_code=202, response_model=shapes.Run)
def amend(desk: TheDesk, folder: Folder, asked: requests.Amend) -> Response:
    """Change what a task asks for."""
    return document(desk.amend(folder, asked.text), 202)
