"""The difference between two stored trees, as a patch that `git apply` accepts."""

import base64
import os
import re
import stat
import string
import zlib
from collections.abc import Iterator

from ..sandbox.store import Entry, Store
from ..sandbox.trees import Trees
from .merge import as_text

_UNUSUAL = re.compile(rb'[^ -~]|["\\]')
_NO_ID = "0" * 40
_LINE_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()


def patch(trees: Trees, before: str, after: str, *, binary: bool = False, prefix: str = "") -> Iterator[bytes]:
    """One piece for each changed file. Git's format has no place for empty folders.

    Without `binary`, a file that is large or not text gets only a note, which suits a reader but not `git apply`.
    """
    for path, *sides in trees.diff(before, after, prefix):
        old, new = (side if side and not side.is_folder else None for side in sides)
        if old and new and old.is_link != new.is_link:
            yield _file(trees.store, path, old, None, binary)
            yield _file(trees.store, path, None, new, binary)
        elif old or new:
            yield _file(trees.store, path, old, new, binary)


def _file(store: Store, path: str, old: Entry | None, new: Entry | None, binary: bool) -> bytes:
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    header = b"diff --git %s %s\n%s" % (a, b, _modes(old, new))
    if old and new and old.id == new.id:
        if _git_mode(old) != _git_mode(new):
            return header
        # Git knows only the executable bit, and skips lines that it doesn't know.
        return b"# mode of %s: %03o -> %03o\n" % (_quoted(path), stat.S_IMODE(old.mode), stat.S_IMODE(new.mode))
    mode = f" {_git_mode(old):o}" if old and new and _git_mode(old) == _git_mode(new) else ""
    header += f"index {old.id if old else _NO_ID}..{new.id if new else _NO_ID}{mode}\n".encode()
    a, b = a if old else b"/dev/null", b if new else b"/dev/null"
    old_text, new_text = (as_text(store, side) if side else b"" for side in (old, new))
    if old_text is None or new_text is None:
        if binary:
            return header + _literal(store.read(new.id) if new else b"")
        return header + b"Binary files %s and %s differ\n" % (a, b)
    if old_text == new_text:
        return header
    a, b = (name + b"\t" if b" " in name else name for name in (a, b))
    return header + b"--- %s\n+++ %s\n" % (a, b) + _hunks(old_text, new_text)


def _modes(old: Entry | None, new: Entry | None) -> bytes:
    was, now = _git_mode(old), _git_mode(new)
    if not was or not now:
        return b"new file mode %o\n" % now if now else b"deleted file mode %o\n" % was
    return b"old mode %o\nnew mode %o\n" % (was, now) if was != now else b""


def _git_mode(entry: Entry | None) -> int:
    if entry is None:
        return 0
    return entry.mode if entry.is_link else 0o100755 if entry.mode & stat.S_IXUSR else 0o100644


def _quoted(path: str) -> bytes:
    name, escapes = _UNUSUAL.subn(lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
    return b'"%s"' % name if escapes else name


def _literal(data: bytes) -> bytes:
    packed, most = zlib.compress(data), len(_LINE_LENGTHS)
    chunks = (packed[at : at + most] for at in range(0, len(packed), most))
    lines = (b"%c%s\n" % (_LINE_LENGTHS[len(chunk) - 1], base64.b85encode(chunk, pad=True)) for chunk in chunks)
    return b"GIT binary patch\nliteral %d\n%s\n" % (len(data), b"".join(lines))


def _hunks(old: bytes, new: bytes) -> bytes:
    from .libgit import pygit2

    data = pygit2.Patch.create_from(old, new, flag=pygit2.enums.DiffOption.FORCE_TEXT).data
    return data[data.index(b"\n@@ ") + 1 :]
