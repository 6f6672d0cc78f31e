"""Lengths of time and sizes as people type them."""

import re

from .errors import MeaError

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def seconds(text: str) -> float:
    found = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not found or found[2] not in _UNITS:
        raise MeaError(f"{text[:40]!r} is not a length of time. Write it like 90s, 30m, 12h or 7d.")
    return float(found[1]) * _UNITS[found[2]]


def size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from .planvalues import Size

    try:
        return TypeAdapter(Size).validate_python(text)
    except ValidationError:
        raise MeaError(f"{text[:40]!r} is not a size. Write it like 500M or 20G.") from None
