"""Putting a plan together from a file and from flags, and the file that `mea init` writes."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import MeaError
from ..wording import quoted
from . import flags, output

if TYPE_CHECKING:
    from ..plans.models import Plan

CONFIG = "mea.toml"
_TEXT_BYTES = 4_000_000
_KEY_VARIABLE = "MEA_API_KEY"

_TEMPLATE = """\
# Settings for `mea run --task`. This is a plan without contracts, and flags override it.

# Commands that must pass on every tree that lands, and paths that no contract may change.
# A guard sees the project read-only, unless it has `scratch`.
# guards = ["python -m pytest -q", { run = "npm run build", scratch = true }]
# protect = ["tests/**"]

[agents]
agent = "%s"  # claude_code, codex, opencode, openclaw, hermes, acp, command or builtin
# model = "..."
# effort = "medium"
# base_url = "http://localhost:11434/v1"  # another provider, or a local model
# key_env = "MY_API_KEY"                  # the variable that holds its key

# The same keys for one role: manager, executor, auditor or second_auditor.
# [agents.executor]
# retry_model = "..."  # for an attempt after a failure
# timeout = 1800
# mcp.browser = { command = "my-mcp-server", args = ["--headless"] }

# [task]
# max_rounds = 25

# [budget]
# tokens = 5_000_000
# cost = 20       # dollars
# seconds = 7200

# What the Manager's contracts get. It can grant nothing more.
# [defaults]
# writes = ["src/**", "docs/**"]      # the most that they may write
# network = ["packages.example.com"]  # without it, they can add no dependency
# review = "second"                   # or "person"

# Dependencies, built in a sandbox, and again for a branch that changes an input.
# [setup]
# run = "npm ci"
# inputs = ["package.json", "package-lock.json", ".npmrc"]
# outputs = ["node_modules"]
# network = ["packages.example.com"]
"""


def init(project: flags.Project = ".") -> None:
    """Write a commented mea.toml, with the settings for tasks."""
    import shutil

    from ...adapters.registry import OWN, find
    from ..home import project_root

    agent = next((name for name in OWN if shutil.which(find(name).PROGRAM or "")), "builtin")
    path = project_root(project) / CONFIG
    try:
        with path.open("x") as file:
            file.write(_TEMPLATE % agent)
    except FileExistsError:
        raise MeaError(f"{path} already exists. Edit it, or remove it first.") from None
    output.show([[f"Wrote {path}, with the agent {agent}. Next: mea run --task 'What you want done'"]])


def config_of(project: str, task: str | None) -> str | None:
    if not (task and task.strip()):
        raise MeaError("Give a plan file, or a task with --task. See `mea run --help`.")
    return path if os.path.exists(path := os.path.join(project, CONFIG)) else None


def text_or_file(text: str) -> str:
    if not text.startswith("@"):
        return text
    try:
        with open(os.path.expanduser(text[1:]), "rb") as file:
            data = file.read(_TEXT_BYTES + 1)
    except OSError as error:
        raise MeaError(
            f"A leading @ names a file, and {quoted(text[1:])} can't be read: {error.strerror}. "
            "If it is the text itself, put a space before the @."
        ) from None
    if len(data) > _TEXT_BYTES:
        raise MeaError(f"{text[1:]} is over the limit of {_TEXT_BYTES:,} bytes for a task.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise MeaError(f"{text[1:]} is not UTF-8 text. Save it as UTF-8.") from None


def key_variable(name: str | None, key: str | None) -> str | None:
    """A key from the command line is kept out of the plan, which is stored."""
    if key:
        os.environ[name := name or _KEY_VARIABLE] = key
    return name


def role(
    agent: str | None, model: str | None, effort: str | None, timeout: float | None, mcp: list[str] | None = None
) -> dict[str, Any]:
    servers = {name: server for path in mcp or () for name, server in _servers(path).items()}
    return {"agent": agent, "model": model, "effort": effort, "timeout": timeout, "mcp": servers}


def _servers(path: str) -> dict[str, Any]:
    """From Claude Code's JSON or Codex's TOML."""
    from ..plans.file import read_tables

    tables = read_tables(path)
    servers = tables.get("mcpServers") or tables.get("mcp_servers") if isinstance(tables, dict) else None
    if not isinstance(servers, dict) or not all(isinstance(one, dict) and "command" in one for one in servers.values()):
        raise MeaError(f"{path} needs `mcpServers` or `mcp_servers`, each with the `command` that starts it.")
    return {name: {key: one[key] for key in ("command", "args", "env") if key in one} for name, one in servers.items()}


def assemble(source: str | None, given: Mapping[str, Any], accept: "Callable[[Plan], None]") -> "Plan":
    """`accept` is shown all but what the user's own flags grant."""
    from ..plans.file import parse_plan, read_tables

    tables, name = read_tables(source) if source else {}, source or "mea run"
    if not isinstance(tables, dict) or not (given := _pruned(given)):
        accept(plan := parse_plan(tables, name))
        return plan
    if isinstance(tables.get("task"), str):
        tables["task"] = {"text": tables["task"]}
    plan = parse_plan(_merged(tables, given), name)
    if source:
        written = tables.get("agents") or {}
        # The user's own key is still a grant where the file decides where it goes.
        is_directed = any(isinstance(table, dict) and table.get("base_url") for table in (written, *written.values()))
        own = ("base_url",) if is_directed else ("base_url", "key_env")
        agents = {key: value for key, value in given.get("agents", {}).items() if key not in own}
        accept(parse_plan(_merged(tables, _pruned({**given, "agents": agents, "defaults": None})), name))
    return plan


def _pruned(table: Mapping[str, Any]) -> dict[str, Any]:
    inner = {key: _pruned(value) if isinstance(value, dict) and key != "mcp" else value for key, value in table.items()}
    return {key: value for key, value in inner.items() if value}


def _merged(written: Any, given: Any) -> Any:
    """Tables merge and lists add up. Naming another agent drops what was written for the first."""
    if isinstance(given, list):
        return [*(written if isinstance(written, list) else [written] if written else []), *given]
    if not (isinstance(written, dict) and isinstance(given, dict)):
        return given
    if written.get("agent", given.get("agent")) != given.get("agent", written.get("agent")):
        from ..roles.settings import OF_ONE_AGENT

        written = {key: value for key, value in written.items() if key not in OF_ONE_AGENT}
    return written | {key: _merged(written.get(key), value) for key, value in given.items()}
