"""A run's result as a git branch, with a commit for each contract. The user's work tree and index are not touched."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...sandbox import checkout
from ...sandbox.store import EMPTY
from ...scheduler.paths import PathSet
from ..context import Context
from ..errors import MeaError
from ..events import Branched, Landing
from ..state import State
from ..tasks import to_completion
from . import git
from .ignore import CACHES, IgnoreRules
from .project import Project

_IDENTITY = tuple(f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL"))


def require_free(root: Path, name: str) -> git.Repository:
    """The project's repository, if it can take a new branch of that name."""
    repository = git.enclosing(root)
    if repository is None or not shutil.which("git"):
        raise MeaError(f"--branch needs git, and {root} to be in a repository. Plain `mea apply` does not.")
    if name.startswith("-") or repository.call(repository.top, "check-ref-format", f"refs/heads/{name}").returncode:
        raise MeaError(f"{name!r} can't be the name of a git branch.")
    if not repository.call(repository.top, "show-ref", "-q", "--verify", f"refs/heads/{name}").returncode:
        raise MeaError(f"The branch {name} already exists. Choose another name.")
    return repository


async def write_branch(context: Context, project: Project, name: str) -> None:
    def write() -> None:
        repository = require_free(project.root, name)
        with tempfile.TemporaryDirectory(dir=context.ledger.path.parent) as scratch:
            writer = _Writer(context, repository, Path(scratch), project.root.relative_to(repository.top))
            commit = writer.commits()
            writer.git("update-ref", "-m", f"mea: run {context.state.opened.run_id}", f"refs/heads/{name}", commit, "")
        context.record(Branched(tree=context.state.head, name=name, commit=commit))

    await to_completion(write)


class _Writer:
    """Stages each tree from a checkout of its own, so that the user's attributes and filters apply as in `git add`."""

    def __init__(self, context: Context, repository: git.Repository, scratch: Path, prefix: Path) -> None:
        self._context, self._repository, self._prefix = context, repository, prefix
        self._top = scratch / "tree"
        self._env = {"GIT_INDEX_FILE": str(scratch / "index")} | {
            key: os.environ[key] for key in _IDENTITY if key in os.environ
        }
        (self._top / prefix).mkdir(parents=True)
        for parent in prefix.parents:
            (self._top / parent / ".gitignore").write_bytes(
                os.fsencode(git.read_text(repository.top / parent / ".gitignore"))
            )
        if repository.call(self._top, "var", "GIT_COMMITTER_IDENT", data=b"", **self._env).returncode:
            self._env |= {key: "mea" if key.endswith("NAME") else "mea@localhost" for key in _IDENTITY}

    def git(self, *arguments: str, data: bytes = b"") -> str:
        done = self._repository.call(self._top, "-c", "core.splitIndex=false", *arguments, data=data, **self._env)
        if done.returncode:
            raise MeaError(
                f"git {arguments[0]} failed, so no branch was made: {done.stderr.decode(errors='replace').strip()}"
            )
        return os.fsdecode(done.stdout).strip()

    def commits(self) -> str:
        """Returns the last. Work that was uncommitted at the start comes first, since the checks ran with it."""
        state, trees = self._context.state, self._context.trees
        commit = state.opened.commit
        self.git("read-tree", commit or "--empty")
        self._refuse_submodules()
        committed, previous = self.git("write-tree"), None
        folder, times = str(self._top / self._prefix), itertools.count(1)
        for landing in (None, *state.landings):
            tree, mtime = landing.tree if landing else state.start, next(times)
            checkout.move(trees, folder, previous or EMPTY, tree, mtime)
            ignored = self._forced() if previous is None else self._moved(previous, tree)
            if names := b"".join(os.fsencode(path) + b"\0" for path in ignored):
                self.git("update-index", "--add", "--replace", "-z", "--stdin", data=names)
            self.git("add", "--all", "--", f":(literal){self._prefix}", *self._never_imported())
            staged, previous = self.git("write-tree"), tree
            if landing or staged != committed:
                text = (
                    "\n".join(_message(state, landing))
                    if landing
                    else "Keep the work that was uncommitted when mea began"
                )
                parent = ("-p", commit) if commit else ()
                commit = self.git("commit-tree", staged, *parent, data=text.encode(errors="replace"))
        assert commit
        return commit

    def _never_imported(self) -> Iterator[str]:
        """mea's trees hold no caches and no outputs of the setup, and their absence is no deletion."""
        yield from (f":(exclude,glob)**/{name}{below}" for name in sorted(CACHES) for below in ("", "/**"))
        if setup := self._context.rules.plan.setup:
            yield from (f":(exclude,literal){self._prefix / output}" for output in setup.outputs)

    def _forced(self) -> Iterator[Path]:
        """A file that the user has staged with `git add --force` is not ignored."""
        repository = self._repository
        listed = repository.call(repository.top, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard").stdout
        for path in map(Path, os.fsdecode(listed).split("\0")[:-1]):
            inner = path.is_relative_to(self._prefix) and str(path.relative_to(self._prefix))
            if inner and (entry := self._context.trees.entry(self._context.state.start, inner)) and not entry.is_folder:
                yield path

    def _moved(self, before: str, after: str) -> Iterator[Path]:
        """A new ignored file that is no output was moved there, and would pass for deleted."""
        survey = self._context.state.survey
        rules, outputs = IgnoreRules.from_json(survey.rules), PathSet(survey.outputs)
        changes = self._context.trees.diff(before, after)
        added = (path for path, old, new in changes if new and not new.is_folder and not old)
        return (self._prefix / path for path in added if not outputs.covers(path) and rules.ignored(path, False))

    def _refuse_submodules(self) -> None:
        state = self._context.state
        listed = (record.split("\t", 1) for record in self.git("ls-files", "-z", "--stage").split("\0") if record)
        modules = [Path(path) for status, path in listed if status.startswith("160000")]
        for change in self._context.trees.diff(state.start, state.head) if modules else ():
            if any((self._prefix / change.path).is_relative_to(module) for module in modules):
                raise MeaError(f"{change.path} is in a submodule, which a branch can't hold. Use plain `mea apply`.")


def _message(state: State, landing: Landing) -> Iterator[str]:
    record = state.contracts[landing.contract]
    spec = record.terms.spec
    yield from (" ".join(landing.contract.split()), "", spec.get("run") or spec.get("goal", ""), "", "Evidence:")
    places = [(key, state.head if key in record.lasting else record.attempts[-1].branch) for key in record.terms.checks]
    for key, tree in (*places, *((guard, state.head) for guard in (*state.guards, *state.end_guards))):
        for evidence in [found for found in state.evidence_for(key, tree) if found.verdict == "pass"][-1:]:
            yield f"- pass on tree {evidence.tree[:12]}: {' '.join(evidence.command.split())}"
    yield from ("", f"Mea-Run: {state.opened.run_id}", f"Mea-Attempt: {landing.attempt}", f"Mea-Tree: {landing.tree}")
