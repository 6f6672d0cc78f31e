"""The remedy for a failure that the sandbox may have caused. Each is worded to follow the reason."""

import re
from collections.abc import Sequence

from ..sandbox.protocol import Outcome
from ..scheduler.paths import PathSet

_READ_ONLY = re.compile(r"(?i:read-only file system)|EROFS|\bTS5033\b")
_COMPILER = re.compile(r"\btsc\b(?!.*--noEmit)")
_NOT_FOUND = re.compile(r"(?m)^bwrap: execvp ([^\s/]+): No such file|: ([^\s/:]+): (?:command )?not found$")


def hint(command: str, outcome: Outcome, hidden: Sequence[str], named: PathSet, *, read_only: bool) -> str:
    """`hidden` holds the project's ignored paths, and `named` those of them that the contract is shown."""
    output = outcome.output[-20_000:].decode(errors="replace")
    # TypeScript's native compiler crashes on a read-only tree without naming the cause.
    if read_only and (_READ_ONLY.search(output) or (_COMPILER.search(command) and "panic:" in output)):
        return "; checks see a read-only tree, so give one that must write `scratch = true`"
    if outcome.exit_code == 127 and (missing := _NOT_FOUND.search(output)):
        return f"; there is no {missing[1] or missing[2]} on the sandbox's PATH, so install it or check its spelling"
    if path := _mentioned(f"{command}\n{output}", hidden, named):
        return f"; {path} is ignored, so it is hidden unless the contract names it in `reads`"
    return ""


def _mentioned(text: str, hidden: Sequence[str], named: PathSet) -> str | None:
    for path in filter(text.__contains__, hidden):
        # A plain word such as `build` counts only where it is used as a path.
        after = r"(?![\w-]|\.\w)" if "." in path or "/" in path else "(?=/)"
        for mention in re.findall(rf"(?<![\w.-]){re.escape(path)}{after}(?:/[\w./-]*\w)?", text):
            if not (named.covers(mention) or named.reaches(mention)):
                return path
    return None
