"""Path patterns and sets of them.

A path is relative to the project's root, with `/` between names. In a pattern, `*` and `?` stay within one name and
`**` stands for any number of names, also none: `src/**` covers `src` itself. A pattern that ends in a plain name
covers everything below that name; one that ends in `*` or `?` wildcards (`src/*`, `*.py`) stops at that level, and
`with_contents` gives its wider reading.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import Generic, TypeVar

from .globs import ANY, Glob, GlobIndex, meet

T = TypeVar("T")

# One name of a pattern: plain text, a glob, or None for `**`.
Part = str | Glob | None

MAX_PATTERN_LENGTH = 4096

# A backslash separates names, as on Windows, so a special character is written as its code: `{x2a}` for `*`.
_SPECIAL = re.compile(r"[*?\\{]|\A[~! \t\r\n]|[ \t\r\n]\Z|(?<=\A[A-Za-z]):(?=/|\Z)")
_ESCAPED = re.compile(r"\{x(2a|3f|5c|7b|7e|21|20|09|0d|0a|3a)\}")
_OUTSIDE = re.compile(r"/|~/|~\Z|[A-Za-z]:/")
_ALTERNATIVES = re.compile(r"\{[^{},]*,[^{}]*\}")


def normalize(text: str) -> str:
    """The one spelling of a typed pattern. Raises ValueError, with the remedy, if it is not one inside the project."""
    if len(text) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a path of {len(text):,} characters is over the limit of {MAX_PATTERN_LENGTH:,}")
    typed = text.strip(" \t\r\n").replace("\\", "/")
    if problem := _problem(typed):
        raise ValueError(f"{text!r} {problem}")
    names: list[str] = []
    for name in typed.split("/"):
        if name == "..":
            # Only a plain name can be stepped back over: a wildcard or a placeholder may stand for several.
            if not names or not set(names.pop()).isdisjoint("*?{"):
                raise ValueError(f"{text!r} may lead outside the project; write it from the root, without '..'")
        elif name not in ("", "."):
            names += _split_double_star(name, text)
    names = [name for at, name in enumerate(names) if name != "**" or names[at + 1 : at + 2] != ["**"]]
    pattern = "/".join(names) or "**"
    # `./~` and the like have lost what marked their first or last character as plain.
    pattern = re.sub(r"\A(?:[! \t\r\n]|~(?=/|\Z))|[ \t\r\n]\Z|(?<=\A[A-Za-z]):(?=/)", _code, pattern)
    return with_contents(pattern) if typed.endswith("/") else pattern


def _problem(typed: str) -> str | None:
    if not typed:
        return "is empty; write '.' for the whole project"
    if "\0" in typed:
        return "holds a NUL byte, which no path can"
    if _OUTSIDE.match(typed):
        return "is outside the project; write it relative to the project's root"
    if typed.startswith("!"):
        return "starts with '!', but patterns can't be negated; list the paths that you mean"
    if _ALTERNATIVES.search(typed):
        return "has alternatives in braces, which patterns don't have; list each one as a pattern of its own"
    return None


def _split_double_star(name: str, text: str) -> list[str]:
    """`**.py` means `**/*.py`, and `test**` means `test*/**`."""
    if "**" not in name:
        return [name]
    if not name.strip("*"):
        return ["**"]
    if "**" in name.strip("*"):
        raise ValueError(f"{text!r} has '**' in the middle of a name; write '*', or '/**/' to cross folders")
    return ["**"] * name.startswith("**") + [re.sub(r"\*+", "*", name)] + ["**"] * name.endswith("**")


def escape(path: str) -> str:
    """A pattern for exactly this path (and what is below it), whatever characters it holds."""
    return _SPECIAL.sub(_code, path)


def _code(match: re.Match[str]) -> str:
    return f"{{x{ord(match[0]):02x}}}"


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text) if "{" in text else text


def _is_wild(text: str) -> bool:
    return "*" in text or "?" in text


def with_contents(pattern: str) -> str:
    """The pattern, widened to cover everything below whatever it matches."""
    last = pattern.rpartition("/")[2]
    return f"{pattern}/**" if _is_wild(last) and last != "**" else pattern


def parse(pattern: str) -> list[Part]:
    return [_part(name) for name in pattern.split("/")]


def _part(name: str) -> Part:
    if not _is_wild(name):
        return _unescape(name)
    return None if name == "**" else tuple(map(_unescape, name.replace("?", ANY).split("*")))


def literal_start(pattern: str) -> str:
    """The names before the first wildcard, as a real path; '' if there are none."""
    return _unescape("/".join(takewhile(lambda name: not _is_wild(name), pattern.split("/"))))


def anchor(pattern: str) -> tuple[str | Glob, ...]:
    """The names before the first `**`, which alone decide what a pattern overlaps."""
    parts = takewhile(lambda part: part is not None, parse(pattern))
    return tuple(part for part in parts if part is not None)


def overlap(a: str, b: str) -> bool:
    """Whether the two can touch the same path in any tree, now or later.

    A file `a` collides with `a/b`, and any name may turn out to be a folder. So only a difference before either
    pattern ends or reaches a `**` keeps them apart.
    """
    return all(meet(_as_glob(x), _as_glob(y)) for x, y in zip(anchor(a), anchor(b), strict=False))


def _as_glob(part: str | Glob) -> Glob:
    return (part,) if isinstance(part, str) else part


class _Node(Generic[T]):
    __slots__ = ("deep", "here", "index", "loops", "onward", "plain", "wild")

    def __init__(self, loops: bool = False) -> None:
        self.plain: dict[str, _Node[T]] = {}
        self.wild: dict[Glob, _Node[T]] = {}
        self.index: GlobIndex | None = None
        self.deep: _Node[T] | None = None  # what follows a `**`
        self.loops = loops  # this is such a node, so it outlasts any name
        self.here: list[T] = []  # patterns that cover this path alone
        self.onward: list[T] = []  # patterns that cover it and all below

    def child(self, part: Part) -> "_Node[T]":
        if part is None:
            self.deep = self.deep or _Node(loops=True)
            return self.deep
        if isinstance(part, str):
            return self.plain.get(part) or self.plain.setdefault(part, _Node())
        if part not in self.wild:
            self.index = self.index or GlobIndex()
            self.index.add(part)
            self.wild[part] = _Node()
        return self.wild[part]


def _advance(nodes: list[_Node[T]], name: str) -> list[_Node[T]]:
    found: list[_Node[T]] = []
    for node in nodes:
        if node.loops:
            found.append(node)
        if child := node.plain.get(name):
            found.append(child)
        if node.index:
            found += [node.wild[glob] for glob in node.index.meeting((name,))]
    return _with_deep(found)


def _with_deep(nodes: list[_Node[T]]) -> list[_Node[T]]:
    for node in nodes:
        if node.deep:
            nodes.append(node.deep)
    return nodes if len(nodes) < 2 else list(dict.fromkeys(nodes))


class PathIndex(Generic[T]):
    """Values filed under patterns, found by path at a cost that follows the path, not the number of patterns."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def add(self, pattern: str, value: T) -> None:
        parts = parse(pattern)
        stops = isinstance(parts[-1], tuple)
        node = self._root
        for part in parts[:-1] if parts[-1] is None else parts:
            node = node.child(part)
        (node.here if stops else node.onward).append(value)

    def covering(self, path: str) -> Iterator[T]:
        """The value of each added pattern that covers `path`, once for each `add`."""
        above, nodes = self._walk(path)
        for node in dict.fromkeys(above):
            yield from node.onward
        for node in nodes:
            yield from node.here

    def _walk(self, path: str) -> tuple[list[_Node[T]], list[_Node[T]]]:
        """The nodes on the way that cover all below them, and the nodes at the path's end."""
        nodes = _with_deep([self._root])
        above = [node for node in nodes if node.onward]
        for name in path.split("/") if path else ():
            nodes = _advance(nodes, name)
            if not nodes:
                break
            above += [node for node in nodes if node.onward]
        return above, nodes


