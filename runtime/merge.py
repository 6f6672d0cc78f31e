"""Three-way merge of stored trees, changed path by changed path. No rename is guessed and no marker is written."""

import stat
import tempfile
from typing import TypeVar

from ..sandbox.store import EMPTY, Entry, Store
from ..sandbox.trees import Trees
from .selection import replace

T = TypeVar("T")


class Conflict(Exception):
    """Both sides changed `paths`, in ways that don't combine."""

    def __init__(self, paths: list[str]) -> None:
        super().__init__(paths)
        self.paths = paths

    def __str__(self) -> str:
        return "conflicting changes to " + ", ".join(self.paths)


def merge(trees: Trees, base: str, ours: str, theirs: str) -> str:
    """`ours` with the changes from `base` to `theirs`, at a cost that follows those changes."""
    conflicts: list[str] = []
    merged = _folder(trees, base, ours, theirs, "", conflicts)
    if conflicts:
        raise Conflict(sorted(set(conflicts)))
    return merged


def _either(base: T, ours: T, theirs: T) -> T | None:
    """The side that changed. None if both did, differently."""
    return theirs if ours == base else ours if theirs in (base, ours) else None


def _folder(trees: Trees, base: str, ours: str, theirs: str, prefix: str, conflicts: list[str]) -> str:
    if merged := _either(base, ours, theirs):
        return merged
    entries = {
        name: _entry(trees, [old, trees.child(ours, name), new], prefix + name, conflicts)
        for name, old, new in trees.differing(base, theirs)
    }
    return replace(trees, ours, entries)


def _entry(trees: Trees, sides: list[Entry | None], path: str, conflicts: list[str]) -> Entry | None:
    """A name is merged once as a file and once as a folder. At most one of the two may remain."""
    base, ours, theirs = (side if side and not side.is_folder else None for side in sides)
    if ours == base or theirs in (base, ours):
        file = theirs if ours == base else ours
    elif not (base and ours and theirs and (file := _file(trees.store, base, ours, theirs))):
        conflicts.append(path)
        return None
    base_tree, our_tree, their_tree = (side.id if side and side.is_folder else EMPTY for side in sides)
    held = _folder(trees, base_tree, our_tree, their_tree, f"{path}/", conflicts)
    if held == EMPTY and not _either(*(bool(side and side.is_folder) for side in sides)):
        return file
    if file:
        conflicts.append(path)
    return Entry(stat.S_IFDIR, held)


def _file(store: Store, base: Entry, ours: Entry, theirs: Entry) -> Entry | None:
    if base.is_link or ours.is_link or theirs.is_link or not (mode := _either(base.mode, ours.mode, theirs.mode)):
        return None
    if oid := _either(base.id, ours.id, theirs.id):
        return Entry(mode, oid)
    texts = [text for side in (base, ours, theirs) if (text := as_text(store, side)) is not None]
    merged = _lines(texts) if len(texts) == 3 else None
    return None if merged is None else Entry(mode, store.put(merged))


def as_text(store: Store, entry: Entry) -> bytes | None:
    """The bytes of a file that can be compared by line: None if it is large or binary."""
    data = store.small(entry.id)
    return None if data is None or b"\0" in data else data


def _lines(texts: list[bytes]) -> bytes | None:
    from .libgit import pygit2

    with tempfile.TemporaryDirectory(prefix="mea-merge-") as folder:
        objects = pygit2.Odb()
        objects.add_backend(pygit2.OdbBackendLoose(folder, 1, False), 1)
        repository = pygit2.Repository()
        repository.set_odb(objects)
        # pygit2 decodes the result as UTF-8. Going through Latin-1 carries any bytes there and back.
        ids = [objects.write(pygit2.enums.ObjectType.BLOB, text.decode("latin-1").encode()) for text in texts]
        base, ours, theirs = (pygit2.IndexEntry("file", oid, pygit2.enums.FileMode.BLOB) for oid in ids)
        result = repository.merge_file_from_index(base, ours, theirs, use_deprecated=False)
    assert not isinstance(result, str)
    return result.contents.encode("latin-1") if result.automergeable else None
