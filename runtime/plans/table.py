"""What all tables of a plan have in common."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from . import rules


class Table(BaseModel):
    # Schemas are built on first use, so commands that read no plan don't pay for them.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _accept(cls, data: Any) -> Any:
        return rules.known_keys(data, cls._keys()) if isinstance(data, Mapping) else data

    @classmethod
    def _keys(cls) -> Mapping[str, object]:
        return cls.model_fields
