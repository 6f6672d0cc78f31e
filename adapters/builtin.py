"""mea's own small agent. Its loop runs in the worker and its tools in the sandbox, which needs only `sh`."""

import json
import random
from collections.abc import Iterator, Mapping

from . import providers
from .conversation import Anthropic, Chat, Conversation
from .protocol import RETRIES, Access, Channel, End, Event, Invocation, Settings, Task
from .toolbox import Toolbox, ToolError
from .values import record, text_of
from .wires import may_pass

PROGRAM = None
INSTALL = ""

_MOST_TURNS = 500
_SYSTEM = (
    "You work alone: nobody will answer a question. Use your tools, if you have any, until the task is done. "
    "A message without a tool call is your final reply."
)


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    return providers.for_named_model(settings, environ, ("chat", "anthropic"))


def invocation(task: Task) -> Invocation:
    return Invocation(("/bin/sh", "-s"))


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    try:
        yield from _loop(task, channel, Toolbox(task, channel))
    except ToolError as error:
        yield End("tool_error", str(error))
    except RecursionError:
        yield End("crashed", "the model's answer is nested too deeply to send back")


def _loop(task: Task, channel: Channel, toolbox: Toolbox) -> Iterator[Event | End]:
    assert task.model
    kind = Anthropic if task.model.wire == "anthropic" else Chat
    conversation = kind(task.settings, _SYSTEM, task.briefing, toolbox.tools)
    for _ in range(_MOST_TURNS):
        status, body = _ask(task.model, channel, conversation)
        response = record(body)
        if status != 200 or not ("choices" in response or "content" in response):
            yield End("crashed", f"the answer (HTTP {status}) is not a model's: {body[:500].decode(errors='replace')}")
            return
        text, calls = conversation.hear(response)
        if text:
            yield Event("message", text)
        if not calls:
            yield End("finished", text)
            return
        for call in calls:
            yield Event("tool_call", text_of(call.arguments), call.tool, call.id)
            result = toolbox.use(call.tool, call.arguments)
            yield Event("tool_result", result.text, call.tool, call.id, result.failed)
            conversation.answer(call, result)
    yield End("over_budget", f"it was not done after {_MOST_TURNS} model calls")


def _ask(model: Access, channel: Channel, conversation: Conversation) -> tuple[int, bytes]:
    headers = {model.header: f"{model.prefix}{model.key}", "Content-Type": "application/json", **conversation.headers}
    body = json.dumps(conversation.request()).encode()
    attempt = 0
    while True:
        status, retry_after, answer = channel.post(conversation.path, headers, body)
        delay = retry_after if retry_after is not None else 2**attempt * random.uniform(0.5, 1)
        if not (may_pass(status) and attempt < RETRIES and channel.pause(delay)):
            return status, answer
        attempt += 1
