"""Lengths of time and sizes as people type them."""

import re

from .errors import MeaError

_UNITS = {
    name: length
    for names, length in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}
_PART = r"(\d{1,12}(?:\.\d+)?)\s*([a-z]+)\s*"


def seconds(text: str) -> float:
    """From `90`, `30m`, `1h30m` or `2 weeks`."""
    typed = text.strip().lower()
    typed += "s" if typed.replace(".", "").isdigit() else ""
    parts = re.findall(_PART, typed) if re.fullmatch(f"(?:{_PART})++", typed) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise MeaError(f"{text[:40]!r} is not a length of time. Write it like 90s, 30m, 12h or 7d.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def size(text: str) -> int:
    from .plans import values

    try:
        return values.size(text)
    except ValueError:
        raise MeaError(f"{text[:40]!r} is not a size. Write it like 500M or 20G.") from None
