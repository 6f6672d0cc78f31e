"""Moves a running container's input and output, in threads, so that no slow reader can hold up a deadline."""

import contextlib
import os
import select
import socket
import threading

from ..output import Output
from ..protocol import Launch, Stop
from .script import Script
from .stream import STDERR, STDOUT, Stream


class Stdio:
    def __init__(self, stream: Stream, script: Script, launch: Launch, most: int) -> None:
        self.output = Output()
        self.printed = 0
        self.error: BaseException | None = None
        self.ended = Stop()
        self.trouble = Stop()
        """Set when there is an `error`, or the output has passed `most` bytes."""
        self._stream, self._script, self._launch, self._most = stream, script, launch, most
        self._quit = Stop()
        self._threads = [threading.Thread(target=pump, name="mea-pump", daemon=True) for pump in (self._in, self._out)]
        stream.wait_at_most(None)  # A command may be silent for as long as it likes.
        for thread in self._threads:
            thread.start()

    def _ready(self, handle: int, event: int) -> bool:
        poll = select.poll()
        poll.register(handle, event)
        poll.register(self._quit, select.POLLIN)
        return self._quit.fileno() not in dict(poll.poll())

    def _in(self) -> None:
        source = 0 if self._launch.terminal else self._launch.stdin
        with contextlib.suppress(OSError):
            self._stream.send(self._script.line() if self._stream.framed else b"\n")
            if source is not None:
                while self._ready(source, select.POLLIN) and (chunk := os.read(source, 65536)):
                    self._stream.send(chunk)
                self._stream.shutdown(socket.SHUT_WR)

    def _out(self) -> None:
        """It reads to the end whatever happens: the daemon can't finish with a container whose output is backed up."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, chunk = self._stream.frame()
                self._take(number, chunk if number == STDOUT else self._script.output(chunk))
        self._take(STDERR, self._script.output(b""))
        self.ended.set()

    def _take(self, number: int, chunk: bytes) -> None:
        if self.trouble.is_set:
            return
        try:
            self._deliver(number, chunk)
        except BaseException as error:
            self.error = error
        if self.error or self.printed > self._most:
            self.trouble.set()

    def abandon(self) -> None:
        """Wait no longer for the caller's pipes."""
        self._quit.set()

    def _deliver(self, number: int, chunk: bytes) -> None:
        launch = self._launch
        self.printed += len(chunk)
        if launch.terminal:
            self._write(number if self._stream.framed else STDOUT, chunk)
        elif number == STDOUT and launch.stdout is not None:
            self._write(launch.stdout, chunk)
        elif chunk:
            self.output.add(chunk)
            if launch.on_output:
                launch.on_output(chunk)

    def _write(self, sink: int, chunk: bytes) -> None:
        rest = memoryview(chunk)
        with contextlib.suppress(OSError):
            while rest and self._ready(sink, select.POLLOUT):
                rest = rest[os.write(sink, rest[: select.PIPE_BUF]) :]  # More than that could block.

    def close(self) -> None:
        self._quit.set()
        self._stream.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._quit.close()
        self.ended.close()
        self.trouble.close()
