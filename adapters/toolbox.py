"""The built-in agent's tools: a shell and MCP servers, all reached through one `sh` in the sandbox."""

import json
import secrets
import shlex
from typing import Any, NamedTuple

from .protocol import FOLDER, TEXT_LIMIT, Channel, McpServer, Task
from .values import at, items, number, record, text_of

_SHOWN = 30_000
"""Bytes of a tool's output that the model sees: its head and its tail."""
_SECONDS = 600
_MOST_PAGES = 100


class Tool(NamedTuple):
    name: str
    description: str
    schema: Any


class Result(NamedTuple):
    text: str
    failed: bool = False
    images: tuple[tuple[str, str], ...] = ()
    """Each is a media type and base64."""


class ToolError(Exception):
    """A tool is broken, so the session can't go on."""


_SHELL = Tool(
    "shell",
    "Run a command in a new shell, and get its output and exit status. Use it to read and edit files too.",
    {
        "type": "object",
        "properties": {
            "command": {"type": "string"},
            "timeout": {"type": "integer", "description": f"Seconds; {_SECONDS} by default."},
        },
        "required": ["command"],
    },
)


class Toolbox:
    def __init__(self, task: Task, channel: Channel) -> None:
        self._channel = channel
        self._remote: dict[str, tuple[str, str]] = {}
        self._requests = 0
        self.tools = [] if task.role == "manager" else [_SHELL]
        for server in task.settings.mcp:
            self._start(server)

    def use(self, tool: str, arguments: Any) -> Result:
        if tool in self._remote:
            return self._use_remote(*self._remote[tool], arguments)
        if tool != "shell" or not self.tools:
            return Result(f"There is no tool named {tool}.", failed=True)
        if not isinstance(command := at(arguments, "command"), str) or "\0" in command:
            return Result('Give a JSON object with the string "command", without NUL characters.', failed=True)
        seconds = int(number(at(arguments, "timeout")) or 0) or _SECONDS
        limited = f"$(command -v timeout >/dev/null && echo timeout -s KILL {seconds})"
        output, status = self._run(
            f"printf %s {shlex.quote(command)} >{FOLDER}/command && "
            f'{limited} "$(command -v bash || echo sh)" {FOLDER}/command </dev/null 2>&1',
            _SHOWN,
        )
        return Result(f"{output}\n[exit status {status}]", failed=status != "0")

    def _run(self, script: str, limit: int) -> tuple[str, str]:
        """The script's output, cut in the middle to `limit`, and its exit status."""
        mark = secrets.token_hex(16)
        self._channel.send(f"{script}\nprintf '\\n{mark} %s\\n' $?\n")
        kept, dropped, start = bytearray(), 0, mark.encode()
        while not (line := self._channel.line() or b"").startswith(start):
            if not line:
                raise ToolError("its shell ended")
            kept += line
            if (excess := len(kept) - limit) > 0:
                del kept[limit // 2 : limit // 2 + excess]
                dropped += excess
        if dropped:
            kept[limit // 2 : limit // 2] = b"\n[%d bytes left out]\n" % dropped
        return kept[:-1].decode(errors="replace"), line[len(start) :].decode(errors="replace").strip()

    def _start(self, server: McpServer) -> None:
        """Its pipes are open both ways, so they outlive each exchange. Once it has ended, every line read is empty."""
        pipe = f"{FOLDER}/mcp-{server.name}"
        argv = ["env", *[f"{name}={value}" for name, value in server.env.items()], server.command, *server.args]
        serve = f"{shlex.join(argv)}; cat <{pipe}.in >/dev/null & while echo; do :; done"
        self._run(f"mkfifo {pipe}.in {pipe}.out; {{ {serve}; }} <>{pipe}.in 1<>{pipe}.out &", _SHOWN)
        client = {"name": "mea", "version": "1"}
        self._ask(server.name, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self._tell(server.name, method="notifications/initialized")
        page: dict[str, Any] = {}
        for _ in range(_MOST_PAGES):
            listing = self._ask(server.name, "tools/list", **page).get("result")
            for tool in items(at(listing, "tools")):
                name = f"{server.name}__{text_of(at(tool, 'name'))}"
                self._remote[name] = server.name, text_of(at(tool, "name"))
                self.tools.append(Tool(name, text_of(at(tool, "description")), at(tool, "inputSchema")))
            if not (cursor := at(listing, "nextCursor")):
                return
            page = {"cursor": cursor}
        raise ToolError(f"the MCP server {server.name} lists more than {_MOST_PAGES} pages of tools")

    def _use_remote(self, server: str, tool: str, arguments: Any) -> Result:
        answer = self._ask(server, "tools/call", name=tool, arguments=arguments)
        content = items(at(answer, "result", "content"))
        images = [(text_of(at(b, "mimeType")), text_of(at(b, "data"))) for b in content if at(b, "type") == "image"]
        text = text_of(answer.get("error") or content)
        if len(text) > _SHOWN:
            text = f"{text[: _SHOWN // 2]}\n[{len(text) - _SHOWN} characters left out]\n{text[-_SHOWN // 2 :]}"
        return Result(text, bool(answer.get("error") or at(answer, "result", "isError")), tuple(images))

    def _tell(self, server: str, **message: object) -> None:
        line = shlex.quote(json.dumps({"jsonrpc": "2.0", **message}))
        self._channel.send(f"printf '%s\\n' {line} >{FOLDER}/mcp-{server}.in\n")

    def _ask(self, server: str, method: str, **params: object) -> dict[str, Any]:
        self._requests += 1
        self._tell(server, id=self._requests, method=method, params=params)
        # What commands left running in the background may print before the line.
        read = f"IFS= read -r line <{FOLDER}/mcp-{server}.out; printf '\\n%s' \"$line\""
        while line := self._run(read, TEXT_LIMIT)[0].rpartition("\n")[2]:
            match record(line):
                case {"method": _, "id": str() | int() as asked}:
                    self._tell(server, id=asked, result={})  # Only a ping can come: no capability was offered.
                case {"id": self._requests} as answer:
                    return answer
        raise ToolError(f"the MCP server {server} ended before it answered {method}")
