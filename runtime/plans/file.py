"""Reads a plan, and says where a mistake in it is."""

import json
import os
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ..errors import MeaError
from .models import STORED, Plan
from .values import as_list, shown

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_FILE_BYTES = 64 * 2**20
MAX_TOML_TABLES = 2_000_000
"""Lists count too. tomllib takes up to a kilobyte for each."""

_PROBLEMS_SHOWN = 10
# tomllib takes time and memory by the square of the number of dots in a key.
_DEEP_KEY = re.compile(rb"""\.(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){63}""")
_TEXT_OR_TABLE = re.compile(
    rb'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    rb"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+|(\[\[?|[{.])",
    re.DOTALL,
)
_ENTRIES = {"contract": "contract", "contracts": "contract", "guards": "guard", "checks": "check"}
_EXPECTED = {"model_type": "a table", "dict_type": "a table", "tuple_type": "a list", "bool_type": "true or false"}
_EXPECTED["bool_parsing"] = _EXPECTED["bool_type"]


def load_plan(path: str | os.PathLike[str]) -> Plan:
    return parse_plan(read_tables(path), os.fspath(path))


def read_tables(path: str | os.PathLike[str]) -> Any:
    """Reads a `.json` file as JSON, and any other as TOML."""
    source, suffix = os.fspath(path), Path(path).suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise MeaError(f"{source}: a plan is TOML or JSON, not YAML; write it as a .toml or .json file")
    content = _read(source)
    if suffix != ".json" and _has_too_many_tables(content):
        raise MeaError(f"{source}: over the limit of {MAX_TOML_TABLES:,} tables and lists; use 'each', or write JSON")
    try:
        if suffix == ".json":
            return json.loads(content, object_pairs_hook=without_repeats)
        if not _DEEP_KEY.search(content):
            import tomllib

            return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise MeaError(f"{source}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        pass
    except ValueError as error:
        form = "JSON" if suffix == ".json" else "TOML"
        raise MeaError(f"{source}: not valid {form}: {error}{_syntax_hint(str(error), content)}") from None
    raise MeaError(f"{source}: its lists or tables are nested too deeply to be a plan")


def _has_too_many_tables(content: bytes) -> bool:
    if sum(map(content.count, b"[{.")) <= MAX_TOML_TABLES:
        return False
    tables = (found for found in _TEXT_OR_TABLE.finditer(content) if found.lastindex)
    return any(islice(tables, MAX_TOML_TABLES, None))


def _syntax_hint(message: str, content: bytes) -> str:
    if message.startswith(("Unescaped '\\'", "Invalid hex")):
        return "; write paths with '/', or put text with backslashes in 'single quotes'"
    if number := re.search(r"line (\d+),? column", message):
        # Shown with escapes, since the cause is often a character that an editor hides.
        for line in content.split(b"\n")[int(number[1]) - 1 :][:1]:
            return f"; the line reads {shown(line.decode(errors='replace'))}"
    return ""


def _read(source: str) -> bytes:
    try:
        with open(source, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MeaError(f"{source}: can't read the plan ({error.strerror}); give the path of a plan file") from None
    if len(content) > MAX_FILE_BYTES:
        raise MeaError(f"{source}: over the limit of {MAX_FILE_BYTES >> 20} MiB for a plan; use 'each', or split it")
    return content


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            where = f" in the entry with id {shown(table['id'])}" if "id" in table else ""
            raise ValueError(f"duplicate key {shown(key)}{where}; keep one")
        table[key] = value
    return table


def parse_plan(data: Any, source: str = "") -> Plan:
    """Validates a plan's tables. `source` names where they came from, in errors."""
    prefix = f"{source}: " if source else ""
    if not isinstance(data, Mapping):
        raise MeaError(f"{prefix}a plan is a table with the key 'contract', not {shown(data)}")
    try:
        return Plan.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False)
    lines = [f"{prefix}{_place(data, problem['loc'])}{_message(problem)}" for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - _PROBLEMS_SHOWN:,} more")
    raise MeaError("\n".join(lines))


def stored_plan(data: Mapping[str, Any]) -> Plan:
    """A plan as a ledger holds it, without contracts."""
    return Plan.model_validate(data, context=STORED)


def _place(data: Mapping[str, Any], location: tuple[int | str, ...]) -> str:
    words: list[str] = []
    for at, step in enumerate(location):
        if isinstance(step, str):
            words.append(
                f"[{step}]"
                if at == 0 and step in ("setup", "defaults", "secret", "agents", "task", "budget")
                else f"key {step!r}"
            )
        else:
            key = str(location[at - 1])
            words[-1] = f"{_ENTRIES.get(key, key)} {_label(data.get(key) if at == 1 else None, step)}"
    return f"{', '.join(words)}: " if words else ""


def _label(entries: Any, index: int) -> str:
    """An entry's id if it has one, or else its number."""
    entries = as_list(entries)
    entry = entries[index] if isinstance(entries, list | tuple) and index < len(entries) else None
    name = entry.get("id") if isinstance(entry, Mapping) else None
    return shown(name) if name and isinstance(name, str) else str(index + 1)


def _message(problem: "ErrorDetails") -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "missing":
        return "it is missing; add it"
    expected = _EXPECTED.get(kind) or context.get("expected")
    return f"expected {expected}, not {shown(problem['input'])}" if expected else problem["msg"]
