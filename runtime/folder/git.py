"""Asking the `git` program which files of a repository are not ignored.

For that only plumbing that reads is used, so no lock is needed and no filter runs.
"""

import os
import shutil
import stat
import subprocess
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from ..errors import MeaError

_KEPT_VARIABLES = tuple(f"GIT_CONFIG_{name}" for name in ("GLOBAL", "SYSTEM", "NOSYSTEM", "COUNT", "KEY_", "VALUE_"))
"""How their names start. They hold the user's settings, which may name a file of ignore rules."""
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "LC_ALL": "C"}
# An empty fsmonitor is off in every version; older ones would run a program named "false".
_NO_PROGRAMS = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
_USAGE_ERROR = 129


class Listing:
    """The paths that git shows below one folder: tracked, or untracked and not ignored."""

    def __init__(self, output: bytes, prefix: str, fold_case: bool) -> None:
        self.fold_case = fold_case
        self._output = b"\0" + output
        self._prefix = prefix
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        for record in self._fold(os.fsdecode(output)).split("\0")[:-1]:
            folder, _, name = record[2:].rpartition("/")
            # A final slash marks an untracked nested repository, or a folder outside a sparse checkout.
            if not name and record[0] == "?":
                folder, _, name = folder.rpartition("/")
            self._names[folder].add(name)
        self._folders = set(self._names)
        for folder in list(self._names):
            while folder:
                folder, _, name = folder.rpartition("/")
                self._names[folder].add(name)
                if folder in self._folders:
                    break
                self._folders.add(folder)

    def __bool__(self) -> bool:
        return bool(self._folders)

    def _fold(self, text: str) -> str:
        return unicodedata.normalize("NFC", text).lower() if self.fold_case else text

    def _key(self, path: str) -> str:
        return self._fold(path[len(self._prefix) :].removesuffix("/"))

    def shown(self, folder: str, names: Collection[str]) -> Collection[str]:
        """Those of `names` in `folder` that git shows, or that hold something it shows."""
        listed = self._names.get(self._key(folder), set())
        return {name for name in names if self._fold(name) in listed} if self.fold_case else listed

    def looked_into(self, folder: str) -> bool:
        """False for a submodule or nested repository, which git shows by name alone."""
        return self._key(folder) in self._folders

    def untracked(self, path: str) -> bool:
        return b"\0? %s\0" % os.fsencode(path[len(self._prefix) :]) in self._output


class Repository:
    """The repository whose work tree starts at `top`."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self._program = shutil.which("git")

    def listing(self, folder: Path, prefix: str) -> Listing | None:
        """What git shows in `folder`, for a caller whose paths start with `prefix`. None with no git program."""
        if not self._program:
            return None
        command = ("ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
        done = self._run(folder, *command, "--sparse", allowed=_USAGE_ERROR)
        if done.returncode:  # before git 2.35
            done = self._run(folder, *command)
        return Listing(done.stdout, prefix, self.fold_case)

    @cached_property
    def _settings(self) -> dict[str, str]:
        if not self._program:
            return {}
        done = self._run(self.top, "config", "-z", "--get-regexp", r"^core\.(excludesfile|ignorecase)$", allowed=1)
        pairs = (record.partition("\n") for record in os.fsdecode(done.stdout).split("\0"))
        return {key: value if has_value else "true" for key, has_value, value in pairs}

    @property
    def fold_case(self) -> bool:
        return self._settings.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1")

    def excludes(self) -> list[str]:
        """The text of the global excludes and of info/exclude."""
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
        personal = self.top / os.path.expanduser(self._settings.get("core.excludesfile", default))
        shared = self.top / ".git"
        if shared.is_file():
            shared = self.top / read_text(shared).removeprefix("gitdir:").strip()
        shared /= read_text(shared / "commondir").strip()
        # A home folder that can't be entered is common under sudo and in containers, and git carries on as well.
        return [read_text(personal) if os.path.exists(personal) else "", read_text(shared / "info/exclude")]

    def head(self) -> str | None:
        """The commit that is checked out, if there is one."""
        if not self._program:
            return None
        return self._run(self.top, "rev-parse", "-q", "--verify", "HEAD", allowed=1).stdout.decode().strip() or None

    def call(
        self, work_tree: Path, *arguments: str, data: bytes = b"", **variables: str
    ) -> subprocess.CompletedProcess[bytes]:
        """Run git in a work tree, with no hook, fetch or variable of the caller's."""
        return self._call(work_tree, work_tree, arguments, data, variables)

    def _call(
        self, work_tree: Path, folder: Path, arguments: Collection[str], data: bytes, variables: dict[str, str]
    ) -> subprocess.CompletedProcess[bytes]:
        env = {key: value for key, value in os.environ.items() if key.startswith(_KEPT_VARIABLES) or key[:4] != "GIT_"}
        # Naming the repository stops git from settling on an outer one when this one is damaged.
        place = (f"--git-dir={self.top / '.git'}", f"--work-tree={work_tree}")
        command = [self._program or "git", *place, *_NO_PROGRAMS, *arguments]
        return subprocess.run(command, cwd=folder, env=env | _QUIET | variables, input=data, capture_output=True)

    def _run(self, folder: Path, *arguments: str, allowed: int = 0) -> subprocess.CompletedProcess[bytes]:
        done = self._call(self.top, folder, arguments, b"", {})
        if done.returncode not in (0, allowed):
            raise MeaError(
                f"git can't read the repository at {self.top}, so mea can't tell which files are ignored. "
                f"Repair the repository or upgrade git. Git said: {done.stderr.decode(errors='replace').strip()}"
            )
        return done


def is_repository(folder: Path) -> bool:
    """Whether `folder` has a .git. An empty one is a leftover, which git passes over too."""
    marker = folder / ".git"
    return os.path.isfile(marker) or (os.path.isdir(marker) and bool(os.listdir(marker)))


def enclosing(root: Path) -> Repository | None:
    """The repository that `root` is in."""
    top = next(filter(is_repository, (root, *root.parents)), None)
    # Naming the repository skips git's own test of its owner, so that root can work on a user's project.
    if top and top != root and (top / ".git").lstat().st_uid not in (0, os.geteuid(), root.stat().st_uid):
        raise MeaError(
            f"{root} is inside the repository {top}, which belongs to another user and so can't be trusted to say "
            "which files are ignored. Move the project, or run `git init` in it."
        )
    return Repository(top) if top else None


def head(root: Path) -> str | None:
    repository = enclosing(root)
    return repository.head() if repository else None


def read_text(path: Path, *, follow_links: bool = True) -> str:
    """The text of a regular file, or '' if there is none."""
    try:
        regular = stat.S_ISREG(path.stat(follow_symlinks=follow_links).st_mode)
        return os.fsdecode(path.read_bytes()) if regular else ""
    except (FileNotFoundError, NotADirectoryError):
        return ""
