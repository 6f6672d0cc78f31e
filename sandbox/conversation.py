"""The driver's side of one launch: it collects the output, and decides when the sandbox must end."""

import contextlib
import marshal
import os
import select
import socket
import time
from typing import TYPE_CHECKING, Any

from .layout import private_folders
from .limits import DiskWatch
from .output import Output
from .protocol import Ending, Launch, Limits, Outcome, SandboxError, Stop
from .streams import Streams

try:
    from os import memfd_create  # It saves loading ctypes.
except ImportError:
    from .kernel import memfd_create

if TYPE_CHECKING:
    from .watchdog import Sample, Watchdog

_NEVER = float("inf")
_BRIEF = 0.5
"""A launch this short may have come and gone between two looks, so its largest process is held against the limit."""
_CODE = 16 << 20
"""Allowed in that figure for mapped programs and libraries."""
_watched: set[object] = set()


def send(channel: socket.socket, value: object, *handles: int) -> None:
    """A message has a size limit and a file has none, so the value goes in a file."""
    file = memfd_create("mea")
    try:
        os.pwrite(file, marshal.dumps(value), 0)  # pyright: ignore[reportArgumentType]
        socket.send_fds(channel, [b"."], [file, *handles], socket.MSG_NOSIGNAL)
    finally:
        os.close(file)


def receive(channel: socket.socket) -> tuple[str, list[Any], list[int]]:
    """The launcher's next message: its kind, its values and its descriptors."""
    message, extras, _, _ = channel.recvmsg(32768, socket.CMSG_SPACE(1024), socket.MSG_CMSG_CLOEXEC)
    if not message:
        raise SandboxError("The process that starts sandboxes has ended.")
    kind, *values = marshal.loads(message)
    if kind == "fault":
        raise SandboxError(f"The sandbox could not start: {values[0]}")
    return kind, values, [handle for _, _, data in extras for handle in memoryview(data).cast("i")]


