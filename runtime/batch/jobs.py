"""Reads a batch: JSON Lines, or one JSON list. A bad job is a result of its own, so that it stops no other."""

import codecs
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from ..errors import MeaError
from ..plans.file import load_plan, parse_plan, without_repeats
from ..plans.models import Plan
from ..plans.values import shown

MAX_FILE_BYTES = 64 * 2**20
MAX_JOBS = 100_000
MAX_ID = 200


class BatchJob(BaseModel):
    """A project and what to do to it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = ""
    """`parse_job` derives a missing one from the rest, so that it survives the moving of lines."""
    project: str | None = None
    git: str | None = None
    ref: str | None = None
    """A branch, tag or commit of `git`."""
    plan: str | dict[str, Any] | None = None
    """A plan file's path, or the plan itself."""
    task: str | dict[str, Any] | None = None
    """A task's text, or a plan's whole `task` table."""
    agent: str | None = None
    model: str | None = None
    max_rounds: int | None = None

    @field_validator("id", mode="before")
    @classmethod
    def _number_as_text(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @field_validator("project", "git", "ref", "plan")
    @classmethod
    def _usable(cls, value: Any) -> Any:
        if isinstance(value, str) and (not value.strip() or "\0" in value):
            raise ValueError("it is empty, or holds a null character")
        if isinstance(value, str):
            os.fsencode(value)
        return value

    @model_validator(mode="after")
    def _whole(self) -> Self:
        for one, other in (("project", "git"), ("plan", "task")):
            if (getattr(self, one) is None) == (getattr(self, other) is None):
                raise ValueError(f"give exactly one of {one!r} and {other!r}")
        for key, owner in (("ref", "git"), ("agent", "task"), ("model", "task"), ("max_rounds", "task")):
            if getattr(self, key) is not None and getattr(self, owner) is None:
                raise ValueError(f"{key!r} goes only with {owner!r}")
        if len(self.id) > MAX_ID or not self.id.isprintable():
            raise ValueError(f"an id is at most {MAX_ID} printable characters")
        if self.git and (self.git.startswith("-") or "::" in self.git.partition("/")[0].partition("[")[0]):
            raise ValueError("'git' is a URL or a path, and not an option or a remote helper")
        if self.ref and self.ref.startswith("-"):
            raise ValueError("'ref' is a branch, a tag or a commit")
        return self

    @property
    def digest(self) -> str:
        """Changes with what the line asks for."""
        asked = self.model_dump(exclude={"id"}, exclude_none=True)
        return hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()[:12]

    def load(self, folder: Path) -> Plan:
        """The job's plan. A relative path starts at `folder`. Raises `MeaError`."""
        if isinstance(self.plan, str):
            return load_plan(folder / os.path.expanduser(self.plan))
        if self.plan is not None:
            return parse_plan(self.plan, "its plan")
        table = self.task if isinstance(self.task, dict) else {"text": self.task}
        beside = self.model_dump(include={"agent", "model", "max_rounds"}, exclude_none=True)
        return parse_plan({"task": table | beside}, "its task")


@dataclass(frozen=True)
class BadJob:
    id: str
    """Where it is, such as `line 3`."""
    reason: str


def read_jobs(path: str | os.PathLike[str]) -> list[BatchJob | BadJob]:
    """Raises `MeaError` if the file as a whole is of no use."""
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise MeaError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    content = content.removeprefix(codecs.BOM_UTF8)
    found = list(islice(_items(content) if content.lstrip().startswith(b"[") else _lines(content), MAX_JOBS + 1))
    if len(found) > MAX_JOBS:
        raise MeaError(f"{path} is over the limit of {MAX_JOBS:,} jobs. Split it.")
    if not (jobs := parse_jobs(found)):
        raise MeaError(f"{path} has no jobs. `mea batch --help` shows what a line holds.")
    if isinstance(first := jobs[0], BadJob) and all(isinstance(job, BadJob) for job in jobs):
        raise MeaError(f"Nothing in {path} is a job. {first.id.capitalize()}: {first.reason}.")
    return jobs


def _lines(content: bytes) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith((b"#", b"//")):
            yield (place := f"line {number}"), _decoded(place, line.rstrip(b", \t"))


def _items(content: bytes) -> Iterator[tuple[str, Any]]:
    items = _decoded("the list", content)
    if isinstance(items, BadJob):
        return iter([(items.id, items)])
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _decoded(place: str, text: bytes) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"), object_pairs_hook=without_repeats)
    except UnicodeDecodeError:
        return BadJob(place, "it is not UTF-8 text; save the file as UTF-8")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column" if error.lineno > 1 else "column"
        return BadJob(place, f"it is not JSON: {error.msg} at {where} {error.colno}; write each job on one line")
    except (ValueError, RecursionError) as error:
        return BadJob(place, f"it can't be read: {error}")


def parse_jobs(found: Iterable[tuple[str, Any]]) -> list[BatchJob | BadJob]:
    """From each job's place and value. The ids are unique."""
    jobs: list[BatchJob | BadJob] = []
    first: dict[str, str] = {}
    for place, value in found:
        job = value if isinstance(value, BadJob) else parse_job(place, value)
        if (earlier := first.setdefault(job.id, place)) != place:
            job = BadJob(place, f"{earlier} is already the job {shown(job.id)}; give each its own 'id'")
        jobs.append(job)
    return jobs


def parse_job(place: str, value: Any) -> BatchJob | BadJob:
    if not isinstance(value, dict):
        return BadJob(place, "a job is one JSON object, with 'project' or 'git', and 'plan' or 'task'")
    try:
        job = BatchJob.model_validate(value)
        return job if job.id else job.model_copy(update={"id": f"job-{job.digest}"})
    except ValidationError as error:
        return BadJob(place, _problem(error))
    except (ValueError, RecursionError) as error:
        return BadJob(place, f"it can't be read: {error}")


def _problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False)[0]
    key = f"key {shown(problem['loc'][0])}: " if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        return f"{key}it is unknown; the keys are {', '.join(BatchJob.model_fields)}"
    return key + str(problem.get("ctx", {}).get("error", problem["msg"]))
