"""Wildcards within one name. Matching never backtracks and compiles nothing."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from itertools import chain

# A glob is the pieces between its stars, so a plain name is a glob of one piece.
Glob = tuple[str, ...]

# Stands for `?` in a piece. No file name can hold it.
ANY = "\0"

_LAST_CHARACTER = chr(0x10FFFF)
_WORTH_AN_INDEX = 8


def meet(a: Glob, b: Glob) -> bool:
    """Whether some name matches both."""
    if len(a) == 1:
        return _matches(b, a[0])
    if len(b) == 1:
        return _matches(a, b[0])
    # With a star on each side, a long enough name has room for every inner piece of both.
    return _agree(a[0], b[0]) and _agree(a[-1][::-1], b[-1][::-1])


def _agree(a: str, b: str) -> bool:
    """Whether the two can be equal as far as the shorter one goes."""
    if ANY in a or ANY in b:
        return all(x == y or ANY in (x, y) for x, y in zip(a, b, strict=False))
    return a.startswith(b) or b.startswith(a)


def _matches(glob: Glob, name: str) -> bool:
    if len(glob) == 1:
        return len(name) == len(glob[0]) and _agree(glob[0], name)
    start, end = len(glob[0]), len(name) - len(glob[-1])
    if start > end or not _agree(glob[0], name) or not _agree(glob[-1], name[end:]):
        return False
    for piece in glob[1:-1]:
        # The leftmost fit leaves the most room for the rest, so no other needs trying.
        found = _find(piece, name, start, end)
        if found < 0:
            return False
        start = found + len(piece)
    return True


def _find(piece: str, name: str, start: int, end: int) -> int:
    if ANY not in piece and ANY not in name:
        return name.find(piece, start, end)
    return next((at for at in range(start, end - len(piece) + 1) if _agree(piece, name[at:])), -1)


def ends(glob: Glob) -> tuple[str, str]:
    """The text before the first wildcard, and the text after the last."""
    return glob[0].partition(ANY)[0], glob[-1].rpartition(ANY)[2]


class _ByPrefix:
    def __init__(self) -> None:
        self._globs: dict[str, list[Glob]] = {}
        self._sorted: list[str] = []

    def add(self, text: str, glob: Glob) -> None:
        if text not in self._globs:
            insort(self._sorted, text)
        self._globs.setdefault(text, []).append(glob)

    def agreeing(self, text: str) -> tuple[int, Iterable[Glob]]:
        """The globs filed under a prefix or an extension of `text`, lazily, and roughly how many they are."""
        found = [globs for size in range(len(text) + 1) if (globs := self._globs.get(text[:size]))]
        longer = range(bisect_left(self._sorted, text + ANY), bisect_left(self._sorted, text + _LAST_CHARACTER * 256))
        rest = (glob for at in longer for glob in self._globs[self._sorted[at]])
        return sum(map(len, found)) + len(longer), chain(*found, rest)


class GlobIndex:
    """Finds the globs that meet a given one, looking only at those whose start or end agrees with it."""

    def __init__(self, globs: Iterable[Glob] = ()) -> None:
        self._all: list[Glob] = []
        self._heads, self._tails = _ByPrefix(), _ByPrefix()
        for glob in globs:
            self.add(glob)

    def add(self, glob: Glob) -> None:
        head, tail = ends(glob)
        self._all.append(glob)
        self._heads.add(head, glob)
        self._tails.add(tail[::-1], glob)

    def meeting(self, glob: Glob) -> list[Glob]:
        candidates: Iterable[Glob] = self._all
        if len(self._all) > _WORTH_AN_INDEX:
            head, tail = ends(glob)
            sides = self._heads.agreeing(head), self._tails.agreeing(tail[::-1])
            candidates = min(sides, key=lambda side: side[0])[1]
        return [other for other in candidates if meet(glob, other)]
