"""A model server on loopback that follows a script, on Anthropic's wire and both of OpenAI's.

    def script(talk):
        return Say(talk.results[-1]) if talk.results else Run("ls")

    with Model(script) as model:
        settings = model.settings("codex")  # Its key is in the variable KEY_ENV; `ENVIRON` holds it.

A script sees only the conversation so far, so one server takes many conversations at once.
"""

import itertools
import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mea.adapters.protocol import Settings

KEY_ENV = "SCRIPTED_KEY"
KEY = "sk-made-up-4f9c2e7b1d"
ENVIRON = {KEY_ENV: KEY}
INPUT, CACHED, OUTPUT = 100, 40, 10
"""The tokens of every answer. The input includes the cached."""

_WIRES = {"/messages": "anthropic", "/chat/completions": "chat", "/responses": "responses"}
_SHELLS = {"Bash", "bash", "shell", "terminal", "exec", "exec_command"}
_ids = itertools.count()


@dataclass
class Run:
    """Run a shell command, with whichever tool the agent has for that."""

    command: str


@dataclass
class Call:
    """Call the tool whose name ends like this, offered or not."""

    tool: str
    arguments: dict = field(default_factory=dict)


@dataclass
class Say:
    text: str
    cut_short: bool = False


def Reply(value):
    return Say(json.dumps(value))


@dataclass
class Refuse:
    text: str = "I can't help with that."


@dataclass
class Status:
    code: int
    retry_after: float | None = None


class BreakOff:
    """Send the first half of an answer."""


class Stall:
    """Never answer."""


def steps(*script):
    """A script that takes one step for each tool result so far, and stays on the last."""
    return lambda talk: script[min(len(talk.results), len(script) - 1)]


def _text(content):
    if isinstance(content, list):
        return "\n".join(block.get("text", "") for block in content)
    return content or ""


class Talk:
    """One request: `prompt` is all that the user said, `results` each tool's output, `tools` the offer by name."""

    def __init__(self, wire, body, headers):
        self.wire, self.body, self.headers, self.model = wire, body, headers, body.get("model")
        self.text = json.dumps(body, ensure_ascii=False)
        messages = body.get("messages") or body.get("input") or []
        self.prompt = "\n".join(_text(m.get("content")) for m in messages if m.get("role") == "user")
        self.results = [result for message in messages for result in self._results(message)]
        offered = [*(body.get("tools") or []), *(tool for message in messages for tool in message.get("tools", []))]
        self.tools = {}
        for tool in offered:
            for inner in tool.get("tools") or [tool.get("function", tool)]:
                namespace = {"namespace": tool["name"]} if "tools" in tool else {}
                self.tools[inner.get("name") or inner["type"]] = inner | namespace

    @staticmethod
    def _results(message):
        if message.get("role") == "tool":
            return [_text(message["content"])]
        if message.get("type", "").endswith("call_output"):
            return [_text(message["output"])]
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        return [_text(block.get("content")) for block in blocks if block.get("type") == "tool_result"]

    def call_for(self, step):
        """The tool and its arguments, which for Codex's own models are a JavaScript program."""
        in_code = self.tools.get("exec", {}).get("type") == "custom"
        if isinstance(step, Call):
            name = next((name for name in self.tools if name.endswith(step.tool)), step.tool)
            return self.tools.get(name, {}) | {"name": name}, step.arguments
        if in_code:
            arguments = json.dumps({"cmd": step.command})
            return self.tools["exec"], f"text((await tools.exec_command({arguments})).output)"
        name = next((name for name in self.tools if name in _SHELLS), "shell")
        tool = self.tools.get(name, {}) | {"name": name}
        schema = tool.get("parameters") or tool.get("input_schema") or {}
        arguments = dict.fromkeys(schema.get("required", []), "a step")
        return tool, arguments | {"cmd" if name == "exec_command" else "command": step.command}


