"""Fills `{item}`, `{stem}` and `{dir}` into text, patterns and shell commands."""

import posixpath
import re
import shlex
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ...scheduler.paths import escape

PLACEHOLDER = re.compile(r"(?<!\$)\{(item|stem|dir)\}")

_TOKEN = re.compile(
    rf"""{PLACEHOLDER.pattern} | <<< | <<-?[ \t]*(?P<quote>['"\\]?)(?P<end>[A-Za-z_][\w.-]*)['"]? | \$\( | .""",
    re.VERBOSE | re.DOTALL,
)
# Quoting around these is too intricate to bet on. The value goes in a variable, which a shell never reads as code.
_INTRICATE = re.compile(r"[`#]|\$[({']|<<")
_INTERPRETER = r"\b(?:(?:ba|da|z|k)?sh|python[\d.]*|node|perl|ruby)(?:\s+-[\w-]*)*"
# The text just before an argument or a here-document that another interpreter will run as a program.
_BEFORE_PROGRAM = re.compile(rf"(?:{_INTERPRETER}\s+-\w*[ce]|\beval)\s+\Z")
_BEFORE_SCRIPT = re.compile(rf"{_INTERPRETER}\s*\Z")
_CODE = re.compile(r"""['"`$\\;&|<>\n]""")
_VARIABLE = re.compile(r"\$\w+\Z")


def values_for(item: str) -> dict[str, str]:
    folder, name = posixpath.split(item.rstrip("/") or item)
    return {"item": item, "stem": posixpath.splitext(name)[0], "dir": folder or "."}


def fill_text(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values[match[1]], text)


def fill_pattern(pattern: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: escape(values[match[1]]), pattern)


class _Slot(NamedTuple):
    name: str
    start: int
    end: int
    inside: str  # a quote, "<<" or "<<'" in a here-document, or "" outside all of them
    starts_word: bool
    touches_syntax: bool  # as in `$name{item}` or `{item}>file`, where even a plain value must be set apart
    in_program: bool


def fill_command(command: str, values: Mapping[str, str], is_file: bool) -> str:
    """The command with each value as text, however it was quoted. Raises ValueError where that is impossible."""
    variables: dict[str, str] = {}
    pieces, done = [], 0
    for slot in _slots(command):
        value = values[slot.name]
        if (slot.in_program and _CODE.search(value)) or (slot.inside == "<<'" and "\n" in value):
            raise ValueError(
                f"{{{slot.name}}} is inside the text of another program, where {value!r} would run as code; "
                "pass it as an argument or through 'env', or leave the item out with 'exclude'"
            )
        # No program takes `./-rf` for an option.
        prefix = "./" if is_file and slot.starts_word and value.startswith("-") else ""
        word = shlex.quote(value)
        if slot.inside == "<<'" or (word == value and not slot.touches_syntax):
            text = value
        elif _INTRICATE.search(command):
            variables[slot.name] = word
            text = f"${{mea_{slot.name}}}"
            text = text if slot.inside in ('"', "<<") else f'{slot.inside}"{text}"{slot.inside}'
        else:
            word = f"'{value}'" if word == value else word
            text = f"{slot.inside}{word}{slot.inside}"
        pieces += [command[done : slot.start], prefix, text]
        done = slot.end
    return "".join([*(f"mea_{name}={word}; " for name, word in variables.items()), *pieces, command[done:]])


@lru_cache(maxsize=256)
def _slots(command: str) -> list[_Slot]:
    return _Scanner(command).scan() if PLACEHOLDER.search(command) else []


class _Scanner:
    """Follows a shell's quoting just far enough to know what surrounds each placeholder."""

    def __init__(self, command: str) -> None:
        self.command = command
        self.at = 0
        self.word = 0  # where the current word began
        self.open: list[str] = []
        self.documents: list[re.Match[str]] = []  # here-documents that start on the next line
        self.slots: list[_Slot] = []

    def scan(self) -> list[_Slot]:
        while token := _TOKEN.match(self.command, self.at):
            self.at = token.end()
            inside = self.open[-1] if self.open and self.open[-1] in "'\"" else ""
            if token[1]:
                self._slot(token, inside, self._follows(_BEFORE_PROGRAM, self.word))
            elif inside and token[0] == inside:
                self.open.pop()
            elif inside and token["end"]:
                self.at = token.start() + 2
            elif inside != "'":
                self._syntax(token, inside)
        return self.slots

    def _syntax(self, token: re.Match[str], inside: str) -> None:
        text = token[0]
        if text == "\\":
            self.at += 1
        elif self.open and (self.open[-1], text) in (("(", ")"), ("`", "`")):
            self.open.pop()
        elif text in ("$(", "`") or (text == "(" and not inside):
            self.open.append(text[-1])
            self.word = self.at
        elif inside:
            return
        elif text in "'\"":
            self.open.append(text)
        elif token["end"]:
            self.documents.append(token)
        elif text == "#" and token.start() == self.word:
            self.at = (self.command + "\n").index("\n", self.at)
        elif text in " \t\n;&|<>":
            while text == "\n" and self.documents:
                self._document(self.documents.pop(0))
            self.word = self.at

    def _document(self, opening: re.Match[str]) -> None:
        end, quoted = opening["end"], opening["quote"]
        last = re.compile(rf"^\t*{re.escape(end)}$|\Z", re.MULTILINE).search(self.command, self.at)
        assert last
        for token in PLACEHOLDER.finditer(self.command, self.at, last.start()):
            if quoted or self.command[token.start() - 1] != "\\":
                self._slot(token, "<<'" if quoted else "<<", self._follows(_BEFORE_SCRIPT, opening.start()))
        self.at = min(last.end() + 1, len(self.command))

    def _follows(self, before: re.Pattern[str], at: int) -> bool:
        return bool(before.search(self.command, max(0, at - 100), at))

    def _slot(self, token: re.Match[str], inside: str, in_program: bool) -> None:
        start, end = token.span()
        after_variable = self._follows(_VARIABLE, start)
        self.slots.append(
            _Slot(
                token[1],
                start,
                end,
                inside,
                starts_word=not inside.startswith("<<") and not self.command[self.word : start].strip("'\""),
                touches_syntax=after_variable or (not inside and self.command.startswith(("<", ">"), end)),
                in_program=in_program,
            )
        )
