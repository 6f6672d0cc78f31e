"""The change that a run or an attempt made, as a patch."""

import base64
import contextlib
import re
import string
import sys
import zlib
from collections.abc import Iterator

from ...sandbox.store import Store, StoreError
from ...sandbox.trees import Trees
from ..errors import MeaError
from ..patch import patch
from ..state import Record
from . import output
from .output import Row, Style
from .subject import Subject, attempts_of

_STYLES: dict[str, Style] = {"+": "good", "-": "bad", "@": "note"}
_LEFT_OUT = re.compile(rb"(?m)^(index \w+\.\.(\w+).*\n)Binary files .* differ\n\Z")
_LINE_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()


def show_diff(subject: Subject, number: int | None, *, as_json: bool) -> None:
    state = subject.state
    spans = [span for record in subject.records if (span := record.span(number))]
    if subject.records and not spans:
        raise MeaError(_why_none(subject.records[0], number))
    spans = spans or [(state.start, state.head)]
    for_a_person = sys.stdout.isatty() and not as_json
    try:
        with contextlib.closing(Store(subject.folder.project_state)) as store:
            trees = Trees(store)
            pieces = (piece for span in spans for piece in patch(trees, *span))
            text = b"".join(pieces if for_a_person else (_with_binary(store, piece) for piece in pieces))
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


def _with_binary(store: Store, piece: bytes) -> bytes:
    """A file's patch with the bytes that a person is spared, and `git apply` needs, in git's `literal` form."""
    if not (found := _LEFT_OUT.search(piece)):
        return piece
    data = store.read(found[2].decode()) if found[2].strip(b"0") else b""
    packed, most = zlib.compress(data), len(_LINE_LENGTHS)
    chunks = (packed[at : at + most] for at in range(0, len(packed), most))
    lines = (b"%c%s\n" % (_LINE_LENGTHS[len(chunk) - 1], base64.b85encode(chunk, pad=True)) for chunk in chunks)
    return b"%sGIT binary patch\nliteral %d\n%s\n" % (piece[: found.end(1)], len(data), b"".join(lines))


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
