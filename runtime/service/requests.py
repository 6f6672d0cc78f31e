"""What a client may send."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ..api import MAX_JOBS
from ..batch.jobs import MAX_ID

MAX_BATCH = 1000

_Text = Annotated[str, Field(min_length=1, max_length=100_000)]
_Name = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Settings(_Request):
    jobs: int | None = Field(
        default=None, ge=1, le=MAX_JOBS, description="Contracts at once. The service's own limit caps it."
    )
    apply: bool = True
    atomic: bool = False
    limit: int | None = Field(default=None, ge=1, le=10**9, description="Only the first items of each `each`.")


class Submission(Settings):
    """A project, and one of `plan`, `toml` and `task`."""

    project: _Name = Field(default=".", description="A folder on the service's machine.")
    plan: _Name | dict[str, Any] | None = Field(
        default=None, description="The plan, or its file's path from the project."
    )
    toml: str | None = Field(default=None, description="The plan as TOML text.")
    task: _Text | dict[str, Any] | None = Field(
        default=None, description="A task's text, or a plan's whole `task` table."
    )
    agent: Annotated[str, Field(max_length=MAX_ID)] | None = None
    model: Annotated[str, Field(max_length=MAX_ID)] | None = None
    max_rounds: int | None = None


class BatchSubmission(_Request):
    jobs: list[Any] = Field(min_length=1, max_length=MAX_BATCH, description="Each is a line of a batch file.")
    settings: Settings = Settings()


class Budget(_Request):
    max_rounds: int | None = Field(default=None, ge=1, le=10**9)
    max_tokens: int | None = Field(default=None, ge=1, le=10**15)
    max_cost: float | None = Field(default=None, gt=0, le=10**9)
    max_seconds: float | None = Field(default=None, gt=0, le=10**9)


class Resume(Budget):
    """A `max_` key gives the run a new budget."""

    failed: bool = Field(default=False, description="Give what did not land another turn.")
    repeat: list[_Name] = Field(default=[], max_length=1000, description="Run these again, whatever they did outside.")


class Apply(_Request):
    branch: _Name | None = Field(default=None, description="Write a new git branch, and leave the folder as it is.")
    partial: bool = False


class Answer(_Request):
    text: _Text
    question: _Name | None = Field(default=None, description="Its id or its contract's. Needed if several are open.")


class Amend(_Request):
    text: _Text
