"""The bubblewrap back end: the driver's side of the launcher."""

import contextlib
import marshal
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from .layout import HOSTNAME, Layout, refuse_links
from .output import Output
from .protocol import Ending, Launch, Outcome, SandboxError, Stop

_OPEN_FILES = 16384
_START = "import sys; sys.path.append(sys.argv.pop()); from sandbox.launcher import main; main()"


def _pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _send(channel: socket.socket, value: object, *handles: int) -> None:
    """A message has a size limit and a file has none, so the value goes in a file."""
    file = os.memfd_create("mea")
    try:
        os.pwrite(file, marshal.dumps(value), 0)  # pyright: ignore[reportArgumentType]
        socket.send_fds(channel, [b"."], [file, *handles], socket.MSG_NOSIGNAL)
    finally:
        os.close(file)


def _reply(channel: socket.socket) -> int | None:
    if not (message := channel.recv(65536)):
        raise SandboxError("The process that starts sandboxes has ended.")
    code, fault = marshal.loads(message)
    if fault:
        raise SandboxError(f"The sandbox could not start: {fault}")
    return code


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
                _send(self.control, layout.root)
            try:
                _reply(self.control)
            except ConnectionResetError:  # It gave up before reading; the reason is still waiting.
                _reply(self.control)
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
        self.features: frozenset[str] = frozenset()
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
                ending, code, output = _converse(lane, request, launch.timeout, stop)
            except BaseException:
                lane.close()
                raise
        except OSError as error:
            raise SandboxError(f"The sandbox could not run the command: {error}") from error
        with self._lock:
            if self._closed or ending != "exited":
                lane.close()
                return Outcome("cancelled" if ending == "exited" else ending, None, output)
            launcher.idle.append(lane)
        return Outcome("exited", _not_started(output) if code is None else code, output)

    def _request(self, launch: Launch) -> object:
        steps, new_root = self._layout.steps(launch)
        if not self.staged:
            refuse_links(steps)
        options = ["--hostname", HOSTNAME, "--chdir", launch.cwd]
        for name, value in self._layout.environment(launch).items():
            options += ["--setenv", name, value]
        # A NUL would end one option and start another.
        if any("\0" in word for word in (*options, *launch.argv)):
            raise SandboxError("A command, its folder and its variables cannot hold a NUL character.")
        return list(launch.argv), options, steps, new_root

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


def _converse(
    lane: socket.socket, request: object, timeout: float, stop: Stop | None
) -> tuple[Ending, int | None, bytes]:
    pipe, pipe_end = os.pipe()
    try:
        try:
            _send(lane, request, pipe_end)
        finally:
            os.close(pipe_end)
        output = Output()
        try:
            ending = _watch(lane.fileno(), pipe, output, timeout, stop)
        except BaseException:
            lane.shutdown(socket.SHUT_WR)
            lane.recv(1)  # The caller's clean-up must not race with a live sandbox.
            raise
        if ending != "exited":
            lane.shutdown(socket.SHUT_WR)
        code = _reply(lane)
        os.set_blocking(pipe, False)
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(pipe, 65536):
                output.add(chunk)
        return ending, code, bytes(output)
    finally:
        os.close(pipe)


def _watch(lane: int, pipe: int, output: Output, timeout: float, stop: Stop | None) -> Ending:
    """Collect output until the launcher replies, or it is time to end the launch."""
    deadline = time.monotonic() + timeout
    poll = select.poll()
    for source in (lane, pipe, stop) if stop else (lane, pipe):
        poll.register(source, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0:
        ready = dict(poll.poll(min(left, 3600) * 1000))
        if lane in ready:
            return "exited"
        if stop and stop.fileno() in ready:
            return "cancelled"
        if pipe in ready:
            if chunk := os.read(pipe, 65536):
                output.add(chunk)
            else:
                poll.unregister(pipe)
    return "timeout"


def _not_started(output: bytes) -> int:
    """Bubblewrap reports an exit code only for a command that it started. Give a shell's code, or raise its fault."""
    if output.startswith(b"bwrap: execvp "):
        return 127 if output.endswith(b"No such file or directory\n") else 126
    raise SandboxError(f"The sandbox failed: {output[-2000:].decode(errors='replace').strip() or 'bwrap was killed'}")
