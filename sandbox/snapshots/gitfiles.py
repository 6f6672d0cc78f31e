"""The few git file formats that a snapshot's disposable repository needs, as pure functions.

Writing them here costs microseconds; asking git for them would cost several processes for each new tree.
"""

import hashlib
import itertools
import stat
import struct
import zlib
from array import array
from collections.abc import Sequence

from ..store import Entry

_PACK_KINDS = {b"commit": 1, b"tree": 2, b"blob": 3}


def _sealed(data: bytes) -> bytes:
    return data + hashlib.sha1(data).digest()


def _stored(data: bytes) -> bytes:
    """A zlib stream with no compression. For the usual small object, setting zlib up would be most of the cost."""
    if len(data) > 0xFFFF:
        return zlib.compress(data, 0)
    return b"x\1\1%s%s%s" % (struct.pack("<HH", len(data), len(data) ^ 0xFFFF), data, zlib.adler32(data).to_bytes(4))


def loose(kind: bytes, data: bytes) -> bytes:
    return _stored(b"%s %d\0%s" % (kind, len(data), data))


def commit(tree: str, time: int) -> bytes:
    who = b"mea <mea@localhost> %d +0000" % time
    return b"tree %s\nauthor %s\ncommitter %s\n\nSnapshot\n" % (tree.encode(), who, who)


def packed(kind: bytes, data: bytes) -> bytes:
    """One object as it stands in a pack."""
    size = len(data)
    header = [_PACK_KINDS[kind] << 4 | size & 15]
    size >>= 4
    while size:
        header[-1] |= 128
        header.append(size & 127)
        size >>= 7
    return bytes(header) + _stored(data)


def pack(objects: dict[str, bytes]) -> tuple[bytes, bytes]:
    """A pack, under 2 GB, of `packed` objects by id, and its index."""
    ids = sorted(objects)
    bodies = [objects[oid] for oid in ids]
    data = _sealed(b"PACK" + struct.pack(">II", 2, len(ids)) + b"".join(bodies))
    names, counts = bytes.fromhex("".join(ids)), [0] * 256
    for first in names[::20]:
        counts[first] += 1
    offsets = list(itertools.accumulate(map(len, bodies), initial=12))[:-1]
    parts = [
        b"\xfftOc\0\0\0\2",
        struct.pack(">256I", *itertools.accumulate(counts)),
        names,
        struct.pack(f">{2 * len(ids)}I", *map(zlib.crc32, bodies), *offsets),
        data[-20:],
    ]
    return data, _sealed(b"".join(parts))


def index_entry(path: bytes, entry: Entry, size: int, mtime: int) -> bytes:
    """Holds only the stat data that git compares under `core.checkStat = minimal`."""
    mode = entry.mode if entry.is_link else 0o100755 if entry.mode & stat.S_IXUSR else 0o100644
    fixed = struct.pack(
        ">8xI12xI8xI20sH", mtime, mode, size & 0xFFFFFFFF, bytes.fromhex(entry.id), min(len(path), 4095)
    )
    return (fixed + path).ljust(_entry_size(path), b"\0")


def _entry_size(path: bytes) -> int:
    return (70 + len(path)) & ~7


def entries_of(index: bytes, paths: Sequence[bytes]) -> list[bytes]:
    edges = itertools.accumulate(map(_entry_size, paths), initial=12)
    return [index[start:end] for start, end in itertools.pairwise(edges)]


def index(entries: Sequence[bytes], extension: bytes = b"") -> bytes:
    return _sealed(b"DIRC" + struct.pack(">II", 2, len(entries)) + b"".join(entries) + extension)


def link(shared: str, deleted: int) -> bytes:
    """The extension that makes an index a difference from a shared one, less the positions set in `deleted`."""
    body = bytes.fromhex(shared) + _bitmap(deleted) + _bitmap(0)
    return b"link" + struct.pack(">I", len(body)) + body


def _bitmap(bits: int) -> bytes:
    """EWAH with no compression: one marker word that announces the literal words after it."""
    count = (bits.bit_length() + 63) // 64
    words = array("Q", bits.to_bytes(count * 8, "little"))
    words.byteswap()
    return struct.pack(">IIQ", bits.bit_length(), count + 1, count << 33) + words.tobytes() + bytes(4)