def _anthropic(talk, step):
    block, stop = {"type": "text", "text": getattr(step, "text", "")}, "end_turn"
    start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    if isinstance(step, Run | Call):
        tool, arguments = talk.call_for(step)
        block = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": tool["name"], "input": arguments}
        start, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        stop = "tool_use"
    elif isinstance(step, Refuse) or step.cut_short:
        stop = "refusal" if isinstance(step, Refuse) else "max_tokens"
    usage = {"input_tokens": INPUT - CACHED, "cache_read_input_tokens": CACHED, "output_tokens": OUTPUT}
    message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": talk.model}
    return message | {"content": [block], "stop_reason": stop, "usage": usage}, [
        {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": OUTPUT}},
        {"type": "message_stop"},
    ]


def _chat(talk, step):
    if isinstance(step, Run | Call):
        tool, arguments = talk.call_for(step)
        function = {"name": tool["name"], "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{next(_ids)}", "type": "function", "function": function}
        message, stop = {"content": None, "tool_calls": [call]}, "tool_calls"
    elif isinstance(step, Refuse):
        message, stop = {"content": None, "refusal": step.text}, "content_filter"
    else:
        message, stop = {"content": step.text}, "length" if step.cut_short else "stop"
    message["role"] = "assistant"
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
    base = {"id": f"chat_{next(_ids)}", "object": "chat.completion.chunk", "created": 1, "model": talk.model}
    whole = {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": stop}]}
    asked = talk.body.get("stream_options", {}).get("include_usage")
    return base | whole | {"usage": usage}, [
        base | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        base | {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}]},
        *([base | {"choices": [], "usage": usage}] if asked else []),
        "[DONE]",
    ]


def _responses(talk, step):
    item, deltas = {"id": f"item_{next(_ids)}", "status": "completed"}, []
    if isinstance(step, Run | Call):
        tool, arguments = talk.call_for(step)
        item |= {"call_id": f"call_{next(_ids)}"} | {key: tool[key] for key in ("name", "namespace") if key in tool}
        if isinstance(arguments, str):
            item |= {"type": "custom_tool_call", "input": arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(arguments)}
    elif isinstance(step, Refuse):
        item |= {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": step.text}]}
    else:
        part = {"type": "output_text", "text": step.text, "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": [part]}
        deltas = [{"type": "response.output_text.delta", "item_id": item["id"], "output_index": 0, "delta": step.text}]
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    usage["input_tokens_details"] = {"cached_tokens": CACHED}
    base = {"id": f"resp_{next(_ids)}", "object": "response", "created_at": 1, "model": talk.model}
    whole = base | {"status": "completed", "output": [item], "usage": usage}
    if getattr(step, "cut_short", False):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return whole, [
        {"type": "response.created", "response": base | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | ({"content": []} if deltas else {})},
        *deltas,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": f"response.{whole['status']}", "response": whole},
    ]


def answer(talk, step):
    """The content type and the body that say `step` on the talk's wire."""
    whole, events = {"anthropic": _anthropic, "chat": _chat, "responses": _responses}[talk.wire](talk, step)
    if not talk.body.get("stream"):
        return "application/json", json.dumps(whole).encode()
    lines = [
        (f"event: {event['type']}\n" if talk.wire != "chat" else "")
        + f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
        for event in events
    ]
    return "text/event-stream", "".join(lines).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self._send(404, "application/json", b"{}")

    def do_POST(self):
        model, body = self.server, self._body()
        wire = next((wire for end, wire in _WIRES.items() if self.path.partition("?")[0].endswith(end)), None)
        if not wire:
            return self.do_GET()
        model.keys.add(self.headers["x-api-key"] or (self.headers["authorization"] or "").removeprefix("Bearer "))
        model.talks.append(talk := Talk(wire, json.loads(body), self.headers))
        try:
            step = model.script(talk)
        except Exception as error:
            model.faults.append(error)
            step = Status(403)
        if isinstance(step, Stall):
            self.close_connection = True
            return model.closing.wait()
        if isinstance(step, Status):
            kind = {401: "authentication_error", 429: "rate_limit_error"}.get(step.code, "api_error")
            error = {"type": "error", "error": {"type": kind, "message": f"scripted {kind}"}}
            return self._send(step.code, "application/json", json.dumps(error).encode(), step.retry_after)
        if isinstance(step, BreakOff):
            kind, whole = answer(talk, Say("All is well, except"))
            return self._send(200, kind, whole[: len(whole) // 2])
        return self._send(200, *answer(talk, step))

    def _body(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _send(self, status, kind, body, retry_after=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if retry_after is not None:
            self.send_header("Retry-After", f"{retry_after:g}")
        self.end_headers()
        self.wfile.write(body)


class Model(ThreadingHTTPServer):
    """`talks` has every request, and `keys` every key that came with one. A script's exception is raised on exit."""

    request_queue_size = 128

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.talks, self.keys, self.faults = script, [], set(), []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.closing = threading.Event()

    def settings(self, agent, **more):
        model = "claude-sonnet-4-5" if agent == "claude_code" else "scripted"
        return Settings(**{"agent": agent, "model": model, "base_url": self.url, "key_env": KEY_ENV} | more)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # An agent may be killed at any moment.
            self.faults.append(sys.exception())

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.closing.set()
        self.shutdown()
        self.server_close()
        if self.faults:
            raise self.faults[0]
