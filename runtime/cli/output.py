"""All that the command line prints goes through here, where users' text is made harmless to a terminal."""

import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TextIO

if TYPE_CHECKING:
    from ..home import RunFolder
    from ..state import State

Style = Literal["good", "bad", "warn", "note", "strong", "faint"]
Row = Sequence[str | tuple[str, Style]]
"""One line, in pieces. A piece is never markup, and can't break the line."""

_CODES: dict[Style, str] = {"good": "32", "bad": "31", "warn": "33", "note": "36", "strong": "1", "faint": "2"}
_STATUS_STYLES: dict[str, Style] = {
    **dict.fromkeys(("verified", "completed", "pass"), "good"),
    **dict.fromkeys(("failed", "fail"), "bad"),
    **dict.fromkeys(("running", "observed", "pending"), "note"),
}
# Controls but the tab, line separators, what reorders text, and the stand-ins for bytes that are not UTF-8.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(found[0])[1:-1]


def inert(text: str) -> str:
    return _ACTIVE.sub(_escape, text)


def style_of(status: str) -> Style:
    return _STATUS_STYLES.get(status, "warn")


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def column(texts: Iterable[str], most: int = 40) -> int:
    """The width at which texts line up, but for the very long ones."""
    return min(most, max((len(inert(text)) for text in texts), default=0))


def padded(text: str, width: int) -> str:
    return inert(text).ljust(width) + "  "


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def render(row: Row, *, colour: bool) -> str:
    def piece(text: str, style: Style | None = None) -> str:
        return f"\x1b[{_CODES[style]}m{inert(text)}\x1b[0m" if colour and style else inert(text)

    return "".join(piece(part) if isinstance(part, str) else piece(*part) for part in row)


def _write(stream: TextIO, data: str | bytes) -> None:
    """A reader that has gone away must not end a run, or change its exit status."""
    rest = memoryview(data if isinstance(data, bytes) else data.encode(stream.encoding, "backslashreplace"))
    try:
        while rest:
            rest = rest[stream.buffer.write(rest) or 0 :]
        stream.buffer.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise


def _print(stream: TextIO, rows: Iterable[Row]) -> None:
    colour = is_terminal(stream) and not os.environ.get("NO_COLOR")
    _write(stream, "".join(render(row, colour=colour) + "\n" for row in rows))


def show(rows: Iterable[Row]) -> None:
    """Print what the command was asked for."""
    _print(sys.stdout, rows)


def tell(rows: Iterable[Row]) -> None:
    """Print progress or a message."""
    _print(sys.stderr, rows)


def confirm(question: str, heading: str, lines: Iterable[str]) -> bool:
    """Ask the person at the terminal, after a heading and its lines. With nobody there, the answer is no."""
    if not (os.isatty(0) and sys.stderr.isatty()):
        return False
    tell([[(heading, "warn")], *([f"  {line}"] for line in lines)])
    _write(sys.stderr, f"{question} [y/N] ")
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def show_bytes(data: bytes) -> None:
    _write(sys.stdout, data)


def show_json(document: Any) -> None:
    """A function in it stands for the model that it builds."""
    import json

    # The standard library's, since it can carry the file names that are not valid Unicode.
    text = json.dumps(document, indent=2 if sys.stdout.isatty() else None, default=lambda build: build().model_dump())
    _write(sys.stdout, text + "\n")


def show_report(folder: "RunFolder", state: "State | None" = None) -> None:
    from ..reports.report import report_in_parts

    report, contracts = report_in_parts(folder, state)
    show_json(report.model_dump() | {"contracts": list(contracts)})
