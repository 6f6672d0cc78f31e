"""The bubblewrap back end: the driver's side of the launcher."""

import contextlib
import os
import resource
import shutil
import socket
import subprocess
import threading
from dataclasses import replace

from . import python, seccomp
from .conversation import Conversation, receive, send
from .layout import HOSTNAME, Layout, private_folders, refuse_links
from .limits import machine, resolve
from .protocol import Launch, Limits, Outcome, Place, SandboxError, Stop

_OPEN_FILES = 16384
_CANCELLED = Outcome("cancelled", None, b"")


def _pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _session_leader() -> list[str]:
    """Job control needs a session whose terminal is the command's own."""
    if not (program := shutil.which("setsid", path="/usr/bin:/bin") or shutil.which("setsid")):
        raise SandboxError("A terminal in the sandbox needs the program setsid. Install util-linux.")
    return [program, "-c"]


class _Launcher:
    """A launcher process, and its lanes that are free."""

    def __init__(self, program: str, staged: bool) -> None:
        self.control, theirs = _pair()
        self.idle: list[socket.socket] = []
        self.in_cgroup = False
        settings = program, "staged" if staged else "plain", str(machine()[0] * 9 // 10)
        with theirs:
            self.process = subprocess.Popen(
                python.command("launcher", "main", *settings),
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
                self.in_cgroup = receive(self.control)[1][0]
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

    def __init__(self, program: str, place: Place, *, staged: bool = True) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        self._state, self._machine = os.path.abspath(place.state), os.uname().machine
        self.program, self.staged = program, staged
        self._lock = threading.Lock()
        self._closed = False
        self._launcher = _Launcher(program, staged)  # It loads while the toolchain is searched.
        self._layout = Layout(self._state, os.path.abspath(place.project), dict(os.environ), place.settings)
        self.fingerprint = self._layout.fingerprint
        self._launcher.prepare(self._layout)
        offered = {"cgroups": self._launcher.in_cgroup, "seccomp": self._machine in seccomp.ARCHITECTURES}
        self.features = frozenset({"ports", "gpus", *[name for name, present in offered.items() if present]})

    def image_id(self, name: str, pulling: Stop | None = None) -> str:
        return ""

    def run(self, launch: Launch, stop: Stop | None = None) -> Outcome:
        if stop and stop.is_set:
            return _CANCELLED
        try:
            default = resolve(Limits(), self._state)
            limits = default if launch.limits == Limits() else resolve(launch.limits, self._state)
            request = self._request(launch, limits, max(default.disk or 0, limits.disk or 0))
            launcher, lane = self._lane()
            try:
                outcome = Conversation(lane, launch, limits, stop).hold(request)
            except BaseException as error:
                lane.close()
                with self._lock:  # `close` holds it until every sandbox is dead.
                    if self._closed and isinstance(error, SandboxError | OSError):
                        return _CANCELLED
                raise
        except OSError as error:
            raise SandboxError(f"The sandbox could not run the command: {error}") from error
        with self._lock:
            if self._closed or outcome.ending != "exited":
                lane.close()
                return replace(outcome, ending="cancelled", exit_code=None) if outcome.ending == "exited" else outcome
            launcher.idle.append(lane)
        return outcome

    def _request(self, launch: Launch, limits: Limits, room: int) -> dict[str, object]:
        """One `fallocate` of more than `room` would fill the disk before any watch could act, so it is refused."""
        steps, new_root = self._layout.steps(launch, limits.memory or 0)
        if not self.staged:
            refuse_links(steps)
        options = ["--hostname", HOSTNAME, "--chdir", launch.cwd]
        for name, value in self._layout.environment(launch).items():
            options += ["--setenv", name, value]
        # A NUL would end one option and start another.
        if "\0" in "".join((*options, *launch.argv)):
            raise SandboxError("A command, its folder and its variables cannot hold a NUL character.")
        if len(launch.ports) > 200 or not all(0 < port < 65536 for port in launch.ports):
            raise SandboxError("A sandbox can have up to 200 ports, each from 1 to 65535.")
        return {
            "argv": [*_session_leader(), *launch.argv] if launch.terminal and os.isatty(0) else list(launch.argv),
            "filters": [
                seccomp.program(self._machine, min((room >> 32) + 1, 1 << 30), pinned)
                if "seccomp" in self.features
                else b""
                for pinned in (False, True)
            ],
            "private": private_folders(launch.mounts),
            "memory": limits.memory,
            "processes": limits.processes,
            "cpus": launch.limits.cpus or 0,
            "options": options,
            "steps": steps,
            "new_root": new_root,
            "ports": list(launch.ports),
            "alone": launch.alone,
        }

    def _lane(self) -> tuple[_Launcher, socket.socket]:
        with self._lock:
            if self._closed:
                raise SandboxError("The sandbox is closed.")
            if self._launcher.process.poll() is None:
                with contextlib.suppress(BrokenPipeError):  # A dying one closes its sockets first.
                    return self._launcher, self._launcher.lane()
            self._launcher.close()
            self._launcher = _Launcher(self.program, self.staged)
            self._launcher.prepare(self._layout)
            return self._launcher, self._launcher.lane()

    def close(self) -> None:
        """Launches that are still running end as cancelled."""
        with self._lock:
            self._closed = True
            self._launcher.close()
