"""Remedies for trouble that the sandbox may have caused."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..sandbox.protocol import Outcome
from ..scheduler.paths import PathSet
from .plans.models import Plan

# Neither cmake nor javac says why it can't make a folder.
_READ_ONLY = re.compile(
    r"(?i:read-only file system)|EROFS|\bTS5033\b|Unable to \(re\)create|could not create parent directories"
)
_COMPILER = re.compile(r"\btsc\b(?!.*--noEmit)")
_NO_PROGRAM = re.compile(r"(?m)^bwrap: execvp ([^\s/]+): No such file|: ([^\s/:]+): (?:command )?not found$")
_NO_PROGRAM_FOR_UV = re.compile(r"Failed to spawn: `?([^\s/`]+)`?$", re.MULTILINE)
_NO_FILE = re.compile(
    r"(?i)no such|not found|not exist|not a dir|no rule|missing|ENOENT|can(no|')t|could ?n[o']t|unable"
)
_NO_WORKSPACE = re.compile(r"failed to find a workspace root|references a workspace")
_REMEDIES = {
    "unsupported mandatory extension: 'link'": "libgit2 can't read the snapshot's split index, so run "
    "`git update-index --no-split-index` first, which in a check needs `scratch = true`",
    "ambiguous argument 'HEAD": "a snapshot's repository has one commit, and no history",
    "Creating virtual environment at": "the project has no environment, so run `uv sync` before mea",
    "go: downloading": "if a Go module is missing, run `go mod download` before mea",
}


def hint(command: str, outcome: Outcome, hidden: Sequence[str], named: PathSet, *, read_only: bool) -> str:
    """Worded to follow a failure's reason. `hidden` holds the ignored paths, and `named` those that were shown."""
    output = outcome.output[-20_000:].decode(errors="replace")
    if remedy := next((remedy for sign, remedy in _REMEDIES.items() if sign in output), None):
        return f"; {remedy}"
    # TypeScript's native compiler crashes on a read-only tree without naming the cause.
    if read_only and (_READ_ONLY.search(output) or (_COMPILER.search(command) and "panic:" in output)):
        return "; checks see a read-only tree, so give one that must write `scratch = true` (`--scratch`)"
    if missing := (_NO_PROGRAM if outcome.exit_code == 127 else _NO_PROGRAM_FOR_UV).search(output):
        name = missing[missing.lastindex or 0]
        return f"; there is no {name} on the sandbox's PATH, so install it or check its spelling"
    # A build names the ignored files that it makes, so only the lines that miss something count.
    complaints = "\n".join(filter(_NO_FILE.search, output.splitlines()))
    if path := _mentioned(f"{command}\n{complaints}", hidden, named):
        return f"; {path} is ignored, so it is hidden from all but a contract that names it in `reads`"
    if _NO_WORKSPACE.search(output) or re.search(r"(?<![\w./])\.\./", complaints):
        return "; files outside the project are hidden, so run mea from a folder that holds all that it needs"
    return ""


def _mentioned(text: str, hidden: Sequence[str], named: PathSet) -> str | None:
    for path in filter(text.__contains__, hidden):
        # A plain word such as `build` counts only where it is used as a path.
        name = re.escape(path)
        as_path = name if "." in path or "/" in path else f"(?:(?<=/){name}|{name}(?=/))"
        for mention in re.findall(rf"(?<![\w.-]){as_path}(?![\w-]|\.\w)(?:/[\w./-]*\w)?", text):
            if not (named.covers(mention) or named.reaches(mention)):
                return path
    return None


def before_run(plan: Plan, root: Path) -> str | None:
    """Advice on a run that the sandbox would make far slower than it need be."""
    if plan.setup or not (root / "go.mod").exists() or (root / ".gocache").exists():
        return None
    checks = [*plan.guards, *(check for contract in plan.demands for check in contract.checks)]
    if not any(re.search(r"\b(go (test|vet|build|run)|make)\b", check.run) for check in checks):
        return None
    return (
        "Each sandbox will compile Go's standard library anew. To spare that, add .gocache to .gitignore and run your "
        "checks once with GOCACHE=$PWD/.gocache."
    )
