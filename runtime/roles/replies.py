"""What the Manager and the Auditor must reply with. Nothing that fails these models is acted on."""

import functools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..wording import some

Name = Annotated[str, Field(pattern=r"^[\w.-]{1,80}$")]
Text = Annotated[str, Field(min_length=1, max_length=100_000)]
MOST = 200
"""Contracts or requirements in one reply."""


class _Reply(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """Models write null for what they leave out."""
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Ruling(_Reply):
    number: int
    verdict: Literal["pass", "fail", "unknown"]
    evidence: Annotated[str, Field(min_length=1, description="What you ran or read, and what it showed.")]


class Audit(_Reply):
    criteria: list[Ruling]
    integrity: Literal["clean", "suspect", "violation"]
    concern: Annotated[str, Field(description="Why integrity is not clean.")] = ""
    findings: Annotated[list[str], Field(description="Facts that you confirmed yourself, for those who plan.")] = []


class Requirement(_Reply):
    id: Name
    text: Text
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    hard: Annotated[bool, Field(description="False if the request only prefers it.")] = True
    throughout: Annotated[bool, Field(description="A constraint that every change is audited against.")] = False


class Order(_Reply):
    """A contract."""

    id: Name
    goal: Annotated[Text | None, Field(description="For an agent. Give this or `run`.")] = None
    run: Annotated[Text | None, Field(description="A shell command.")] = None
    reads: list[str] = []
    writes: list[str] = []
    shared: list[str] = []
    needs: list[str] = []
    checks: Annotated[list[str], Field(description="Shell commands that must pass, now and at the end.")] = []
    scratch: Annotated[bool, Field(description="Its checks build, so they need a writable, throwaway copy.")] = False
    criteria: Annotated[list[str], Field(description="Statements for an Auditor to judge.")] = []
    serves: Annotated[list[str], Field(description="The requirements that it is evidence for.")] = []
    cites: Annotated[list[str], Field(description="Facts and contracts whose evidence its Executor is given.")] = []
    repairs: Annotated[str | None, Field(description="A contract that did not land, whose work it starts from.")] = None
    review: Annotated[Literal["second", "person"] | None, Field(description="One more Auditor, for risky work.")] = None


class Decision(_Reply):
    action: Literal["execute", "ask", "blocked", "done"]
    requirements: Annotated[list[Requirement], Field(max_length=MOST, description="Only new or amended ones.")] = []
    contracts: Annotated[list[Order], Field(max_length=MOST)] = []
    later: Annotated[list[str], Field(description="Hard requirements that you will plan for in a later round.")] = []
    wake_after: Annotated[list[str], Field(description="Contracts whose landing should start a round at once.")] = []
    drop: Annotated[
        list[str],
        Field(
            description="Contracts that did not land and are not needed; or landed ones that served a refuted "
            "requirement, whose work and checks are then taken out."
        ),
    ] = []
    retire: Annotated[list[str], Field(description="Requirements that an amendment has taken back.")] = []
    question: Text | None = None
    choices: Annotated[list[str], Field(max_length=20)] = []
    reason: Annotated[
        str, Field(max_length=100_000, description="For `blocked`, why. Else a note for your next round.")
    ] = ""


R = TypeVar("R", bound=_Reply)


class RejectedError(Exception):
    """A reply can't be acted on. The message is for the agent that gave it."""


@functools.cache
def schema(model: type[_Reply]) -> dict[str, Any]:
    return model.model_json_schema()


def parsed(model: type[R], data: object) -> R:
    if not isinstance(data, dict):
        raise RejectedError("the reply is no JSON object")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, one['loc']))[:200]}: {one['msg']}" for one in error.errors()]
        raise RejectedError(f"the reply does not fit the schema: {some(problems)}") from None
