"""Runs a launch in the background, and gives an adapter its standard streams and the gateway."""

import contextlib
import http.client
import os
import select
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from ...adapters.protocol import TEXT_LIMIT
from ...adapters.values import record
from ...adapters.wires import retry_after
from ...sandbox.gateway.passage import socket_address
from ...sandbox.protocol import Launch, Outcome, Sandbox, Stop


class Running:
    """An adapter's `Channel`. The launch ends when `stop` or `halt` is set, or on `close`, which must be called."""

    def __init__(self, sandbox: Sandbox, launch: Launch, stop: Stop | None, halt: Stop, model_url: str) -> None:
        self.at_end = False
        """All of the output has been read."""
        self.dropped = 0
        """How many lines were too long for `records`."""
        if stop and stop.is_set:
            halt.set()
        self._halt, self._ports, self._model = halt, launch.ports, urlsplit(model_url)
        self._incoming, self._outgoing, self._last = bytearray(), bytearray(), False
        self._call: socket.socket | None = None
        self._done = threading.Event()
        self._result: Outcome | BaseException | None = None
        self._stack = contextlib.ExitStack()
        theirs, self._input = self._pipe()
        self._output, self._output_end = self._pipe()
        os.set_blocking(self._input.fileno(), False)
        launch = replace(launch, stdin=theirs.fileno(), stdout=self._output_end.fileno())
        self._threads = [
            threading.Thread(target=self._run, args=(sandbox, launch), name="mea-agent", daemon=True),
            threading.Thread(target=self._pass_on, args=(stop,), name="mea-agent-stop", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _pipe(self) -> list[Any]:
        ends = zip(os.pipe(), ("rb", "wb"), strict=True)
        return [self._stack.enter_context(os.fdopen(end, mode, buffering=0)) for end, mode in ends]

    def _run(self, sandbox: Sandbox, launch: Launch) -> None:
        try:
            self._result = sandbox.run(launch, self._halt)
        except BaseException as error:
            self._result = error
        self._done.set()
        self._output_end.close()
        if call := self._call:
            with contextlib.suppress(OSError):
                call.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, stop: Stop | None) -> None:
        if stop:
            poll = select.poll()
            poll.register(stop, select.POLLIN)
            poll.register(self._halt, select.POLLIN)
            poll.poll()
            self._halt.grace = stop.grace if stop.is_set else 0
            self._halt.set()

    def close(self, linger: float) -> Outcome:
        """Close standard input, and give the program `linger` seconds to leave by itself."""
        self._input.close()
        deadline = time.monotonic() + linger
        while not self.at_end:
            if (left := deadline - time.monotonic()) <= 0:
                self._halt.set()
            self._exchange(left if left > 0 else None)
            self._incoming.clear()
        self._halt.set()
        for thread in self._threads:
            thread.join()
        self._stack.close()
        if not isinstance(self._result, Outcome):
            assert self._result
            raise self._result
        return self._result

    def send(self, text: str, *, last: bool = False) -> None:
        if len(self._outgoing) <= TEXT_LIMIT:  # Or a program that asks and never reads would fill the memory.
            self._outgoing += text.encode(errors="replace")
        self._last = last

    def _exchange(self, timeout: float | None = None) -> None:
        """Write and read together, since the program may print before it has read everything."""
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        if self._last and not self._outgoing:
            self._input.close()
        if self._outgoing and not self._input.closed:
            poll.register(self._input, select.POLLOUT)
        for ready, _ in poll.poll(timeout and timeout * 1000):
            if ready == self._output.fileno():
                self._incoming += (chunk := self._output.read(65536))
                self.at_end = not chunk
            else:
                del self._outgoing[: self._input.write(self._outgoing[:65536]) or 0]

    def line(self) -> bytes | None:
        searched = 0
        while not (end := self._incoming.find(b"\n", searched, TEXT_LIMIT) + 1):
            if self.at_end or (searched := len(self._incoming)) >= TEXT_LIMIT:
                end = TEXT_LIMIT
                break
            self._exchange()
        line = bytes(self._incoming[:end])
        del self._incoming[:end]
        return line or None

    def records(self) -> Iterator[dict[str, Any]]:
        in_long_line = False
        while line := self.line():
            is_cut = len(line) == TEXT_LIMIT and not line.endswith(b"\n")
            self.dropped += is_cut and not in_long_line
            if not (is_cut or in_long_line) and (found := record(line)):
                yield found
            in_long_line = is_cut

    def rest(self) -> str | None:
        while not self.at_end:
            self._exchange()
            if len(self._incoming) > TEXT_LIMIT:
                return None
        return self._incoming.decode(errors="replace")

    def errors(self) -> str:
        return self._result.output.decode(errors="replace") if isinstance(self._result, Outcome) else ""

    def post(self, path: str, headers: Mapping[str, str], body: bytes) -> tuple[int, float | None, bytes]:
        connection = http.client.HTTPConnection(self._model.netloc)
        try:
            self._call = connection.sock = socket.socket(socket.AF_UNIX)
            with socket_address(self._ports[self._model.port or 0]) as address:
                self._call.connect(address)
            if self._done.is_set() or self._halt.is_set:
                return 0, None, b""
            connection.request("POST", self._model.path + path, body, dict(headers))
            with connection.getresponse() as response:
                answer = response.status, retry_after(response.getheader("retry-after")), response.read(TEXT_LIMIT)
            # If this very answer ended the session, acting on it would race with the sandbox's death.
            return (0, None, b"") if self._halt.is_set else answer
        except (OSError, http.client.HTTPException):
            return 0, None, b""
        finally:
            connection.close()

    def pause(self, seconds: float) -> bool:
        return not self._done.wait(min(seconds, threading.TIMEOUT_MAX))
