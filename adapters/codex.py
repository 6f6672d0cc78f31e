"""Codex, as `codex exec`."""

import base64
import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import providers
from .protocol import RETRIES, Access, Channel, End, Event, Invocation, Settings, SettingsError, Task
from .values import at, number, record, text_of

PROGRAM = "codex"
INSTALL = "npm install -g @openai/codex"

_KEYS = ("CODEX_API_KEY", *providers.OPENAI_KEYS)
_SUBSCRIPTION = "https://chatgpt.com/backend-api/codex"
_FLAGS = "exec --json --skip-git-repo-check --ephemeral --ignore-rules --dangerously-bypass-approvals-and-sandbox -"
_NEVER = "hooks apps plugins remote_plugin tool_suggest unbounded_connection_retries enable_request_compression"
_TOOLS = "shell_tool unified_exec view_image goals sleep_tool image_generation browser_use computer_use"


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    wire = providers.wire_of(settings, ("responses",))
    chosen = settings.key_env or settings.base_url or any(environ.get(name) for name in (*_KEYS, "OPENAI_BASE_URL"))
    if not chosen and (login := _login(environ)):
        return login
    remedy = " With a subscription, run `codex -c cli_auth_credentials_store=file login`."
    return providers.lookup(settings, environ, wire, _KEYS, remedy)


def _login(environ: Mapping[str, str]) -> Access | None:
    """What `codex login` stored. The refresh token is left alone: using it would log the user's own Codex out."""
    path = Path(environ.get("CODEX_HOME") or Path(environ.get("HOME") or Path.home(), ".codex"), "auth.json")
    try:
        stored = record(path.read_bytes())
    except OSError:
        return None
    match stored:
        case {"OPENAI_API_KEY": str(key)} if key and stored.get("auth_mode") != "chatgpt":
            return Access("responses", "https://api.openai.com/v1", key, str(path))
        case {"tokens": {"access_token": str(token), "account_id": str(account)}}:
            if _has_expired(token):
                raise SettingsError(f"The login in {path} has expired. Run `codex login` to renew it.")
            return Access("responses", _SUBSCRIPTION, token, str(path), headers={"ChatGPT-Account-ID": account})
    return None


def _has_expired(token: str) -> bool:
    try:
        expiry = number(record(base64.urlsafe_b64decode(token.split(".")[1] + "==")).get("exp"))
    except (IndexError, ValueError):
        return False
    return expiry is not None and expiry < time.time()


def invocation(task: Task) -> Invocation:
    assert task.model
    provider = {
        "name": "mea",
        "base_url": task.model.upstream,
        "env_key": "MEA_MODEL_KEY",
        "wire_api": "responses",
        "http_headers": task.model.headers,
        "request_max_retries": RETRIES,
        "stream_max_retries": RETRIES,
    }
    off = _NEVER.split() + (_TOOLS.split() if task.role == "manager" else [])
    servers = providers.mcp_table(task.settings)
    config = {
        "model": task.settings.model,
        "model_reasoning_effort": task.settings.effort,
        "model_provider": "mea",
        "model_providers": {"mea": provider},
        "mcp_servers": {name: {**server, "required": True} for name, server in servers.items()},
        "features": dict.fromkeys(off, False),
        "analytics": {"enabled": False},
        "check_for_update_on_startup": False,
        "web_search": "disabled",  # It runs at the provider, past the list of hosts.
        "allow_login_shell": False,  # A login shell would replace PATH.
    }
    if task.role != "executor":
        config |= {"project_doc_max_bytes": 0, "skills": {"include_instructions": False}, "agents": {"enabled": False}}
    text = "".join(f"{name} = {_toml(value)}\n" for name, value in config.items() if value is not None)
    return Invocation((PROGRAM, *_FLAGS.split()), {"MEA_MODEL_KEY": task.model.key or ""}, {".codex/config.toml": text})


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(name)} = {_toml(inner)}" for name, inner in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    channel.send(task.briefing, last=True)
    reply = ""
    for line in channel.records():
        match line:
            case {"type": "item.started" | "item.completed" as stage, "item": dict(item)}:
                for event in _item(item, stage == "item.completed"):
                    reply = event.text if event.kind == "message" else "" if event.kind == "tool_call" else reply
                    yield event
            case {"type": "error", "message": str(message)}:
                yield Event("notice", message)
            case {"type": "turn.completed"}:
                yield End("finished", reply)
            case {"type": "turn.failed"}:
                yield End("crashed", text_of(at(line, "error", "message")))
    if failed := re.search(r"required MCP servers failed to initialize: ([\w-]+)", channel.errors()):
        yield End("tool_error", f"the MCP server {failed[1]} did not start")


def _item(item: dict[str, Any], done: bool) -> Iterator[Event]:
    call, failed = text_of(item.get("id")), item.get("status") == "failed"
    match item.get("type"), done:
        case "agent_message", True:
            yield Event("message", text_of(item.get("text")))
        case "reasoning", True:
            yield Event("thinking", text_of(item.get("text")))
        case "error", True:
            yield Event("notice", text_of(item.get("message")))
        case "command_execution", False:
            yield Event("tool_call", text_of(item.get("command")), "shell", call)
        case "command_execution", True:
            yield Event("tool_result", text_of(item.get("aggregated_output")), "shell", call, failed)
        case "mcp_tool_call", False:
            yield Event("tool_call", text_of(item.get("arguments")), text_of(item.get("tool")), call)
        case "mcp_tool_call", True:
            output = at(item, "result", "content") or item.get("error")
            yield Event("tool_result", text_of(output), text_of(item.get("tool")), call, failed)
        case "file_change", True:
            yield Event("tool_call", text_of(item.get("changes")), "edit", call)
            yield Event("tool_result", text_of(item.get("status")), "edit", call, failed)
