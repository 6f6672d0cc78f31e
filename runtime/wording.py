"""Small pieces of the messages that users read."""

from collections.abc import Sequence

UNDONE = "the run was undone"


def some(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def quoted(command: str) -> str:
    line = " ".join(command.split())
    return f"`{line if len(line) <= 200 else line[:197] + '...'}`"


def tail(output: bytes, lines: int = 20) -> str:
    return "\n".join(output[-8000:].decode(errors="replace").rstrip().splitlines()[-lines:])


def ends(output: bytes, lines: int = 20) -> str:
    """The start as well as the end, since installers give the cause first."""
    found = output.decode(errors="replace").rstrip().splitlines()
    return "\n".join(found if len(found) <= 2 * lines else [*found[:lines], "...", *found[-lines:]])
