"""Which paths are ignored, decided from plain data so that a worker needs neither git nor the user's folder."""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import Any

from ...scheduler.paths import literal_start

CACHES = frozenset(
    {
        "__pycache__",
        ".pytest_cache",
        ".mypy_cache",
        ".ruff_cache",
        ".hypothesis",
        ".pytype",
        ".eslintcache",
        ".stylelintcache",
        ".parcel-cache",
        ".sass-cache",
        ".DS_Store",
    }
)
"""Tools rebuild these, so mea never imports them."""

DISPOSABLE = CACHES - {".hypothesis"}
"""Those that are deleted along with their folder. People commit the failing examples that Hypothesis saves."""

DEPENDENCIES = ("node_modules", "bower_components", "__pypackages__", ".venv", ".pixi", ".gocache")

WITHOUT_GIT = "".join(f"{name}/\n" for name in DEPENDENCIES) + (
    "*.env\n.env.*\n.envrc\n!.env.example\n!.env.sample\n!.env.template\n"
)
"""Rules for a project that git can't be asked about. Its own .gitignore files override them."""

_CLASSES = {b"digit": b"0-9", b"lower": b"a-z", b"upper": b"A-Z", b"alpha": b"a-zA-Z", b"alnum": b"a-zA-Z0-9"}
"""Named classes, which git knows and pathspec doesn't."""

_ANY_NAME = "\x01" * 24
"""A name that only a rule for every name matches."""


def is_cache(path: str) -> bool:
    return not CACHES.isdisjoint(path.split("/"))


@dataclass(frozen=True)
class IgnoreRules:
    """Folders in `texts` and `repositories` are relative to the outermost repository and end in `/`, or are ''."""

    texts: dict[str, str] = field(default_factory=dict)
    """The rules of each folder. At a repository's top, the global excludes and info/exclude come first."""
    prefix: str = ""
    """Where the project lies in its repository."""
    repositories: list[str] = field(default_factory=list)
    """Nested repositories, which the rules above them don't reach."""
    folders: list[str] = field(default_factory=list)
    """Paths in the project that count as ignored whatever the rules say."""
    fold_case: bool = False

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "IgnoreRules":
        return cls(**data)

    def add(self, folder: str, text: str) -> None:
        """Append the lines of an ignore file to the rules of `folder`."""
        lines = (line.removesuffix("\r") for line in text.removeprefix("\ufeff").split("\n"))
        if rules := "".join(f"{line}\n" for line in lines if line.strip(" ") and not line.startswith("#")):
            self.texts[folder] = self.texts.get(folder, "") + rules

    def ignored(self, path: str, is_folder: bool) -> bool:
        """Whether `path`, or a folder above it, is ignored."""
        if self.folders and any(map(f"{path}/".startswith, (f"{folder}/" for folder in self.folders))):
            return True
        if not self.texts:
            return False
        full = self.prefix + path
        start = max((len(top) for top in self.repositories if full.startswith(top)), default=0)
        deciding: list[tuple[int, str]] = []
        while True:
            if text := self.texts.get(full[:start]):
                deciding.insert(0, (start, text))
            start = full.find("/", start) + 1
            step = full[: start - 1] if start else full
            verdicts = (_verdict(text, step[at:], is_folder or start > 0, self.fold_case) for at, text in deciding)
            if next((verdict for verdict in verdicts if verdict is not None), False):
                return True
            if not start:
                return False

    def names_outright(self, pattern: str, is_folder: bool = False) -> bool:
        """Whether the pattern's literal start is ignored, so that whoever wrote it must mean ignored files.

        Say if that start is known to be a folder: `/*` with `!/src/` ignores only a file named `src`.
        """
        if not (start := literal_start(pattern)):
            return False
        if self.ignored(start, True) or (start == pattern and not is_folder and self.ignored(start, False)):
            return True
        # `data/*` ignores a folder while keeping its .gitkeep. A rule for every name everywhere singles out nothing.
        return self.ignores_all_in(f"{start}/") and not self.ignores_all_in(start[: start.rfind("/") + 1])

    def ignores_all_in(self, folder: str) -> bool:
        """Whether a file in `folder` ('' or ending in `/`) is ignored unless a rule makes an exception of it."""
        return self.ignored(folder + _ANY_NAME, False)

    def drop_blanket_rules(self) -> None:
        """Forget the rules that ignore the whole project, and keep those that single out files in it."""
        for folder, text in self.texts.items():
            lines = [f"{line}\n" for line in text.split("\n")[:-1]]
            alone = (IgnoreRules({folder: line}, self.prefix, fold_case=self.fold_case) for line in lines)
            kept = (line for line, rule in zip(lines, alone, strict=True) if not rule.ignores_all_in(""))
            self.texts[folder] = "".join(kept)


def _verdict(text: str, path: str, is_folder: bool, fold_case: bool) -> bool | None:
    """What the last line that matches `path` itself says, if any does."""
    name = os.fsencode(path)
    folded = _searchable(name, fold_case)
    for clue, rule in _rules(text, is_folder, fold_case):
        if clue in folded and rule.matches(name):
            return rule.ignores
    return None


def _searchable(data: bytes, fold_case: bool) -> str:
    """`in` is several times faster on text than on bytes."""
    return (data.lower() if fold_case else data).decode("latin-1")


@functools.lru_cache(maxsize=4096)
def _rules(text: str, is_folder: bool, fold_case: bool) -> list[tuple[str, "_Rule"]]:
    """The lines that can apply, last first, each with text that any path which it matches must hold."""
    rules = []
    for line in reversed(text.split("\n")):
        bare = line.rstrip(" ")
        if (len(bare) - len(bare.rstrip("\\"))) % 2 and bare != line:
            bare += " "
        glob = os.fsencode(bare.removeprefix("!").removesuffix("/"))
        if glob and (is_folder or not bare.endswith("/")):
            clue = max(re.split(rb"[*?/]|[\[\\].*", glob, flags=re.DOTALL), key=len)
            rules.append((_searchable(clue, fold_case), _Rule(glob, not bare.startswith("!"), fold_case)))
    return rules


@dataclass
class _Rule:
    """Loading pathspec is slow, so it is left until a line with a wildcard comes close to matching."""

    glob: bytes
    ignores: bool
    fold_case: bool

    def matches(self, path: bytes) -> bool:
        if re.search(rb"[*?\[\\]", self.glob):
            return bool(self._regex and self._regex.fullmatch(b"top/%s/" % path))
        plain, path = self.glob.removeprefix(b"/"), path if b"/" in self.glob else path.rpartition(b"/")[2]
        return plain.lower() == path.lower() if self.fold_case else plain == path

    @functools.cached_property
    def _regex(self) -> re.Pattern[bytes] | None:
        """An expression for `top/<path>/`.

        pathspec also matches everything below a match, which gives wrong answers once lines are negated. Spelt as an
        anchored folder and matched in full, a line matches just what git matches.
        """
        from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

        glob = self.glob.removeprefix(b"/") if b"/" in self.glob else b"**/" + self.glob
        if glob.rpartition(b"/")[2] == b"**":
            glob += b"/*"
        glob = re.sub(rb"\[:([a-z]+):\]", lambda found: _CLASSES.get(found[1], found[0]), glob)
        try:
            regex, _ = GitIgnoreSpecPattern.pattern_to_regex(b"/top/%s/" % glob)
            return re.compile(regex, re.DOTALL | (re.IGNORECASE if self.fold_case else 0)) if regex else None
        except (ValueError, re.error):
            return None  # git, too, lets a malformed line match nothing
