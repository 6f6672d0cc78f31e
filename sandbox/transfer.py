"""Moves trees between two stores by content, in parcels of bounded size.

Objects always travel after all that they hold. So a store that has a tree has everything below it, even after a
transfer that was cut short, and one question about a folder settles all of its contents.
"""

import io
import os
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from typing import IO, Any, NamedTuple

from .store import EMPTY, LARGE, Entry, StoreError, object_id
from .trees import Trees

PARCEL_BYTES = 4 << 20
"""A parcel is closed once it holds this much."""
_WIDE = 2048
"""A listing of fewer bytes travels whole."""


class Object(NamedTuple):
    id: str
    is_tree: bool
    like: str = EMPTY
    """For a folder: another version of it, which the receiver has."""


class Piece(NamedTuple):
    """An object of `size` bytes, the next part of a large file, or how a folder differs from the one it is like."""

    object: Object
    size: int
    data: bytes
    splice: "Splice | None" = None


class Splice(NamedTuple):
    """Offsets and lengths: what to cut from the old listing, and where the piece's data lies in the new."""

    cut: list[tuple[int, int]]
    added: list[tuple[int, int]]


Parcel = list[Piece]

Call = Callable[..., Awaitable[Any]]
"""Calls a method of a `Depot`, here or on another machine: `call("lacking", objects)`."""


def difference(trees: Trees, tree: str, known: str, held: Container[str] = ()) -> list[Object]:
    """What `tree` needs in a store that has the tree `known` and the objects `held`, in the order to send it."""
    found: dict[str, Object] = {}

    def visit(new: Object, old: str) -> None:
        if new.id in held or new.id in (old, EMPTY) or new.id in found:
            return
        for _, before, after in trees.differing(old, new.id) if new.is_tree else ():
            if after and not (before and before.id == after.id):
                visit(Object(after.id, after.is_folder), before.id if before and before.is_folder else EMPTY)
        found[new.id] = new._replace(like=old) if new.is_tree else new

    visit(Object(tree, True), known)
    return list(found.values())


def one_parcel(trees: Trees, objects: Iterable[Object]) -> Parcel | None:
    """The objects, if they are few and small enough to travel along with a message."""
    parcel, room = [], PARCEL_BYTES
    for wanted in objects:
        if (data := trees.store.small(wanted.id)) is None:
            return None
        parcel.append(_piece(trees, wanted, len(data), data))
        if (room := room - _weight(parcel[-1].data)) < 0:
            return None
    return parcel


