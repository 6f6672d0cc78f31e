"""The change that a run or an attempt made, as a patch."""

import contextlib
import sys
from collections.abc import Iterator

from ...sandbox.store import Store, StoreError
from ...sandbox.trees import Trees
from ..errors import MeaError
from ..folder.ignore import IgnoreRules
from ..patch import patch
from ..state import Record
from . import output
from .output import Row, Style
from .subject import Subject, attempts_of

_STYLES: dict[str, Style] = {"+": "good", "-": "bad", "@": "note"}


def show_diff(subject: Subject, number: int | None, *, as_json: bool) -> None:
    state = subject.state
    spans = [span for record in subject.records if (span := record.span(number))]
    if subject.records and not spans:
        raise MeaError(_why_none(subject.records[0], number))
    spans = spans or [(state.start, state.head)]
    for_a_person = sys.stdout.isatty() and not as_json
    # Git reads a patch's paths from the repository's top, and silently skips those outside the current folder.
    prefix = "" if for_a_person or as_json else IgnoreRules.from_json(state.survey.rules).prefix
    try:
        with contextlib.closing(Store(subject.folder.project_state)) as store:
            trees = Trees(store)
            text = b"".join(
                piece for span in spans for piece in patch(trees, *span, binary=not for_a_person, prefix=prefix)
            )
            changed = [change.path for span in spans for change in trees.diff(*span) if not change.is_folder]
    except StoreError as error:
        raise MeaError(str(error)) from error
    if as_json:
        output.show_json({"run_id": subject.folder.id, "changed": changed, "patch": _decoded(text)})
    elif not text:
        output.tell([["No file was changed."]])
    elif for_a_person:
        output.show(_coloured(_decoded(text)))
    else:
        output.show_bytes(text)


def _decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def _why_none(record: Record, number: int | None) -> str:
    attempts = attempts_of(record, number)
    failure = attempts[-1].failure if attempts else None
    why = failure.reason if failure else record.reason or f"it is {record.status}"
    return f"No change of {record.terms.id} was kept: {why}."


def _coloured(text: str) -> Iterator[Row]:
    in_header = False
    for line in text.removesuffix("\n").split("\n"):
        in_header = line.startswith("diff --git ") or (in_header and not line.startswith("@@"))
        style = "strong" if in_header else _STYLES.get(line[:1])
        yield [(line, style) if style else line]