class Conversation:
    def __init__(self, lane: socket.socket, launch: Launch, limits: Limits, stop: Stop | None) -> None:
        """`limits` are resolved."""
        self._lane, self._launch, self._limits, self._stop = lane, launch, limits, stop
        self._disk = DiskWatch(launch.mounts, limits.disk or 0)
        self._began, self._next_look = time.monotonic(), _NEVER
        self._printed, self._cpu_seconds, self._peak = 0, 0.0, 0
        self._watchdog: Watchdog | None = None
        self._in_cgroup = self._killed = False
        self._stack = contextlib.ExitStack()
        self._streams = Streams(self._stack)
        self._output = Output()
        self._poll = select.poll()
        self._deadline = time.monotonic() + launch.timeout
        self._ending: Ending = "exited"
        self._result: list[Any] = []

    def hold(self, request: dict[str, object]) -> Outcome:
        with self._stack:
            self._start(request)
            try:
                self._follow()
            except BaseException:
                self._lane.shutdown(socket.SHUT_WR)
                with contextlib.suppress(SandboxError, OSError):
                    while not self._result:  # The caller's clean-up must not race with a live sandbox.
                        self._hear()
                raise
            self._drain()
        return self._outcome()

    def _outcome(self) -> Outcome:
        code, seconds, largest, tripped, in_cgroup = self._result
        if not in_cgroup and time.monotonic() - self._began < _BRIEF and self._over("memory", largest - _CODE):
            tripped = "memory"
        ending, output = self._ending, bytes(self._output)
        if tripped and ending in ("exited", "timeout"):
            ending = tripped
        elif ending == "exited" and self._over("output", self._all_printed()):
            ending = "output"
        elif ending == "exited" and self._disk.exceeded(final=True):
            ending = "disk"
        if ending != "exited":
            code = None
        elif code is None:
            code = _not_started(output or b"".join(printer.head for printer in self._streams.printers))
        limit = getattr(self._limits, ending, None)
        return Outcome(ending, code, output, max(seconds, self._cpu_seconds), max(largest, self._peak), limit)

    def _over(self, limit: str, used: int) -> bool:
        return used > getattr(self._limits, limit)

    def _all_printed(self) -> int:
        return self._printed + sum(printer.count for printer in self._streams.printers)

    def _start(self, request: dict[str, object]) -> None:
        launch, given = self._launch, self._streams.given
        self._pipe, pipe_end = os.pipe()
        self._stack.callback(os.close, self._pipe)
        try:
            if launch.terminal:
                self._streams.attach()
            elif launch.stdout is not None:
                self._streams.print_to(1, launch.stdout)
            stdin = given.get(0, launch.stdin)
            handles = [given.get(1, pipe_end), given.get(2, pipe_end), *([] if stdin is None else [stdin])]
            send(self._lane, request, *handles)
        finally:
            for handle in (pipe_end, *given.values()):
                os.close(handle)

    def _follow(self) -> None:
        """Returns when the launcher reports that the sandbox is dead."""
        lane, stop = self._lane.fileno(), self._stop.fileno() if self._stop else None
        for source in (lane, self._pipe) if stop is None else (lane, self._pipe, stop):
            self._poll.register(source, select.POLLIN)
        while not self._result:
            ready = dict(
                self._poll.poll(max(0, min(min(self._deadline, self._next_look) - time.monotonic(), 3600)) * 1000)
            )
            if self._pipe in ready and not self._read():
                self._poll.unregister(self._pipe)
            if lane in ready:
                self._hear()
            elif stop is not None and stop in ready:
                self._poll.unregister(stop)
                self._cancel(self._stop.grace if self._stop else 0)
            elif (now := time.monotonic()) >= self._deadline:
                self._end("timeout")
            elif self._over("output", self._printed):
                self._end("output")
            elif now >= self._next_look:
                self._look()

    def _look(self) -> None:
        began = time.thread_time()
        self._streams.resize()
        sample = self._measure()
        assert sample
        if not self._in_cgroup and self._over("processes", sample.processes):
            self._end("processes")
        elif not self._in_cgroup and self._over("memory", sample.memory):
            self._end("memory")
        elif self._over("output", self._all_printed()):
            self._end("output")
        elif self._disk.exceeded(sample.unlinked):
            self._end("disk")
        else:
            # All watches together take about a twentieth of a processor.
            pause = 20 * len(_watched) * (time.thread_time() - began)
            self._next_look = time.monotonic() + min(max(pause, 0.05), 1)

    def _measure(self) -> "Sample | None":
        if sample := self._watchdog and self._watchdog.sample():
            self._cpu_seconds, self._peak = max(self._cpu_seconds, sample.cpu_seconds), max(self._peak, sample.memory)
        return sample

    def _cancel(self, grace: float) -> None:
        if grace <= 0 or self._killed:
            self._end("cancelled")
            return
        self._ending, self._deadline = "cancelled", time.monotonic() + grace
        with contextlib.suppress(ConnectionError):
            self._lane.send(b".", socket.MSG_NOSIGNAL)

    def _hear(self) -> None:
        try:
            kind, values, handles = receive(self._lane)
        except ConnectionResetError:  # It left a request to stop unread; its last message is still waiting.
            kind, values, handles = receive(self._lane)
        if kind == "ports":
            from .relay import Relay

            self._stack.callback(Relay(zip(handles, self._launch.ports.values(), strict=True)).close)
        elif kind == "running":
            from .watchdog import Watchdog

            self._stack.callback(os.close, handles[0])
            self._stack.callback(_watched.discard, self)
            _watched.add(self)
            self._watchdog = Watchdog(handles[0], private_folders(self._launch.mounts), self._limits.memory or 0)
            self._in_cgroup, self._next_look = values[0], 0
        else:
            self._result = values

    def _read(self) -> bool:
        if chunk := os.read(self._pipe, 65536):
            self._output.add(chunk)
            self._printed += len(chunk)
            if self._launch.on_output:
                self._launch.on_output(chunk)
        return bool(chunk)

    def _end(self, ending: Ending) -> None:
        if self._ending == "exited":
            self._ending = ending
        self._deadline = self._next_look = _NEVER
        if not self._killed:
            self._killed = True
            self._measure()  # The kernel passes on no account of the processes that die with their namespace.
            self._lane.shutdown(socket.SHUT_WR)

    def _drain(self) -> None:
        os.set_blocking(self._pipe, False)
        with contextlib.suppress(BlockingIOError):
            while self._read():
                pass
        for printer in self._streams.printers:
            printer.join(0.2)
            while printer.is_alive() and self._ending == "exited":  # Its reader is slow, or has stalled.
                if self._stop and self._stop.is_set:
                    self._ending = "cancelled"
                elif time.monotonic() > self._deadline:
                    self._ending = "timeout"
                printer.join(0.05)


def _not_started(output: bytes) -> int:
    """Bubblewrap reports an exit code only for a command that it started. Give a shell's code, or raise its fault."""
    if output.startswith(b"bwrap: execvp "):
        return 127 if output.endswith(b"No such file or directory\n") else 126
    raise SandboxError(f"The sandbox failed: {output[-2000:].decode(errors='replace').strip() or 'bwrap was killed'}")
