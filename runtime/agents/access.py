"""The driver's side of using an agent: are the settings usable, where is the key, and is the program there?"""

import os
import re
import shutil
from collections.abc import Mapping
from urllib.parse import urlsplit

from ...adapters.protocol import Access, Adapter, Settings, SettingsError
from ...adapters.registry import find
from ..errors import MeaError


def adapter_for(settings: Settings) -> Adapter:
    try:
        return find(settings.agent)
    except SettingsError as error:
        raise MeaError(str(error)) from error


def resolve(
    settings: Settings, environ: Mapping[str, str] = os.environ, *, max_cost: float | None = None
) -> Access | None:
    """The model's address and key, for `AgentRequest.access`, or None for an agent that needs no model.

    Raises `MeaError` for bad settings, a missing key, or a `max_cost` that can't be enforced. It is cheap, and a
    stored login may be renewed at any time, so call it for each session.
    """
    adapter = adapter_for(settings)
    _check(settings)
    try:
        access = adapter.access(settings, environ)
    except SettingsError as error:
        raise MeaError(str(error)) from error
    if access is None:
        return None
    if not _is_url(access.upstream):
        raise MeaError(
            f"The base URL for {settings.agent} must be like https://host/path, without a password or a query."
        )
    if access.key and not re.fullmatch(r"[ -~]+", access.key):
        raise MeaError(f"The key in {access.source} holds a line break or a character that no key has. Set it again.")
    if max_cost is not None and not settings.prices and not getattr(adapter, "CAPS_COST", False):
        raise MeaError(f"A limit on cost needs `prices` for {settings.agent}. Set them, or limit tokens instead.")
    return access


def require_installed(settings: Settings, environ: Mapping[str, str] = os.environ) -> None:
    """Raises `MeaError` unless the agent is on this host's PATH. Skip it for an image, or a cluster's other nodes."""
    adapter = adapter_for(settings)
    if adapter.PROGRAM and not shutil.which(adapter.PROGRAM, path=environ.get("PATH")):
        raise MeaError(not_installed(adapter))


def not_installed(adapter: Adapter) -> str:
    return f"`{adapter.PROGRAM}` is not on PATH. Install it where the agent runs, with: {adapter.INSTALL}"


def _check(settings: Settings) -> None:
    if settings.key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", settings.key_env, re.ASCII):
        raise MeaError("`key_env` must be the name of a variable, such as OPENAI_API_KEY, and not the key itself.")
    names = [server.name for server in settings.mcp]
    for name in names:
        if not re.fullmatch(r"[\w-]{1,32}", name, re.ASCII) or names.count(name) > 1:
            raise MeaError(f"The MCP server {name!r} needs a name of its own, of up to 32 letters, digits, - and _.")


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        fits = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return False
    return bool(fits) and not re.search(r"[^!-~]|[?#]", text) and "@" not in url.netloc
