"""An index that finds the overlapping patterns without comparing every pair."""

from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

from .globs import Glob, GlobIndex, ends

T = TypeVar("T")

# The names of a pattern before its first `**`; see `paths.anchor`.
Anchor = tuple[str | Glob, ...]

# Globs with the same ends (`*a*`, `*b*`) all overlap each other. Past this many in one folder, the rest are filed as
# one, `head*tail`. That can only add overlaps, and it keeps their number linear.
_MAX_LOOKALIKES = 32


class _Folder(Generic[T]):
    __slots__ = ("children", "lookalikes", "plain", "value", "wild")

    def __init__(self) -> None:
        self.value: T | None = None
        self.children: dict[Glob, _Folder[T]] = {}
        self.wild: GlobIndex | None = None
        self.plain: GlobIndex | None = None  # built only once a glob asks about this folder
        self.lookalikes: Counter[tuple[str, str]] | None = None

    def filed_as(self, part: str | Glob) -> Glob:
        """The name of the child for this part, which is made if need be."""
        name = (part,) if isinstance(part, str) else part
        if name in self.children:
            return name
        if isinstance(part, str):
            index = self.plain
        else:
            self.lookalikes = self.lookalikes or Counter()
            self.lookalikes[ends(part)] += 1
            if self.lookalikes[ends(part)] > _MAX_LOOKALIKES and (name := ends(part)) in self.children:
                return name
            index = self.wild = self.wild or GlobIndex()
        self.children[name] = _Folder()
        if index:
            index.add(name)
        return name

    def meeting(self, name: Glob) -> list["_Folder[T]"]:
        names = self.wild.meeting(name) if self.wild else []
        if not _is_plain(name):
            self.plain = self.plain or GlobIndex(filter(_is_plain, self.children))
            names += self.plain.meeting(name)
        elif name in self.children:
            names.append(name)
        return [self.children[found] for found in names]


def _is_plain(name: Glob) -> bool:
    return name == ends(name)[:1]


class AnchorIndex(Generic[T]):
    """One value for each distinct anchor."""

    def __init__(self) -> None:
        self._root: _Folder[T] = _Folder()

    def add(self, anchor: Anchor, value: T) -> tuple[T, list[T]]:
        """The value filed under the anchor. If that is the new one, also the values of the anchors it overlaps."""
        folder, names = self._root, []
        for part in anchor:
            names.append(folder.filed_as(part))
            folder = folder.children[names[-1]]
        if folder.value is not None:
            return folder.value, []
        others = [found.value for found in self._overlapping(names) if found.value is not None]
        folder.value = value
        return value, others

    def _overlapping(self, names: list[Glob]) -> Iterator[_Folder[T]]:
        folders = [self._root]
        for name in names:
            yield from folders
            folders = [child for folder in folders for child in folder.meeting(name)]
        while folders:
            folder = folders.pop()
            yield folder
            folders += folder.children.values()
