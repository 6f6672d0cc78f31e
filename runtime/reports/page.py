"""The dashboard's view of one run as a single file, with the answers that it would ask the service for."""

import base64
import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...sandbox.store import Store
from ...sandbox.trees import Trees
from ..home import RunFolder
from ..service.reading import Reading, log_of
from ..service.shapes import Run
from .summaries import summary

ROOM = 32 * 2**20
"""For diffs and output. Contracts that did not land come first."""

_STATIC = Path(__file__).parents[1] / "service" / "static"
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const|class) (\w+))", re.MULTILINE)


def page(folder: RunFolder) -> str:
    script = "".join(_modules("main", set()))
    style = "".join(path.read_text() for path in sorted(_STATIC.glob("*.css")))
    icon = base64.b64encode((_STATIC / "icon.svg").read_bytes()).decode()
    policy = f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(style)}'; img-src data:"
    # With no `<` in it, nothing in the data can end its element.
    saved = json.dumps({"run": folder.id, "answers": _answers(folder)}).replace("<", "\\u003c")
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>mea {folder.id}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:image/svg+xml;base64,{icon}"><style>{style}</style>\n'
        f'<body><script type="application/json" id="saved">{saved}</script>\n'
        f'<script type="module">{script}</script></body></html>\n'
    )


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _modules(name: str, done: set[str]) -> Iterator[str]:
    """A module after those that it imports, each in a scope of its own."""
    done.add(name)
    source = (_STATIC / f"{name}.js").read_text()
    for _, other in _IMPORT.findall(source):
        if other not in done:
            yield from _modules(other, done)
    exported = ", ".join(found[1] for found in _EXPORT.findall(source))
    body = _EXPORT.sub(r"\1", _IMPORT.sub(r"const \1 = $\2;", source))
    yield f"const ${name} = (() => {{\n{body}return {{ {exported} }};\n}})();\n"


def _answers(folder: RunFolder) -> dict[str, Any]:
    run = Run(**summary(folder), queued=False, error=None)
    reading = Reading(folder)
    overview = reading.overview(run, [])
    details = [reading.detail(position, run["status"]) for position in range(len(reading.records))]
    answers: dict[str, Any] = {"overview": overview, "graph": reading.graph}
    answers |= {f"contract?position={detail['position']}": detail for detail in details}
    faults = [detail for detail in details if detail["report"]["status"] != "verified"]
    verified = [detail for detail in details if detail["report"]["status"] == "verified"]
    room = ROOM
    with contextlib.closing(Store(folder.project_state)) as store:
        for path, answer in _extras(reading, Trees(store), [*faults, overview["report"], *verified]):
            size = 0 if path in answers else len(answer.get("text") or answer.get("patch") or "") + len(path)
            if (room := room - size) < 0:
                break
            answers[path] = answer
    return answers


def _extras(reading: Reading, trees: Trees, parts: list[Any]) -> Iterator[tuple[str, Any]]:
    yield "diff", reading.diff_in(trees, None, None)
    for part in parts:
        for digest in dict.fromkeys(_digests(part)):
            yield f"logs/{digest}", log_of(reading.folder, digest)
        for attempt in part["report"]["attempts"] if "position" in part else ():
            position, number = part["position"], attempt["number"]
            yield f"diff?position={position}&attempt={number}", reading.diff_in(trees, position, number)


def _digests(part: Any) -> Iterator[str]:
    if isinstance(part, dict):
        yield from filter(None, (part.get("log"), part.get("trajectory")))
        part = [value for key, value in part.items() if key != "spec"]
    for value in part if isinstance(part, list) else ():
        yield from _digests(value)
