"""The kinds of value in a plan: how loosely each may be typed, and its limits."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator

from ...sandbox.gateway import hosts
from ...scheduler.paths import escape, literal_start, normalize, with_contents
from .. import quantities
from ..errors import MeaError

# Linux passes no single argument or variable of 128 KiB or more to a program.
MAX_COMMAND_BYTES = 100_000
MAX_TEXT_LENGTH = 1_000_000
MAX_NAME_LENGTH = 8192
MAX_NUMBER = 1_000_000_000

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])i?)?b?", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def shown(value: Any) -> str:
    """A user's value for a message: short, and with no raw control characters."""
    if isinstance(value, Mapping | list | tuple):
        return "a table" if isinstance(value, Mapping) else "a list"
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def as_list(value: Any) -> Any:
    """One value is short for a list of it."""
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, Iterator):
        return list(value)
    return [value] if isinstance(value, str | int | os.PathLike | Mapping) else value


def _list_of(read: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    def read_all(value: Any) -> tuple[str, ...]:
        values = as_list(value)
        if not isinstance(values, list | tuple):
            raise ValueError(f"expected a list, not {shown(value)}")
        return tuple(dict.fromkeys(map(read, values)))

    return read_all


def _table_of(read_key: Callable[[Any], str], read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def read_all(table: Any) -> dict[str, Any]:
        if not isinstance(table, Mapping):
            raise ValueError(f"expected a table of names and values, not {shown(table)}")
        values = {}
        for key, value in table.items():
            name = read_key(key)
            try:
                values[name] = read(value)
            except ValueError as error:
                raise ValueError(f"{shown(name)}: {error}") from None
        return values

    return read_all


def _string(value: Any, limit: int) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {shown(value)}")
    if len(value) > limit:
        raise ValueError(f"{len(value):,} characters are over the limit of {limit:,}")
    if "\0" in value:
        raise ValueError(f"{shown(value)} holds a NUL byte; remove it")
    try:
        os.fsencode(value)
    except UnicodeEncodeError as error:
        if error.encoding != "utf-8":
            raise ValueError(f"{shown(value)} doesn't fit this locale's encoding; set LC_ALL=C.UTF-8") from None
        raise ValueError(f"{shown(value)} is not valid Unicode; remove its broken escape") from None
    return value


def _text(value: Any, limit: int = MAX_TEXT_LENGTH) -> str:
    text = _string(value, limit)
    if not text.strip():
        raise ValueError("it is empty; fill it in or remove it")
    return text


def command(value: Any) -> str:
    text = _text(value)
    if (length := len(os.fsencode(text))) > MAX_COMMAND_BYTES:
        raise ValueError(
            f"a command of {length:,} bytes is over the limit of {MAX_COMMAND_BYTES:,}; put it in a script"
        )
    return text


def _name(value: Any) -> str:
    return _text(str(value) if type(value) is int else value, MAX_NAME_LENGTH).strip(" ")


names = _list_of(_name)


def _id(value: Any) -> str:
    # An item's id ends in a file's name, which may end in anything.
    name = _name(value)
    return value if ":" in name else name


def _host(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f'expected host names such as ["example.com"], not {shown(value)}')
    try:
        return str(hosts.parse(_name(value)))
    except ValueError as error:
        raise ValueError(f"{error}, not {shown(value)}") from None


def url(value: Any) -> str:
    """The value is not shown, since a wrong one may hold a password."""
    text = _name(value)
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        host = hosts.parse(parts.netloc).host
        if parts.scheme in ("http", "https") and "*" not in host and re.fullmatch(r'[!"$->@-~]+', text):
            return text.rstrip("/")
    raise ValueError('expected a URL such as "https://api.example.com/v1", with no user, password or query')


def _header(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name := _name(value)):
        raise ValueError(f'expected a header\'s name such as "x-api-key", not {shown(value)}')
    return name


def _prefix(value: Any) -> str:
    if not re.fullmatch(r"([!-~][ -~]*)?", text := _string(value, MAX_NAME_LENGTH)):
        raise ValueError(f'expected plain text such as "Bearer ", not {shown(value)}')
    return text


def _variable(value: Any) -> str:
    name = _name(value)
    if not _VARIABLE.fullmatch(name):
        raise ValueError(f"{shown(name)} is not a variable's name; use letters, digits and '_'")
    return name


def _variable_value(value: Any) -> str:
    if isinstance(value, float):
        raise ValueError(f"put {value} in quotes, since a number loses digits (3.10 becomes 3.1)")
    return _string(str(value).lower() if isinstance(value, int) else value, MAX_COMMAND_BYTES)


environment = _table_of(_variable, _variable_value)


def pattern(value: Any) -> str:
    text = _string(value, MAX_TEXT_LENGTH)
    normal = normalize(text)
    if ".git" in normal.split("/"):
        raise ValueError(f"{shown(text)} is inside .git, which no contract can read or change; remove it")
    return normal


def _folder(value: Any) -> str:
    start = literal_start(normal := pattern(value))
    if not start or normal not in (escape(start), f"{escape(start)}/**"):
        raise ValueError(f'expected one folder of the project, such as "node_modules", not {shown(value)}')
    return start


def _pattern_with_contents(value: Any) -> str:
    return with_contents(normalize(_string(value, MAX_TEXT_LENGTH)))


def _each(value: Any) -> str | tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return pattern(value)
    items = _list_of(lambda item: _text(str(item) if type(item) is int else item, MAX_NAME_LENGTH))(value)
    if not items:
        raise ValueError("the list is empty; give it items or remove the contract")
    return items


def _mount(value: Any) -> str:
    return os.path.normpath(os.path.expanduser(_text(value, MAX_NAME_LENGTH)))


def _amount(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = 0
    if isinstance(value, bool) or not 0 < number <= MAX_NUMBER:
        raise ValueError(f"expected a plain number above 0 and up to {MAX_NUMBER:,}, not {shown(value)}")
    return int(number) if number == int(number) else number


def _seconds(value: Any) -> float:
    try:
        return _amount(quantities.seconds(value) if isinstance(value, str) else value)
    except MeaError:
        raise ValueError(f'expected seconds, or a length of time such as "10m", not {shown(value)}') from None


def _count(value: Any) -> int:
    number = _amount(value)
    if not isinstance(number, int):
        raise ValueError(f"expected a whole number, not {shown(value)}")
    return number


def size(value: Any, least: int = 2**20) -> int:
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f'expected a size such as "512M" or "2G", not {shown(value)}')
    number = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if not least <= number < 2**53:
        raise ValueError(f'{shown(value)} means {number:,} bytes; write a size such as "512M" or "2G"')
    return number


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_list_of(_text))]
Command = Annotated[str, BeforeValidator(command)]
Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[str, ...], BeforeValidator(names)]
Id = Annotated[str, BeforeValidator(_id)]
Ids = Annotated[tuple[str, ...], BeforeValidator(_list_of(_id))]
Hosts = Annotated[tuple[str, ...], BeforeValidator(_list_of(_host))]
VariableNames = Annotated[tuple[str, ...], BeforeValidator(_list_of(_variable))]
Environment = Annotated[dict[str, str], BeforeValidator(environment)]
Resources = Annotated[dict[str, float], BeforeValidator(_table_of(_name, _amount))]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_list_of(pattern))]
PatternsWithContents = Annotated[tuple[str, ...], BeforeValidator(_list_of(_pattern_with_contents))]
Each = Annotated[str | tuple[str, ...] | None, BeforeValidator(_each)]
Mounts = Annotated[tuple[str, ...], BeforeValidator(_list_of(_mount))]
Amount = Annotated[float, BeforeValidator(_amount)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Count = Annotated[int, BeforeValidator(_count)]
Size = Annotated[int, BeforeValidator(size)]
SmallSize = Annotated[int, BeforeValidator(lambda value: size(value, 2**10))]
Folders = Annotated[tuple[str, ...], BeforeValidator(_list_of(_folder))]
VariableName = Annotated[str, BeforeValidator(_variable)]
Url = Annotated[str, BeforeValidator(url)]
Header = Annotated[str, BeforeValidator(_header)]
Prefix = Annotated[str, BeforeValidator(_prefix)]
