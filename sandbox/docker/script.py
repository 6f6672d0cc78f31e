"""The shell that runs a command inside its container, and the reading of what that shell prints.

The command and its variables arrive on standard input. So they can hold any byte, and `docker inspect` and the
daemon's disk never hold a secret.
"""

import os
import re
import shlex
import uuid
from collections.abc import Mapping

from ..protocol import Launch, SandboxError

SHELL = ("/bin/sh", "-c", "mea_n='\n'; IFS= read -r mea_job && eval \"${1:-$mea_job}\"", "sh")
HELPERS = 3
"""Processes that are not the command's: init, the shell and its lifeline."""

_STOPPING = "/dev/shm/.mea-stopping"
ASK_TO_END = f"true >{_STOPPING}; kill -TERM -1; kill -CONT -1"

COUNTERS = (
    *("memory.peak", "memory.events", "pids.events", "cpu.stat"),
    *("memory/memory.max_usage_in_bytes", "memory/memory.oom_control", "pids/pids.events", "cpuacct/cpuacct.usage"),
)
"""Files of the container's cgroup, in version 2 and in version 1."""
_REPORT = (
    f"cd /sys/fs/cgroup && for f in {' '.join(COUNTERS)}; do "
    '[ -r $f ] && while read -r line; do echo "${f#*/} $line"; done <$f; done >&4'
)
# When the driver dies, the daemon closes this input.
_LIFELINE = "exec 5<&0; { trap '' TERM; read -r _ <&5; kill -9 -1; } >/dev/null 4>&- & exec 5<&- </dev/null"
_REPORT_LIMIT = 4096


def _quoted(text: str) -> str:
    if "\0" in text:
        raise SandboxError("A command, its folder and its variables cannot hold a NUL character.")
    return shlex.quote(text).replace("\n", "'\"$mea_n\"'")


class Script:
    """The shell prints a mark before the command starts and after it ends, and then the kernel's counters."""

    def __init__(self, launch: Launch, env: Mapping[str, str], project: str | None) -> None:
        """With `project`, the programs of its dependency folders go first on the image's PATH."""
        token = uuid.uuid4().hex
        self._mark, self._held = b"\x1e" + token.encode(), b""
        self.parts = [b""]
        """What came before the first mark, and an item for each mark. The command's own output is not kept here."""
        mark = f"printf '\\036{token}' >&4"
        fed = launch.terminal or launch.stdin is not None
        merged = not launch.terminal and launch.stdout is None
        command = _command(launch, env, project)
        self.bare = os.fsencode(f"mea_n='\n'; cd {_quoted(launch.cwd)} || exit 125; {command}")
        """The command alone, for a container whose process 1 does the rest."""
        steps = [
            f"trap : TERM INT; cd {_quoted(launch.cwd)} || exit; exec 4>&2 2>/dev/null",
            ":" if fed else _LIFELINE,
            mark,
            f"(exec {'>&4 ' * merged}2>&4 4>&-; {command})",
            "mea_code=$?",
            # After a request to end, the command's children get their time to clean up too.
            f"while [ -e {_STOPPING} ] && set -- /proc/[0-9]* && [ $# -gt {HELPERS - fed} ]; do sleep 0.05; done",
            f"kill -9 -1; {mark}; {_REPORT}; exit $mea_code",
        ]
        self.text = "; ".join(steps)

    def line(self) -> bytes:
        return os.fsencode(self.text) + b"\n"

    @property
    def started(self) -> bool:
        return len(self.parts) > 1

    def output(self, chunk: bytes) -> bytes:
        """The command's part of the next piece of standard error. An empty piece ends the stream."""
        pieces = (self._held + chunk).split(self._mark)
        start = pieces[-1].rfind(b"\x1e")
        self._held = b""
        if chunk and start >= 0 and self._mark.startswith(pieces[-1][start:]):
            pieces[-1], self._held = pieces[-1][:start], pieces[-1][start:]
        own = b""
        for number, piece in enumerate(pieces):
            if number and len(self.parts) < 3:
                self.parts.append(b"")
            if len(self.parts) == 2:
                own += piece
            else:
                self.parts[-1] = (self.parts[-1] + piece)[:_REPORT_LIMIT]
        return own

    def counters(self) -> dict[str, int]:
        return parse_counters(b"".join(self.parts[2:]).decode(errors="replace"))


def parse_counters(text: str) -> dict[str, int]:
    """From lines of `COUNTERS`, each after its file's name."""
    return {name: int(value) for name, value in re.findall(r"(?ma)^(.+) (\d{1,20})\r?$", text)}


def _command(launch: Launch, env: Mapping[str, str], project: str | None) -> str:
    steps = []
    if project and ":" not in project:
        # A venv from the host is of use only if its interpreter is in the image too.
        for folder, sign in (("node_modules/.bin", ""), (".venv/bin", "python")):
            path = _quoted(f"{project}/{folder}")
            steps.append(f"[ -x {path}/{sign} ] && PATH={path}:$PATH")
    pairs = {name: _quoted(f"{name}={value}") for name, value in env.items()}
    odd = [pairs.pop(name) for name in env if not (name.isascii() and name.isidentifier())]
    argv = " ".join([*(["env", "--", *odd] if odd else []), *map(_quoted, launch.argv)])
    return "; ".join([*steps, f"set -- {argv}", f"export {' '.join(pairs.values())}", 'exec "$@"'])
