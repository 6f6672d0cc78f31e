import asyncio
import contextlib
import pickle
import random
import stat
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mea.sandbox import transfer
from mea.sandbox.store import EMPTY, LARGE, Entry, Store, StoreError
from mea.sandbox.transfer import Depot, copy, difference, one_parcel, send
from mea.sandbox.trees import Trees

# Few names and contents, so that the same object turns up at many depths.
contents = st.sampled_from([b"", b"a", b"b", b"c" * 100, b"l" * LARGE, b"L" * (LARGE + 1)])
names = st.sampled_from(["a", "b", "a.b", "\udcff"])
shapes = st.dictionaries(names, st.recursive(contents, lambda inner: st.dictionaries(names, inner), max_leaves=8))


class CutError(Exception):
    pass


class End:
    """A store behind a wire, which counts what arrives and may break."""

    def __init__(self, folder):
        self.trees = Trees(Store(Path(folder)))
        self.depot = Depot(self.trees)
        self.received, self.parcels_left = [], None

    async def __call__(self, method, *arguments):
        if method == "unpack":
            if self.parcels_left == 0:
                raise CutError
            self.parcels_left = self.parcels_left and self.parcels_left - 1
            self.received += [(piece.object.id, len(piece.data)) for piece in arguments[0]]
        return pickle.loads(pickle.dumps(getattr(self.depot, method)(*arguments)))

    def build(self, shape):
        def entry(value):
            if isinstance(value, dict):
                return Entry(stat.S_IFDIR, self.build(value))
            return Entry(0o100644, self.trees.store.put(value))

        return self.trees.edit(EMPTY, {name: entry(value) for name, value in shape.items()})

    def shape(self, tree):
        return {
            name: self.shape(entry.id) if entry.is_folder else self.trees.store.read(entry.id)
            for name, entry in self.trees.listing(tree).items()
        }

    def ids(self, tree):
        return {tree, *(entry.id for _, entry in self.trees.walk(tree))}


@contextlib.contextmanager
def ends():
    with tempfile.TemporaryDirectory() as folder:
        pair = End(f"{folder}/source"), End(f"{folder}/target")
        yield pair
        for end in pair:
            end.depot.close()
            end.trees.store.close()


@settings(max_examples=60)
@given(shapes, shapes)
def test_a_copy_sends_exactly_what_the_target_lacks(old, new):
    with ends() as (source, target):
        had = target.ids(target.build(old)) | {EMPTY}
        tree = source.build(new)
        asyncio.run(copy(tree, source, target))
        assert target.shape(tree) == new
        lacked = source.ids(tree) - had
        assert {oid for oid, _ in target.received} == lacked
        assert sum(size for _, size in target.received) == sum(map(source.trees.store.size, lacked))


@settings(max_examples=60)
@given(shapes, st.integers(0, 8))
def test_a_cut_transfer_leaves_no_tree_without_its_contents(shape, parcels):
    with ends() as (source, target), pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "PARCEL_BYTES", 1)
        tree = source.build(shape)
        target.parcels_left = parcels
        with contextlib.suppress(CutError):
            asyncio.run(copy(tree, source, target))
        for folder in [tree, *(entry.id for _, entry in source.trees.walk(tree) if entry.is_folder)]:
            if folder in target.trees.store:
                assert target.shape(folder) == source.shape(folder)
        target.parcels_left = None
        asyncio.run(copy(tree, source, target))
        assert target.shape(tree) == shape


@settings(max_examples=60)
@given(shapes, shapes, shapes)
def test_a_difference_completes_a_tree_from_the_bottom_up(base, earlier, new):
    with ends() as (source, _):
        known, tree = source.build(base), source.build(new)
        held = {found.id for found in difference(source.trees, source.build(earlier), known)}
        present = source.ids(known) | held | {EMPTY}
        for found in difference(source.trees, tree, known, held):
            assert found.id not in held
            assert not found.is_tree or source.ids(found.id) - {found.id} <= present
            present.add(found.id)
        assert source.ids(tree) <= present


def test_one_changed_file_travels_with_only_the_folders_above_it():
    shape = {f"d{n}": {f"f{m}": b"%d %d" % (n, m) for m in range(30)} for n in range(30)}
    with ends() as (source, target):
        base = source.build(shape)
        target.build(shape)
        shape["d7"]["f3"] = b"changed"
        tree = source.build(shape)
        parcel = one_parcel(source.trees, difference(source.trees, tree, base))
        assert len(parcel) == 3
        target.depot.unpack(parcel)
        assert target.shape(tree) == shape


@pytest.mark.parametrize("shape", [{"large": bytes(LARGE + 1)}, {str(n): bytes([n]) * LARGE for n in range(5)}])
def test_a_big_change_does_not_fit_in_one_parcel(shape):
    with ends() as (source, _):
        assert one_parcel(source.trees, difference(source.trees, source.build(shape), EMPTY)) is None


def test_a_large_file_is_never_held_whole():
    size, chunk = 96 * LARGE, random.Random(0).randbytes(LARGE)
    with ends() as (source, target):
        blob = source.trees.store.put_large(size, [chunk] * 96)
        tree = source.trees.edit(EMPTY, {"large": Entry(0o100644, blob)})
        tracemalloc.start()
        asyncio.run(copy(tree, source, target))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert target.trees.store.size(blob) == size
        assert peak < size / 3


def test_a_damaged_object_is_refused_with_all_above_it():
    with ends() as (source, target):
        tree = source.build({"file": b"right"})
        first, *rest = one_parcel(source.trees, difference(source.trees, tree, EMPTY))
        with pytest.raises(StoreError, match="damaged"):
            target.depot.unpack([first._replace(data=b"wrong"), *rest])
        assert first.object.id not in target.trees.store
        assert tree not in target.trees.store


WIDE = {f"file{n}": b"%d" % n for n in range(400)}


@settings(max_examples=40)
@given(shapes, shapes, st.sets(st.sampled_from(sorted(WIDE)), max_size=5))
def test_a_wide_folder_travels_as_its_changed_entries(old, new, removed):
    wanted = {name: value for name, value in WIDE.items() if name not in removed} | new | {"file7.5": b"new"}
    with ends() as (source, target):
        base, tree = source.build(WIDE | old), source.build(wanted)
        target.build(WIDE | old)
        asyncio.run(send(difference(source.trees, tree, base), source, target))
        assert target.shape(tree) == wanted
        assert dict(target.received)[tree] < 400 < source.trees.store.size(tree) / 10
