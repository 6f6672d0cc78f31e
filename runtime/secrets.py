"""Secrets: what a name in `secrets` means, and its value from the driver's environment."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..sandbox.gateway.mask import SHORTEST
from .errors import MeaError

if TYPE_CHECKING:
    from .plans.models import Plan


@dataclass(frozen=True, slots=True)
class Api:
    """Where the gateway sends a key, and how."""

    upstream: str
    base_url: str
    """The variable that tells clients where the API is."""
    header: str = "Authorization"
    prefix: str = "Bearer "


WELL_KNOWN = {
    "ANTHROPIC_API_KEY": Api("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "x-api-key", ""),
    "ANTHROPIC_AUTH_TOKEN": Api("https://api.anthropic.com", "ANTHROPIC_BASE_URL"),
    "GEMINI_API_KEY": Api("https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key", ""),
    "OPENAI_API_KEY": Api("https://api.openai.com/v1", "OPENAI_BASE_URL"),
    "OPENROUTER_API_KEY": Api("https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL"),
}


@dataclass(frozen=True, slots=True)
class Key:
    """A secret with its value, as it travels in a job."""

    name: str
    value: str = field(repr=False)
    api: Api | None
    """None for a plain variable."""


def api_for(name: str, plan: "Plan") -> Api | None:
    """The plan's table decides, then the user's own base URL variable, then what is well known."""
    table, known = plan.secret.get(name), WELL_KNOWN.get(name)
    if table and table.plain:
        return None
    usual = known or Api("", f"{name}_BASE_URL")
    given = table.model_dump(exclude_none=True, exclude={"plain"}) if table else {}
    if "header" in given:
        given.setdefault("prefix", "Bearer " if given["header"].lower() == "authorization" else "")
    upstream = given.get("upstream") or _users_upstream(usual.base_url) or usual.upstream
    return Api(upstream, *(given.get(key, getattr(usual, key)) for key in ("base_url", "header", "prefix")))


def _users_upstream(variable: str) -> str | None:
    from .plans.values import url

    try:
        return url(value) if (value := os.environ.get(variable)) else None
    except ValueError as error:
        raise MeaError(f"The variable {variable} is wrong: {error}.") from None


def keys_for(names: tuple[str, ...], plan: "Plan") -> tuple[Key, ...]:
    keys = tuple(_key(name, api_for(name, plan)) for name in names)
    owners: dict[str, str] = {}
    for key in keys:
        if key.api and (other := owners.setdefault(key.api.base_url, key.name)) != key.name:
            raise MeaError(f"The secrets {other} and {key.name} both set {key.api.base_url}. Give a contract only one.")
    return keys


def _key(name: str, api: Api | None) -> Key:
    value = os.environ.get(name, "")
    if not value.strip():
        raise MeaError(f"The plan needs the secret {name}, which is not set. Export it before you start mea.")
    if len(value.strip()) < SHORTEST:
        raise MeaError(f"The secret {name} is under {SHORTEST} characters, too short to mask. Put it in `env` instead.")
    if api and not value.strip().isprintable():
        raise MeaError(f"The secret {name} holds a control character, so it can't be sent in a header. Set it again.")
    return Key(name, value.strip() if api else value, api)
