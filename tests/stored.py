"""Stored trees, to and from the dictionaries of `projects.on_disk`."""

import os
import stat

from hypothesis import strategies as st

from mea.sandbox.store import EMPTY, Entry, Store
from mea.sandbox.trees import FOLDER, Trees


def open_trees(folder):
    return Trees(Store(folder))


def text(content, mode=0o644):
    return content.encode(), mode


def stored(trees, model):
    def entry(content):
        if content is None:
            return FOLDER
        if isinstance(content, str):
            return Entry(stat.S_IFLNK, trees.store.put(os.fsencode(content)))
        return Entry(stat.S_IFREG | content[1], trees.store.put(content[0]))

    return trees.edit(EMPTY, {path: entry(content) for path, content in model.items()})


def loaded(trees, tree):
    def content(entry):
        if entry.is_folder:
            return None
        data = trees.store.read(entry.id)
        return os.fsdecode(data) if entry.is_link else (data, stat.S_IMODE(entry.mode))

    return {path: content(entry) for path, entry in trees.walk(tree)}


def lay_out(root, model):
    root.mkdir(exist_ok=True)
    for path, content in model.items():
        target = root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            target.mkdir(exist_ok=True)
        elif isinstance(content, str):
            target.symlink_to(content)
        else:
            target.write_bytes(content[0])
            target.chmod(content[1])


def _flat(nested, prefix=""):
    model = {}
    for name, content in nested.items():
        model[prefix + name] = None if isinstance(content, dict) else content
        if isinstance(content, dict):
            model |= _flat(content, f"{prefix}{name}/")
    return model


NAMES = ["a", "a.b", "a0", 'q" \n\udcff']
FILES = st.tuples(st.sampled_from([b"", b"one\n", b"two\r\n\xe9"]), st.sampled_from([0o644, 0o755, 0o600, 0o444]))
LINKS = st.sampled_from(["a", "../nowhere"])


def models(leaves=FILES | LINKS, names=NAMES, least=0):
    """Trees over so few names that two of them meet in every way. `least=1` leaves no folder empty."""
    inner = leaves
    for _ in range(2):
        inner = leaves | st.dictionaries(st.sampled_from(names), inner, min_size=least, max_size=3)
    return st.dictionaries(st.sampled_from(names), inner).map(_flat)
