"""The bubblewrap back end: the driver's side of the launcher."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

from .conversation import Conversation, receive, send
from .layout import HOSTNAME, Layout, refuse_links
from .protocol import Launch, Outcome, SandboxError, Stop

_OPEN_FILES = 16384
_START = "import sys; sys.path.append(sys.argv.pop()); from sandbox.launcher import main; main()"


def _pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


class _Launcher:
    """A launcher process, and its lanes that are free."""

    def __init__(self, program: str, staged: bool) -> None:
        self.control, theirs = _pair()
        self.idle: list[socket.socket] = []
        python = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _START]
        with theirs:
            self.process = subprocess.Popen(
                [*python, program, "staged" if staged else "plain", str(Path(__file__).absolute().parents[1])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # Enough to load this interpreter, and to have it encode paths as this process does.
                env={name: value for name, value in os.environ.items() if name.startswith(("LD_LIB", "LANG", "LC_"))},
                start_new_session=True,
            )

    def prepare(self, layout: Layout) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                send(self.control, layout.root)
            try:
                receive(self.control)
            except ConnectionResetError:  # It gave up before reading; the reason is still waiting.
                receive(self.control)
        except BaseException:
            self.close()
            raise

    def lane(self) -> socket.socket:
        if self.idle:
            return self.idle.pop()
        ours, theirs = _pair()
        with theirs:
            socket.send_fds(self.control, [b"."], [theirs.fileno()], socket.MSG_NOSIGNAL)
        return ours

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        self.process.wait()
        for channel in (self.control, *self.idle):
            channel.close()


class Bubblewrap:
    """Runs each launch under `program`. See `launcher` for what `staged` means."""

    name = "bwrap"

    def __init__(self, program: str, state: Path, project: str, *, staged: bool = True) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        self.features: frozenset[str] = frozenset({"ports"})
        self.program, self.staged = program, staged
        self._lock = threading.Lock()
        self._closed = False
        self._launcher = _Launcher(program, staged)  # It loads while the toolchain is searched.
        self._layout = Layout(os.path.abspath(state), os.path.abspath(project), dict(os.environ))
        self.fingerprint = self._layout.fingerprint
        self._launcher.prepare(self._layout)

    def run(self, launch: Launch, stop: Stop | None = None) -> Outcome:
        if stop and stop.is_set:
            return Outcome("cancelled", None, b"")
        request = self._request(launch)
        try:
            launcher, lane = self._lane()
            try:
                outcome = Conversation(lane, launch, stop).hold(request)
            except BaseException:
                lane.close()
                raise
        except OSError as error:
            raise SandboxError(f"The sandbox could not run the command: {error}") from error
        with self._lock:
            if self._closed or outcome.ending != "exited":
                lane.close()
                return Outcome("cancelled", None, outcome.output) if outcome.ending == "exited" else outcome
            launcher.idle.append(lane)
        return outcome

    def _request(self, launch: Launch) -> dict[str, object]:
        steps, new_root = self._layout.steps(launch)
        if not self.staged:
            refuse_links(steps)
        options = ["--hostname", HOSTNAME, "--chdir", launch.cwd]
        for name, value in self._layout.environment(launch).items():
            options += ["--setenv", name, value]
        # A NUL would end one option and start another.
        if any("\0" in word for word in (*options, *launch.argv)):
            raise SandboxError("A command, its folder and its variables cannot hold a NUL character.")
        if len(launch.ports) > 200 or not all(0 < port < 65536 for port in launch.ports):
            raise SandboxError("A sandbox can have up to 200 ports, each from 1 to 65535.")
        return {
            "argv": list(launch.argv),
            "options": options,
            "steps": steps,
            "new_root": new_root,
            "ports": list(launch.ports),
        }

    def _lane(self) -> tuple[_Launcher, socket.socket]:
        with self._lock:
            if self._closed:
                raise SandboxError("The sandbox is closed.")
            if self._launcher.process.poll() is not None:
                self._launcher.close()
                self._launcher = _Launcher(self.program, self.staged)
                self._launcher.prepare(self._layout)
            return self._launcher, self._launcher.lane()

    def close(self) -> None:
        """Launches that are still running end as cancelled."""
        with self._lock:
            self._closed = True
            self._launcher.close()