def _piece(trees: Trees, wanted: Object, size: int, data: bytes) -> Piece:
    whole = Piece(wanted, size, data)
    if wanted.like == EMPTY or size < _WIDE:
        return whole
    changes = trees.differing(wanted.like, wanted.id)
    # Past this it saves little, and the searches for the entries would add up.
    if len(changes) > min(size // 100, 1000):
        return whole
    old = trees.store.read(wanted.like)
    cut = _spans(old, [(name, entry) for name, entry, _ in changes])
    added = _spans(data, [(name, entry) for name, _, entry in changes])
    piece = Piece(wanted, size, b"".join(data[at : at + length] for at, length in added), Splice(cut, added))
    # One name can end in what looks like another's entry.
    return piece if _spliced(old, piece) == data else whole


def _spans(listing: bytes, entries: list[tuple[str, Entry | None]]) -> list[tuple[int, int]]:
    records = (b"%o %s\0%s" % (one.mode, os.fsencode(name), bytes.fromhex(one.id)) for name, one in entries if one)
    return sorted((listing.find(record), len(record)) for record in records)


def _spliced(old: bytes, piece: Piece) -> bytes:
    assert piece.splice
    listing, added = bytearray(old), io.BytesIO(piece.data)
    for at, length in reversed(piece.splice.cut):
        del listing[at : at + length]
    for at, length in piece.splice.added:
        listing[at:at] = added.read(length)
    return bytes(listing)


def _weight(data: bytes) -> int:
    return len(data) + 64


def _parcels(trees: Trees, objects: Iterable[Object]) -> Iterator[Parcel]:
    store, parcel, room = trees.store, [], PARCEL_BYTES
    for wanted in objects:
        size = store.size(wanted.id)
        # An empty piece stands only for an empty object.
        for data in filter(None, store.chunks(wanted.id)) if size else [b""]:
            parcel.append(_piece(trees, wanted, size, data))
            if (room := room - _weight(data)) <= 0:
                yield parcel
                parcel, room = [], PARCEL_BYTES
    if parcel:
        yield parcel


class Depot:
    """One end of transfers. Many may be under way at once, each under a name of its own."""

    def __init__(self, trees: Trees) -> None:
        self.trees = trees
        self._outgoing: dict[str, Iterator[Parcel]] = {}
        self._spools: dict[str, IO[bytes]] = {}

    def lacking(self, objects: list[Object]) -> list[Object]:
        return [wanted for wanted in objects if wanted.id not in self.trees.store]

    def contents(self, folders: list[Object]) -> list[list[Object]]:
        listings = (self.trees.listing(folder.id).values() for folder in folders)
        return [[Object(entry.id, entry.is_folder) for entry in listing] for listing in listings]

    def offer(self, name: str, objects: list[Object]) -> None:
        self._outgoing[name] = _parcels(self.trees, objects)

    def pack(self, name: str) -> Parcel:
        """The next parcel of an offer; an empty one at its end."""
        if not (parcel := next(self._outgoing[name], [])):
            del self._outgoing[name]
        return parcel

    def unpack(self, parcel: Parcel, name: str = "") -> None:
        """Store what has arrived whole. A parcel from `one_parcel` needs no name."""
        store = self.trees.store
        for piece in parcel:
            expected, is_tree, like = piece.object
            if is_tree or piece.size <= LARGE:
                data = _spliced(store.read(like), piece) if piece.splice else piece.data
                _verify(expected, object_id(b"tree" if is_tree else b"blob", data))
                store.put_known(expected, data)
            else:
                self._spool(piece, name)

    def _spool(self, piece: Piece, name: str) -> None:
        store = self.trees.store
        if name not in self._spools:
            self._spools[name] = tempfile.TemporaryFile(dir=store.folder)  # noqa: SIM115
        self._spools[name].write(piece.data)
        if self._spools[name].tell() >= piece.size:
            with self._spools.pop(name) as spool:
                spool.seek(0)
                _verify(piece.object.id, store.put_large(piece.size, iter(lambda: spool.read(LARGE), b"")))

    def close(self) -> None:
        """Drop what is left of transfers that were cut short."""
        self._outgoing.clear()
        while self._spools:
            self._spools.popitem()[1].close()


def _verify(expected: str, found: str) -> None:
    if found != expected:
        raise StoreError(f"object {expected} arrived damaged")


async def copy(tree: str, source: Call, target: Call) -> None:
    """Give `target` all of `tree`, sending only what it lacks."""
    await send(await _wanted(Object(tree, True), source, target), source, target)


async def send(objects: list[Object], source: Call, target: Call) -> None:
    if objects:
        name = uuid.uuid4().hex
        await source("offer", name, objects)
        while parcel := await source("pack", name):
            await target("unpack", parcel, name)


async def _wanted(root: Object, source: Call, target: Call) -> list[Object]:
    """Ask from the top down, a level at a time, and answer from the bottom up."""
    lacking: dict[Object, list[Object]] = {}
    level = [root]
    while level:
        missing: list[Object] = await target("lacking", level)
        folders = [found for found in missing if found.is_tree]
        contents: list[list[Object]] = await source("contents", folders) if folders else []
        lacking.update((found, []) for found in missing)
        lacking.update(zip(folders, contents, strict=True))
        level = list({inner for listing in contents for inner in listing if inner not in lacking})
    ordered: list[Object] = []

    def visit(wanted: Object) -> None:
        if wanted in lacking:
            for inner in lacking.pop(wanted):
                visit(inner)
            ordered.append(wanted)

    visit(root)
    return ordered
