"""Any command as an agent: the prompt on standard input and in a file, and the reply on standard output."""

import json
from collections.abc import Iterator, Mapping

from . import providers, shell
from .protocol import FOLDER, TOO_LONG, Access, Channel, End, Event, Invocation, Settings, Task

PROGRAM = None
INSTALL = ""

_PROMPT = f"{FOLDER}/prompt.txt"
_MCP = f"{FOLDER}/mcp.json"


def access(settings: Settings, environ: Mapping[str, str]) -> Access | None:
    return providers.for_command(settings, environ)


def invocation(task: Task) -> Invocation:
    env = providers.variables(task) | {"MEA_PROMPT_FILE": _PROMPT}
    env["MEA_SCHEMA"] = "" if task.schema is None else json.dumps(task.schema)
    files = {}
    if task.settings.mcp:
        env["MEA_MCP_FILE"] = _MCP
        files[_MCP] = json.dumps({"mcpServers": providers.mcp_table(task.settings)})
    saving = shell.argv(f'command -p cat >{_PROMPT} && exec "$@" <{_PROMPT}')
    return Invocation((*saving, "sh", *shell.argv(task.settings.command or "")), env, files)


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    channel.send(task.prompt, last=True)
    if (reply := channel.rest()) is None:
        yield End("crashed", f"{TOO_LONG}; print logs on standard error")
    else:
        if reply:
            yield Event("message", reply)
        yield End("finished", reply)
