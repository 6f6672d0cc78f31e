"""Claude Code, as `claude -p`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from . import providers
from .protocol import FOLDER, RETRIES, Access, Channel, End, Event, Invocation, Settings, Task
from .values import at, items, number, text_of

PROGRAM = "claude"
INSTALL = "npm install -g @anthropic-ai/claude-code"
CAPS_COST = True

_KEYS = (*providers.ANTHROPIC_KEYS, "CLAUDE_CODE_OAUTH_TOKEN")
_FLAGS = (
    "-p --output-format stream-json --verbose --dangerously-skip-permissions --no-session-persistence "
    "--disallowedTools WebSearch "  # It runs at the provider, past the list of hosts.
    f"--strict-mcp-config --mcp-config {FOLDER}/mcp.json --settings {FOLDER}/settings.json"
)
_ROLES = {
    "executor": ("--setting-sources", "project"),  # For the project's CLAUDE.md and skills.
    "auditor": ("--setting-sources", "", "--disable-slash-commands", "--tools", "Bash,Read,Grep,Glob"),
    "manager": ("--setting-sources", "", "--disable-slash-commands", "--tools", ""),
}


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    remedy = " With a subscription, `claude setup-token` prints a value for CLAUDE_CODE_OAUTH_TOKEN."
    return providers.lookup(settings, environ, providers.wire_of(settings, ("anthropic",)), _KEYS, remedy)


def invocation(task: Task) -> Invocation:
    assert task.model
    settings = task.settings
    env = {
        "ANTHROPIC_BASE_URL": task.model.upstream,
        task.model.source if task.model.source in _KEYS else _KEYS[0]: task.model.key or "",
        "IS_SANDBOX": "1",
        "CLAUDE_CODE_MAX_RETRIES": str(RETRIES),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    }
    if task.role != "executor":
        env |= {"CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1", "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1"}
    options = {"model": settings.model, "effort": settings.effort, "max-budget-usd": task.max_cost}
    # Otherwise a server's tools are found only through a search tool, which an Auditor lacks.
    servers = {name: {**server, "alwaysLoad": True} for name, server in providers.mcp_table(settings).items()}
    files = {
        f"{FOLDER}/mcp.json": json.dumps({"mcpServers": servers}),
        # The variables are repeated here to outrank those in the project's settings.
        f"{FOLDER}/settings.json": json.dumps({"disableAllHooks": True, "env": env}),
    }
    chosen = [f"--{name}={value}" for name, value in options.items() if value]
    return Invocation((PROGRAM, *_FLAGS.split(), *chosen, *_ROLES[task.role]), env, files)


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    channel.send(task.briefing, last=True)
    for record in channel.records():
        match record:
            case {"type": "system", "subtype": "init", "mcp_servers": list(servers)}:
                if failed := [text_of(at(server, "name")) for server in servers if at(server, "status") == "failed"]:
                    yield End("tool_error", f"the MCP server {failed[0]} did not start")
                    return
            case {"type": "assistant" | "user" as speaker}:
                for block in items(at(record, "message", "content")):
                    yield from _block(speaker, block)
            case {"type": "result"}:
                yield _end(record)


def _block(speaker: str, block: Any) -> Iterator[Event]:
    match block:
        case {"type": "text", "text": str(text)} if speaker == "assistant":
            yield Event("message", text)
        case {"type": "thinking", "thinking": str(text)}:
            yield Event("thinking", text)
        case {"type": "tool_use", "name": str(name), "id": str(call)}:
            yield Event("tool_call", text_of(at(block, "input")), name, call)
        case {"type": "tool_result", "tool_use_id": str(call)}:
            yield Event("tool_result", text_of(at(block, "content")), None, call, bool(at(block, "is_error")))


def _end(result: dict[str, Any]) -> End:
    text, cost = text_of(result.get("result")), number(result.get("total_cost_usd"))
    if result.get("stop_reason") == "refusal":
        return End("refused", text, cost)
    if result.get("subtype") == "error_max_budget_usd":
        return End("over_budget", "it reached its limit on cost", cost)
    if result.get("is_error") or result.get("subtype") != "success":
        return End("crashed", text or text_of(result.get("errors") or result.get("subtype")), cost)
    return End("finished", text, cost)
