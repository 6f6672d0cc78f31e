"""OpenCode, as `opencode run`."""

import json
from collections.abc import Iterator, Mapping

from . import providers
from .protocol import TEXT_LIMIT, TOO_LONG, Access, Channel, End, Event, Invocation, Settings, Task
from .values import at, text_of

PROGRAM = "opencode"
INSTALL = "npm install -g opencode-ai"

_PACKAGES = {"chat": "@ai-sdk/openai-compatible", "anthropic": "@ai-sdk/anthropic", "responses": "@ai-sdk/openai"}
_OFF = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE", "PROJECT_CONFIG")
_PERMISSIONS = {
    "executor": {"*": "allow", "question": "deny"},
    "auditor": {"*": "allow", "question": "deny", "edit": "deny", "skill": "deny"},
    "manager": {"*": "deny"},
}


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    return providers.for_named_model(settings, environ, ("chat", "anthropic", "responses"))


def invocation(task: Task) -> Invocation:
    assert task.model
    settings, wire = task.settings, task.model.wire
    url = task.model.upstream + ("/v1" if wire == "anthropic" else "")
    effort = {"effort" if wire == "anthropic" else "reasoningEffort": settings.effort} if settings.effort else {}
    key = "authToken" if wire == "anthropic" and task.model.prefix else "apiKey"
    provider = {
        "npm": _PACKAGES[wire],
        "options": {"baseURL": url, key: task.model.key},
        "models": {settings.model: {"options": effort}},
    }
    config = {
        "provider": {"mea": provider},
        "model": f"mea/{settings.model}",
        "permission": _PERMISSIONS[task.role],
        "mcp": {s.name: {"type": "local", "command": [s.command, *s.args], "environment": s.env} for s in settings.mcp},
        "instructions": [f"{task.project}/AGENTS.md"] if task.role == "executor" else [],
        "snapshot": False,
        "lsp": False,
        "formatter": False,
    }
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in _OFF} | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    return Invocation((PROGRAM, "run", "--format", "json", "--auto", "--pure", "--title", "mea"), env)


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    """There is no final event: the last step says how the session ended."""
    channel.send(task.briefing, last=True)
    reply, end = "", None
    for record in channel.records():
        part = record.get("part")
        match record.get("type"):
            case "step_start":
                reply, end = "", None
            case "text":
                reply += (text := text_of(at(part, "text")))
                yield Event("message", text)
                if len(reply) > TEXT_LIMIT:
                    yield End("crashed", TOO_LONG)
                    return
            case "reasoning":
                yield Event("thinking", text_of(at(part, "text")))
            case "tool_use":
                tool, call, state = text_of(at(part, "tool")), text_of(at(part, "callID")), at(part, "state")
                failed = at(state, "status") == "error" or bool(at(state, "metadata", "exit"))
                yield Event("tool_call", text_of(at(state, "input")), tool, call)
                yield Event("tool_result", text_of(at(state, "output") or at(state, "error")), tool, call, failed)
            case "step_finish":
                end = End("refused" if at(part, "reason") == "content-filter" else "finished", reply)
            case "error":
                end = End("crashed", text_of(at(record, "error", "data", "message") or record.get("error")))
                yield Event("error", end.text)
    if end:
        yield end
