"""The web application: the API, the dashboard's files, health and metrics, all behind the access check."""

import sqlite3
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from ...sandbox.store import StoreError
from ..errors import MeaError
from ..events import RunStatus
from ..ledger import DamagedLedgerError
from .access import Access, AccessCheck
from .desk import Desk
from .routes import TheDesk, document, router

STATIC = Path(__file__).parent / "static"


def application(desk: Desk, access: Access) -> AccessCheck:
    # The pages that show the schema load scripts from elsewhere, so only the schema itself is served.
    app = FastAPI(
        title="mea", version=version("mea-runtime"), openapi_url="/api/openapi.json", docs_url=None, redoc_url=None
    )
    app.state.desk = desk
    # This only describes the token. `AccessCheck` checks it, for every path.
    bearer = [Depends(HTTPBearer(auto_error=False))]
    app.include_router(router, dependencies=bearer)
    app.get("/metrics", response_class=Response, dependencies=bearer)(metrics)
    app.get("/healthz")(health)
    app.get("/", include_in_schema=False)(lambda: FileResponse(STATIC / "index.html"))
    app.mount("/static", StaticFiles(directory=STATIC))
    for kind in (MeaError, StoreError, OSError, sqlite3.Error, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _problem)
    return AccessCheck(app, access)


async def health() -> dict[str, str]:
    return {"status": "ok"}


def metrics(desk: TheDesk) -> Response:
    """In the text format of Prometheus."""
    runs, registry = list(desk.catalogue.runs()), prometheus.CollectorRegistry()
    statuses = Counter(run["status"] for run in runs)
    by_status = prometheus.Gauge("mea_runs", "Runs, by status.", ["status"], registry=registry)
    for status in get_args(RunStatus):
        by_status.labels(status).set(statuses[status])
    for name, meaning, value in (
        ("mea_queue_waiting", "Runs that wait for their turn.", desk.queue.waiting),
        ("mea_queue_running", "Runs that the service is driving.", desk.queue.under_way),
        ("mea_queue_limit", "How many it drives at once.", desk.queue.at_once),
        ("mea_contracts", "Contracts of all runs.", sum(run["contracts"] for run in runs)),
        ("mea_contracts_verified", "Those that are verified.", sum(run["verified"] for run in runs)),
        ("mea_contracts_failed", "Those that did not land.", sum(run["failed"] for run in runs)),
    ):
        prometheus.Gauge(name, meaning, registry=registry).set(value)
    return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)


def _mistake(found: dict[str, Any]) -> str:
    if found["type"] == "json_invalid":
        return f"The body is not JSON: {found['ctx']['error']} at character {found['loc'][-1] + 1}."
    source, *path = map(str, found["loc"])
    if found["type"] == "extra_forbidden":
        return f"{'.'.join(path)}: this key is unknown; /api/openapi.json lists the keys"
    # A path also names each type that was tried, such as `dict[str,any]`.
    keys = [step for step in path if not step.startswith(("constrained-", "dict["))]
    return f"{'.'.join(keys) or source}: {found['msg']}"


async def _problem(_request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return document({"error": "\n".join(map(_mistake, error.errors()[:10]))}, 422)
    if isinstance(error, HTTPException):
        response = document({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, OSError | sqlite3.Error):
        return document({"error": f"The service can't use its files: {error}."}, 503)
    damaged = isinstance(error, DamagedLedgerError | StoreError)
    return document({"error": str(error)}, 409 if damaged else getattr(error, "status", 422))
