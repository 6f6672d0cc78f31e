"""One launch in one container that has been created: from its start until all its processes are dead."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from docker import APIClient
from docker.errors import APIError

from ..limits import DiskWatch
from ..protocol import Ending, Launch, Outcome, SandboxError, Stop
from .script import ASK_TO_END, Script
from .stdio import Stdio
from .stream import Stream
from .syscalls import Program
from .usage import Usage

PROGRAM_PATH = "/mea/syscalls"
_TICK = 0.25


@dataclass
class OneShot:
    api: APIClient
    name: str
    launch: Launch
    """With its limits resolved."""
    script: Script
    usage: Usage
    program: Program | None
    tty: bool

    def run(self, disk: DiskWatch, stops: Sequence[Stop]) -> Outcome:
        limits = self.launch.limits
        with contextlib.ExitStack() as stack:
            stack.callback(self.usage.close)
            attached = self.api.attach_socket(self.name, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            stream = stack.enter_context(contextlib.closing(Stream(attached, framed=not self.tty)))
            self.api.start(self.name)
            if self.launch.ports:
                stack.enter_context(self._ports())
            if self.tty:
                self._resize()
                stack.enter_context(_raw_terminal())
            stdio = stack.enter_context(contextlib.closing(Stdio(stream, self.script, self.launch, limits.output or 0)))
            ending = self._watch(stdio, disk, stops)
            if ending != "exited":
                stdio.abandon()
                self._kill()
                _readable([stdio.ended], 1)  # What it printed last is still on its way.
            code = self.api.wait(self.name, timeout=self.api.timeout)["StatusCode"]
        if stdio.error:
            raise stdio.error
        if ending == "exited":
            ending = self._verdict()
        limit = getattr(limits, ending, None)
        used = (self.usage.cpu_seconds, self.usage.peak_memory)
        return Outcome(ending, code if ending == "exited" else None, bytes(stdio.output), *used, limit)

    def _watch(self, stdio: Stdio, disk: DiskWatch, stops: Sequence[Stop]) -> Ending:
        deadline = time.monotonic() + self.launch.timeout
        while True:
            _readable([stdio.ended, stdio.trouble, *stops], min(_TICK, deadline - time.monotonic()))
            ended = stdio.ended.is_set
            if stdio.trouble.is_set:
                return "output"
            if ended:
                return "exited"
            if stop := next((stop for stop in stops if stop.is_set), None):
                self._ask_to_end(stdio, stop.grace)
                return "cancelled"
            self.usage.sample()
            if self.usage.met:
                return self.usage.met
            if disk.exceeded(self.usage.unlinked):
                return "disk"
            if time.monotonic() >= deadline:
                return "timeout"
            if self.tty:
                self._resize()

    def _verdict(self) -> Ending:
        """A kill for memory can exit 0, so the counters decide."""
        if counters := self.script.counters():
            self.usage.read(counters)
        else:
            self.usage.sample()
        if not self.script.started and not self.usage.met:
            fault = self.script.parts[0].decode(errors="replace").strip() or "it ended before the command began"
            hint = " mea needs /bin/sh in the image." if "exec /bin/sh" in fault else ""
            raise SandboxError(f"The container could not start: {fault}.{hint}")
        return self.usage.met or "exited"

    def _ask_to_end(self, stdio: Stdio, grace: float) -> None:
        if grace:
            with contextlib.suppress(APIError):  # `docker kill` would reach only the first process.
                signaller = self.api.exec_create(self.name, ["/bin/sh", "-c", ASK_TO_END])["Id"]
                self.api.exec_start(signaller, detach=True)
            _readable([stdio.ended], grace)

    def _kill(self) -> None:
        with contextlib.suppress(APIError):  # It may have just ended. The wait that follows is the proof.
            self.api.kill(self.name)

    @contextlib.contextmanager
    def _ports(self) -> Iterator[None]:
        from .ports import Ports

        if not self.program:
            raise SandboxError("Network access from Docker needs a daemon on x86-64 or ARM64.")
        started = self.api.exec_create(self.name, [PROGRAM_PATH], stdin=True, stderr=False)["Id"]
        with contextlib.closing(Stream(self.api.exec_start(started, socket=True))) as stream:
            ports = Ports(stream, self.program, self.launch.ports)
            try:
                yield
            finally:
                stream.shutdown(socket.SHUT_RDWR)
                ports.thread.join(5)

    def _resize(self) -> None:
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size(0)
            self.api.resize(self.name, lines, columns)


def _readable(switches: Sequence[Stop], seconds: float) -> None:
    poll = select.poll()
    for switch in switches:
        poll.register(switch, select.POLLIN)
    poll.poll(max(0, seconds) * 1000)


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    import termios
    import tty

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        # Unread input goes too: it may be the terminal's answer to a query that the command printed.
        termios.tcsetattr(0, termios.TCSAFLUSH, saved)
