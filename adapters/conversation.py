"""The built-in agent's conversation, in the form that each wire takes."""

from typing import Any, NamedTuple

from .protocol import Settings
from .toolbox import Result, Tool
from .values import at, items, record, text_of


class Call(NamedTuple):
    id: str
    tool: str
    arguments: Any


class Chat:
    path = "/chat/completions"

    def __init__(self, settings: Settings, system: str, prompt: str, tools: list[Tool]) -> None:
        self.headers: dict[str, str] = {}
        self._messages: list[Any] = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        self._images: list[Any] = []
        functions = [{"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in tools]
        self._options = {
            "model": settings.model,
            "reasoning_effort": settings.effort,
            "tools": [{"type": "function", "function": function} for function in functions],
        }

    def request(self) -> dict[str, Any]:
        if self._images:  # A tool's message holds only text here.
            self._messages.append({"role": "user", "content": self._images})
            self._images = []
        return {name: value for name, value in self._options.items() if value} | {"messages": self._messages}

    def hear(self, response: dict[str, Any]) -> tuple[str, list[Call]]:
        message = at(response, "choices", 0, "message")
        self._messages.append(message)
        return text_of(at(message, "content")), [
            Call(
                text_of(at(call, "id")),
                text_of(at(call, "function", "name")),
                record(text_of(at(call, "function", "arguments"))),
            )
            for call in items(at(message, "tool_calls"))
        ]

    def answer(self, call: Call, result: Result) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call.id, "content": result.text})
        for kind, data in result.images:
            self._images.append({"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}})


class Anthropic:
    path = "/v1/messages"

    def __init__(self, settings: Settings, system: str, prompt: str, tools: list[Tool]) -> None:
        self.headers = {"anthropic-version": "2023-06-01"}
        self._messages: list[Any] = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
        self._options = {
            "model": settings.model,
            "max_tokens": 16000,
            "system": system,
            "output_config": settings.effort and {"effort": settings.effort},
            "tools": [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in tools],
        }

    def request(self) -> dict[str, Any]:
        """The last block is marked, so that the next call reads all before it from the provider's cache."""
        *earlier, last = self._messages
        blocks = [*last["content"][:-1], {**last["content"][-1], "cache_control": {"type": "ephemeral"}}]
        options = {name: value for name, value in self._options.items() if value}
        return options | {"messages": [*earlier, {"role": "user", "content": blocks}]}

    def hear(self, response: dict[str, Any]) -> tuple[str, list[Call]]:
        blocks = items(response.get("content"))
        self._messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": []}]
        text = "".join(text_of(at(block, "text")) for block in blocks)
        uses = [block for block in blocks if at(block, "type") == "tool_use"]
        return text, [Call(text_of(at(use, "id")), text_of(at(use, "name")), at(use, "input")) for use in uses]

    def answer(self, call: Call, result: Result) -> None:
        content: list[Any] = [{"type": "text", "text": result.text or "[no output]"}]
        for kind, data in result.images:
            content.append({"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}})
        block = {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result.failed}
        self._messages[-1]["content"].append(block)


Conversation = Chat | Anthropic
