"""Finds a model's address and key in the settings and the user's variables."""

from collections.abc import Mapping

from .protocol import Access, Settings, SettingsError, Task, Wire

ANTHROPIC_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
OPENAI_KEYS = ("OPENAI_API_KEY",)
_BEARERS = ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")


def wire_of(settings: Settings, wires: tuple[Wire, ...]) -> Wire:
    if settings.wire and settings.wire not in wires:
        raise SettingsError(f"{settings.agent} can't use the wire {settings.wire!r}. Choose from: {', '.join(wires)}.")
    is_claude = (settings.model or "").startswith("claude") and not settings.base_url
    return settings.wire or ("anthropic" if is_claude and "anthropic" in wires else wires[0])


def lookup(
    settings: Settings, environ: Mapping[str, str], wire: Wire, keys: tuple[str, ...] = (), remedy: str = ""
) -> Access:
    """The usual variables belong to the usual provider, so they are never sent to a `base_url` unless named."""
    if wire == "anthropic":
        upstream, keys = environ.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com", keys or ANTHROPIC_KEYS
    else:
        upstream, keys = environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1", keys or OPENAI_KEYS
    upstream = (settings.base_url or upstream).rstrip("/")
    if wire == "anthropic":
        upstream = upstream.removesuffix("/v1")
    names = (settings.key_env,) if settings.key_env else () if settings.base_url else keys
    source = next((name for name in names if environ.get(name, "").strip()), None)
    if names and not source:
        raise SettingsError(f"{settings.agent} has no key: set {' or '.join(names)}.{remedy}")
    key = environ[source].strip() if source else None
    if wire == "anthropic" and source not in _BEARERS:
        return Access(wire, upstream, key, source, "x-api-key", "")
    return Access(wire, upstream, key, source)


def for_named_model(settings: Settings, environ: Mapping[str, str], wires: tuple[Wire, ...]) -> Access:
    """For an agent that has no model of its own."""
    if not settings.model:
        raise SettingsError(f"{settings.agent} needs a model: set `model` to its name at the provider.")
    remedy = " For a local model, set `base_url`." if not settings.key_env else ""
    return lookup(settings, environ, wire_of(settings, wires), remedy=remedy)


def for_command(settings: Settings, environ: Mapping[str, str]) -> Access | None:
    """For the user's own command, which gets a model only if the settings say where it is or which key to use."""
    if not (settings.command or "").strip():
        raise SettingsError(f"The agent {settings.agent} needs `command`: the shell command that starts it.")
    if not (settings.key_env or settings.base_url or settings.wire):
        return None
    wires: tuple[Wire, ...] = ("chat", "anthropic", "responses")
    if settings.key_env in (*ANTHROPIC_KEYS, *_BEARERS):
        wires = ("anthropic", "chat", "responses")
    return lookup(settings, environ, wire_of(settings, wires))


def variables(task: Task) -> dict[str, str]:
    """What the user's own command is told: mea's variables, and those that the providers' SDKs read."""
    settings = task.settings
    env = {"MEA_ROLE": task.role, "MEA_PROJECT": task.project}
    env |= {"MEA_MODEL": settings.model or "", "MEA_EFFORT": settings.effort or ""}
    if model := task.model:
        provider = "ANTHROPIC" if model.wire == "anthropic" else "OPENAI"
        env |= dict.fromkeys(("MEA_MODEL_URL", f"{provider}_BASE_URL"), model.upstream)
        usual = model.source if model.source in _BEARERS else f"{provider}_API_KEY"
        env |= dict.fromkeys(("MEA_MODEL_KEY", usual, settings.key_env or usual), model.key or "")
    return env


def mcp_table(settings: Settings) -> dict[str, dict[str, object]]:
    """The servers in the form that most agents' configuration shares."""
    return {s.name: {"command": s.command, "args": list(s.args), "env": dict(s.env)} for s in settings.mcp}