class PathSet:
    """The paths that any of some normalised patterns cover. A folder of '' is the project's root."""

    __slots__ = ("_index", "patterns")

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns: tuple[str, ...] = tuple(dict.fromkeys([patterns] if isinstance(patterns, str) else patterns))
        self._index: PathIndex[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PathSet) and frozenset(self.patterns) == frozenset(other.patterns)

    def __hash__(self) -> int:
        return hash(frozenset(self.patterns))

    def __reduce__(self) -> tuple[type["PathSet"], tuple[tuple[str, ...]]]:
        return PathSet, (self.patterns,)

    def __repr__(self) -> str:
        return f"PathSet({list(self.patterns)!r})"

    def covers(self, path: str) -> bool:
        above, nodes = self._walk(path)
        return bool(above) or any(node.here for node in nodes)

    def covers_all(self, folder: str) -> bool:
        """Whether everything below `folder` is certainly covered."""
        above, nodes = self._walk(folder)
        stars = ((node, node.wild.get(("", ""))) for node in nodes)
        return bool(above) or any(star and (star.onward or (star.here and node.loops)) for node, star in stars)

    def reaches(self, folder: str) -> bool:
        """Whether something below `folder` may be covered."""
        above, nodes = self._walk(folder)
        return bool(above) or any(node.plain or node.wild for node in nodes)

    def names(self, folder: str) -> Collection[str] | None:
        """The only names in `folder` that can matter, or None if any can."""
        above, nodes = self._walk(folder)
        if above or any(node.wild or node.loops for node in nodes):
            return None
        if len(nodes) == 1:
            return nodes[0].plain.keys()
        return {name: None for node in nodes for name in node.plain}.keys()

    def _walk(self, path: str) -> tuple[list[_Node[str]], list[_Node[str]]]:
        if self._index is None:
            # Published only when whole, since threads share a set.
            index: PathIndex[str] = PathIndex()
            for pattern in self.patterns:
                index.add(pattern, pattern)
            self._index = index
        return self._index._walk(path)
