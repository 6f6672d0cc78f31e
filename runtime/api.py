"""Running a plan from Python."""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from .errors import MeaError
from .events import Options
from .grants import require
from .home import project_root
from .plans.file import load_plan, parse_plan
from .plans.models import Plan
from .reports.models import Report
from .reports.report import load_report
from .session import Observer, Session
from .tasks import run_blocking

MAX_JOBS = 4096
AGENTS_AT_ONCE = 8

_NOT_OPTIONS = ("limit", "observer", "accept_grants")

PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """The flags of `mea run`, and `observer`."""

    jobs: int | None
    sandbox: str
    snapshots: Literal["auto", "overlay", "copy"] | None
    image: str | None
    ray: str | None
    apply: bool
    atomic: bool
    reuse: bool
    limit: int | None
    accept_grants: bool
    observer: Observer | None


def as_plan(plan: PlanSource) -> Plan:
    if isinstance(plan, Plan):
        return plan
    return parse_plan(dict(plan), "the plan") if isinstance(plan, Mapping) else load_plan(plan)


def _default_jobs(ray: str | None, plan: Plan | None) -> int:
    if ray and ray != "local":
        return 0
    # Agents spend their time waiting for a model.
    waits = plan and (plan.task or any(contract.goal for contract in plan.contracts))
    return max(os.cpu_count() or 1, AGENTS_AT_ONCE if waits else 1)


def as_options(settings: Mapping[str, Any], plan: Plan | None = None) -> Options:
    given = {key: value for key, value in settings.items() if value is not None and key not in _NOT_OPTIONS}
    defaults = {
        "jobs": _default_jobs(settings.get("ray"), plan),
        "snapshots": os.environ.get("MEA_SNAPSHOTS") or "auto",
    }
    try:
        options = msgspec.convert(defaults | given, Options)
    except msgspec.ValidationError as error:
        raise MeaError(f"A setting of the run is wrong: {error}.") from None
    if "jobs" in given and not 1 <= options.jobs <= MAX_JOBS:
        raise MeaError(f"The number of jobs must be from 1 to {MAX_JOBS}, not {options.jobs}.")
    if (limit := settings.get("limit")) is not None and limit < 1:
        raise MeaError(f"The limit must be at least 1, not {limit}.")
    return options


async def run_async(plan: PlanSource, project: str | os.PathLike[str] = ".", **settings: Unpack[Settings]) -> Report:
    """Run a plan, given as a model, a dict or a file, on a project.

    Work that fails is in the report. `MeaError` means bad input, or that nothing could start. Cancelling the task
    kills the sandboxes and ends the run as `cancelled`.
    """
    options = as_options(settings, loaded := as_plan(plan))
    root = project_root(project)
    if isinstance(plan, str | os.PathLike):
        remedy = "If you trust it with them, pass `accept_grants=True`."
        require(loaded, root, os.fspath(plan), lambda _: settings.get("accept_grants") is True, remedy)
    session = Session(root, settings.get("observer"))
    await session.start(loaded, options, settings.get("limit"))
    assert session.folder
    return load_report(session.folder, session.state)


def run(plan: PlanSource, project: str | os.PathLike[str] = ".", **settings: Unpack[Settings]) -> Report:
    """`run_async`, for code that is not asynchronous."""
    return run_blocking(run_async(plan, project, **settings))
