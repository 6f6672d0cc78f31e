"""What the probes of the conformance suite are made with, and how one is run."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .files import remove
from .protocol import Bind, Launch, Mount, Outcome, Sandbox, SandboxError, Stop

Opener = Callable[[Path, str], Sandbox]
"""Opens a back end, given a state folder and a project."""

UNSAFE = "Run no untrusted work on this back end. Upgrade it, or choose another with --sandbox."
BROKEN = "Upgrade this back end, or choose another with --sandbox."
STORAGE = "Set MEA_HOME to a folder on a local file system such as ext4, XFS or Btrfs."

CONNECT = (
    "connect() { if command -v bash > /dev/null; then "
    "bash -c 'exec 3<> /dev/tcp/127.0.0.1/$0 && cat >&3 && cat <&3' $1; else nc 127.0.0.1 $1; fi; }"
)
"""A shell function that talks to a port on the loopback. A system without bash has busybox."""


class ProbeError(Exception):
    """A back end did not behave as it must."""


@dataclass(frozen=True)
class Rig:
    """A back end, with a project whose snapshot is the folder `tree`."""

    sandbox: Sandbox
    state: Path
    project: Path
    tree: Path
    opener: Opener | None = None

    def launch(self, script: str, *, timeout: float = 60, **options: Any) -> Outcome:
        return self.sandbox.run(Launch(("sh", "-c", script), str(self.project), (self.snapshot(),), timeout, **options))

    def wait_for(self, name: str, running: Future[Outcome]) -> None:
        while not ((self.tree / name).exists() or running.done()):
            time.sleep(0.005)

    @contextlib.contextmanager
    def reopened(self) -> Iterator["Rig"]:
        assert self.opener
        with contextlib.closing(self.opener(self.state, str(self.project))) as sandbox:
            yield Rig(sandbox, self.state, self.project, self.tree)

    def run(self, script: str, *mounts: Mount, timeout: float = 60, stop: Stop | None = None, **env: str) -> Outcome:
        mounts = mounts or (self.snapshot(),)
        return self.sandbox.run(Launch(("sh", "-c", script), str(self.project), mounts, timeout, env), stop)

    def snapshot(self, *, writable: bool = True) -> Bind:
        return Bind(str(self.tree), str(self.project), writable)

    def holds(self, *conditions: str, mounts: tuple[Mount, ...] = (), **env: str) -> None:
        """Each shell condition is true, in turn, in one sandbox."""
        script = "\n".join(f"( {condition} ) || exit {n}" for n, condition in enumerate(conditions, 1))
        outcome = self.run(script, *mounts, timeout=60, stop=None, **env)
        failed = dict(enumerate(conditions, 1)).get(outcome.exit_code or 0, script)
        expect(outcome.exit_code == 0, f"`{failed}` is false inside: {outcome}")


@dataclass(frozen=True)
class Probe:
    name: str
    remedy: str
    needs: str | None
    check: Callable[[Rig], None]


@dataclass(frozen=True)
class Finding:
    probe: Probe
    verdict: Literal["pass", "fail", "skip"]
    detail: str = ""


PROBES: list[Probe] = []


def probe(remedy: str, needs: str | None = None) -> Callable[[Callable[[Rig], None]], None]:
    return lambda check: PROBES.append(Probe(check.__name__, remedy, needs, check))


def examine(probe: Probe, opener: Opener, folder: Path) -> Finding:
    """Run one probe on a back end of its own, in a temporary folder below `folder`."""
    top = Path(tempfile.mkdtemp(prefix="probe-", dir=folder)).resolve()
    state, project = top / "state", top / "project"
    try:
        (state / "tree").mkdir(parents=True)
        project.mkdir()
        with contextlib.closing(opener(state, str(project))) as sandbox:
            if probe.needs and probe.needs not in sandbox.features:
                return Finding(probe, "skip", f"this back end has no {probe.needs} here")
            probe.check(Rig(sandbox, state, project, state / "tree", opener))
    except (ProbeError, SandboxError, OSError) as error:
        return Finding(probe, "fail", str(error))
    finally:
        remove(top)
    return Finding(probe, "pass")


@contextlib.contextmanager
def short_name(path: str) -> Iterator[str]:
    """A socket's address holds about 100 bytes, so its folder is named through a short link."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        os.symlink(os.path.dirname(path), f"{short}/to")
        yield f"{short}/to/{os.path.basename(path)}"


def bind_socket(server: socket.socket, path: str) -> None:
    with short_name(path) as name:
        server.bind(name)


def expect(condition: object, fault: object) -> None:
    if not condition:
        raise ProbeError(str(fault))
