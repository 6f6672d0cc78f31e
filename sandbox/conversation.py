"""The driver's side of one launch: it collects the output, and decides when the sandbox must end."""

import contextlib
import marshal
import os
import select
import socket
import time
from typing import Any

from .output import Output
from .protocol import Ending, Launch, Outcome, SandboxError, Stop
from .streams import Streams


def send(channel: socket.socket, value: object, *handles: int) -> None:
    """A message has a size limit and a file has none, so the value goes in a file."""
    file = os.memfd_create("mea")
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
    def __init__(self, lane: socket.socket, launch: Launch, stop: Stop | None) -> None:
        self._lane, self._launch, self._stop = lane, launch, stop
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
                    while True:  # The caller's clean-up must not race with a live sandbox.
                        self._hear()
                raise
            self._drain()
        output = bytes(self._output)
        if self._ending != "exited":
            return Outcome(self._ending, None, output)
        code = self._result[0]
        return Outcome("exited", _not_started(output) if code is None else code, output)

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
            ready = dict(self._poll.poll(max(0, min(self._deadline - time.monotonic(), 3600)) * 1000))
            if self._pipe in ready and not self._read():
                self._poll.unregister(self._pipe)
            if lane in ready:
                self._hear()
            elif stop is not None and stop in ready:
                self._poll.unregister(stop)
                self._end("cancelled")
            elif time.monotonic() >= self._deadline:
                self._end("timeout")

    def _hear(self) -> None:
        kind, values, handles = receive(self._lane)
        if kind == "ports":
            from .relay import Relay

            self._stack.callback(Relay(zip(handles, self._launch.ports.values(), strict=True)).close)
        else:
            self._result = values

    def _read(self) -> bool:
        if chunk := os.read(self._pipe, 65536):
            self._output.add(chunk)
            if self._launch.on_output:
                self._launch.on_output(chunk)
        return bool(chunk)

    def _end(self, ending: Ending) -> None:
        if self._ending == "exited":
            self._ending = ending
        self._deadline = float("inf")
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
