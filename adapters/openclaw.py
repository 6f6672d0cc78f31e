"""OpenClaw, as `openclaw agent exec`. It prints one summary at the end, so its tool calls are not in the trajectory."""

import json
from collections.abc import Iterator, Mapping

from . import providers
from .protocol import FOLDER, TOO_LONG, Access, Channel, End, Event, Invocation, Settings, Task
from .values import at, number, record, text_of

PROGRAM = "openclaw"
INSTALL = "npm install -g openclaw"

_APIS = {"chat": "openai-completions", "anthropic": "anthropic-messages", "responses": "openai-responses"}
_FLAGS = f"agent exec --config {FOLDER}/openclaw.json --message-file - --json --code-mode direct --timeout 0"
_TOOLS = {
    "executor": {},
    "auditor": {"deny": ["write", "edit", "apply_patch"], "fs": {"workspaceOnly": False}},
    "manager": {"deny": ["*"]},
}


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    return providers.for_named_model(settings, environ, ("chat", "anthropic", "responses"))


def invocation(task: Task) -> Invocation:
    assert task.model
    settings = task.settings
    model = {"id": settings.model, "name": settings.model, "reasoning": bool(settings.effort)}
    if task.model.wire == "chat":
        model["compat"] = {"supportsUsageInStreaming": True, "supportsReasoningEffort": True}
    provider = {"baseUrl": task.model.upstream, "apiKey": task.model.key, "api": _APIS[task.model.wire]}
    config = {
        "models": {"providers": {"mea": {**provider, "models": [model]}}},
        "agents": {"defaults": {"model": {"primary": f"mea/{settings.model}"}}},
        "tools": {"toolSearch": False, **_TOOLS[task.role]},  # So that MCP tools are offered as they are.
        "mcp": {"servers": providers.mcp_table(settings)},
    }
    effort = [f"--thinking={settings.effort}"] if settings.effort else []
    argv = (PROGRAM, *_FLAGS.split(), *effort)
    return Invocation(argv, {"OPENCLAW_NO_AUTO_UPDATE": "1"}, {f"{FOLDER}/openclaw.json": json.dumps(config)})


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    channel.send(task.briefing, last=True)
    summary = record(printed := channel.rest())
    cost = number(summary.get("costUsd")) or None  # It reports 0 for a model that it has no prices for.
    if tools := summary.get("toolSummary"):
        yield Event("notice", f"tools used: {text_of(tools)}")
    if summary.get("ok") is True:
        yield Event("message", reply := text_of(summary.get("final")))
        yield End("finished", reply, cost)
    elif summary:
        yield End("crashed", text_of(at(summary, "error", "message")), cost)
    elif printed is None:
        yield End("crashed", TOO_LONG)
