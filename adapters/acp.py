"""Any agent that speaks the Agent Client Protocol on its standard streams."""

import json
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from . import providers, shell
from .protocol import TEXT_LIMIT, TOO_LONG, Access, Channel, End, Event, Invocation, Settings, Task
from .values import at, items, number, text_of

PROGRAM = None
INSTALL = ""

_MOST_PENDING = 100


class _Failed(Exception):
    """The agent answered with an error, or not at all."""


def access(settings: Settings, environ: Mapping[str, str]) -> Access | None:
    return providers.for_command(settings, environ)


def invocation(task: Task) -> Invocation:
    return Invocation(shell.argv(task.settings.command or ""), providers.variables(task))


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    client = _Client(channel, may_use_tools=task.role != "manager")
    servers = [
        {
            "name": s.name,
            "command": s.command,
            "args": s.args,
            "env": [{"name": n, "value": v} for n, v in s.env.items()],
        }
        for s in task.settings.mcp
    ]
    try:
        # No capability is offered, so the agent uses its own tools, inside the sandbox.
        yield from client.call("initialize", protocolVersion=1, clientCapabilities={})
        session = yield from client.call("session/new", cwd=task.folder, mcpServers=servers)
        prompt = [{"type": "text", "text": task.briefing}]
        result = yield from client.call("session/prompt", sessionId=at(session, "sessionId"), prompt=prompt)
    except _Failed as error:
        yield from client.flush()
        yield End("crashed", str(error), client.cost)
        return
    yield from client.flush()
    match at(result, "stopReason"):
        case "end_turn":
            yield End("finished", client.reply, client.cost)
        case "refusal":
            yield End("refused", client.reply, client.cost)
        case other:
            yield End("crashed", f"it stopped early: {text_of(other)}", client.cost)


class _Client:
    def __init__(self, channel: Channel, may_use_tools: bool) -> None:
        self._channel = channel
        self._records = channel.records()
        self._answer = "allow" if may_use_tools else "reject"
        self._chunks: list[str] = []
        self._size = 0
        self._pending: dict[str, dict[str, str]] = {}
        self._thinking = False
        self.reply = ""
        self.cost: float | None = None

    def call(self, method: str, **params: object) -> Generator[Event, None, Any]:
        self._send(id=method, method=method, params=params)
        for record in self._records:
            match record:
                case {"method": "session/update"}:
                    yield from self._update(at(record, "params", "update"))
                case {"method": "session/request_permission", "id": str() | int() as asked}:
                    self._send(id=asked, result={"outcome": self._permission(items(at(record, "params", "options")))})
                case {"method": _, "id": str() | int() as asked}:
                    self._send(id=asked, error={"code": -32601, "message": "Method not found"})
                case {"id": answered, "result": result} if answered == method:
                    return result
                case {"id": answered, "error": error} if answered == method:
                    raise _Failed(f"{method} failed: {text_of(error)}")
        raise _Failed(f"it did not answer {method}")

    def _send(self, **message: object) -> None:
        self._channel.send(json.dumps({"jsonrpc": "2.0", **message}) + "\n")

    def _permission(self, options: list[Any]) -> dict[str, str]:
        for option in options:
            if text_of(at(option, "kind")).startswith(self._answer):
                return {"outcome": "selected", "optionId": text_of(at(option, "optionId"))}
        return {"outcome": "cancelled"}

    def _update(self, update: Any) -> Iterator[Event]:
        call = text_of(at(update, "toolCallId"))
        match kind := at(update, "sessionUpdate"):
            case "agent_message_chunk" | "agent_thought_chunk":
                if self._thinking != (kind == "agent_thought_chunk"):
                    yield from self.flush()
                    self._thinking = not self._thinking
                self._chunks.append(text := text_of(at(update, "content", "text")))
                self._size += len(text) + 1
                if self._size > TEXT_LIMIT:
                    raise _Failed(TOO_LONG)
            case "tool_call":
                yield from self.flush()
                self.reply, self._size = "", 0
                self._pending[call] = {}
            case "usage_update" if at(update, "cost", "currency") == "USD":
                self.cost = number(at(update, "cost", "amount")) or None
        status = at(update, "status")
        if (known := self._pending.pop(call, None)) is not None:
            known |= {name: text_of(value) for name in ("kind", "title", "rawInput") if (value := at(update, name))}
            is_small = sum(map(len, (call, *known.values()))) < TEXT_LIMIT / _MOST_PENDING
            if status == "pending" and is_small and len(self._pending) < _MOST_PENDING:  # Its input may yet come.
                self._pending[call] = known
            else:
                yield Event("tool_call", known.get("rawInput", known.get("title", "")), known.get("kind", "tool"), call)
        if status in ("completed", "failed"):
            output = [at(block, "content") or block for block in items(at(update, "content"))]
            yield Event("tool_result", text_of(output or at(update, "rawOutput")), None, call, status == "failed")

    def flush(self) -> Iterator[Event]:
        text, self._chunks = "".join(self._chunks), []
        text = text if self.reply else text.lstrip("\n")
        if text:
            self.reply += "" if self._thinking else text
            yield Event("thinking" if self._thinking else "message", text)
