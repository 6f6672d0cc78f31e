"""Reads JSON that an agent or a provider wrote. Nothing here raises, whatever it is given."""

import json
from typing import Any


def record(text: str | bytes | None) -> dict[str, Any]:
    """The JSON object in `text`, or an empty one."""
    try:
        value = json.loads(text.decode(errors="replace") if isinstance(text, bytes) else text or "")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def at(value: Any, *path: str | int) -> Any:
    for step in path:
        try:
            value = value[step]
        except (LookupError, TypeError):
            return None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def number(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < 1e15 else None


def text_of(value: Any) -> str:
    """A string as it is, the text of a list of content blocks, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(at(block, "type"), str) for block in value):
        return "\n".join(text if isinstance(text := at(b, "text"), str) else f"[{b['type']}]" for b in value)
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[nested too deeply]"
