"""Connects a command to streams outside its sandbox. It never holds one itself, so all is counted and none reopened."""

import contextlib
import os
import select
import threading
from collections.abc import Iterator


class Copier(threading.Thread):
    """Copies from `source` to `sink` until either ends or `close` is called. It closes `owned`, one of the two."""

    def __init__(self, source: int, sink: int, owned: int) -> None:
        super().__init__(daemon=True)
        self.count, self.head = 0, b""
        self._source, self._sink, self._owned = source, sink, owned
        self._quit = os.eventfd(0)
        self.start()

    def run(self) -> None:
        with contextlib.suppress(OSError):
            while self._ready(self._source, select.POLLIN) and (chunk := os.read(self._source, 65536)):
                self.count += len(chunk)
                self.head = self.head or chunk
                rest = memoryview(chunk)
                while rest and self._ready(self._sink, select.POLLOUT):
                    rest = rest[os.write(self._sink, rest[: select.PIPE_BUF]) :]  # More than that could block.
        os.close(self._owned)

    def _ready(self, handle: int, event: int) -> bool:
        poll = select.poll()
        poll.register(handle, event)
        poll.register(self._quit, select.POLLIN)
        return self._quit not in dict(poll.poll())

    def close(self) -> None:
        os.eventfd_write(self._quit, 1)
        self.join()
        os.close(self._quit)


class Streams:
    """The descriptors for a command, by number, and the copiers of what it prints to them."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.given: dict[int, int] = {}
        self.printers: list[Copier] = []
        self.master: int | None = None
        self._stack = stack

    def print_to(self, number: int, sink: int) -> None:
        ours, self.given[number] = os.pipe()
        self.printers.append(self._copy(ours, sink, ours))

    def attach(self) -> None:
        """Use this process's standard streams, through a terminal of the command's own if they are one."""
        if os.isatty(0):
            self._open_terminal()
        else:
            self.given[0], ours = os.pipe()
            self._copy(0, ours, ours)
        for number in {1, 2} - self.given.keys():
            self.print_to(number, number)

    def _open_terminal(self) -> None:
        import termios

        self.master, self.given[0] = os.openpty()
        self._stack.callback(os.close, self.master)
        termios.tcsetattr(self.given[0], termios.TCSANOW, termios.tcgetattr(0))
        self.resize()
        shown = [number for number in (1, 2) if os.isatty(number)]
        self.given.update({number: os.dup(self.given[0]) for number in shown})
        self._stack.enter_context(_raw(0))
        self._copy(0, writer := os.dup(self.master), writer)
        self.printers.append(self._copy(reader := os.dup(self.master), shown[0] if shown else 0, reader))

    def resize(self) -> None:
        if self.master is not None:
            import termios

            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(self.master, termios.tcgetwinsize(0))

    def _copy(self, source: int, sink: int, owned: int) -> Copier:
        return self._stack.enter_context(contextlib.closing(Copier(source, sink, owned)))


@contextlib.contextmanager
def _raw(terminal: int) -> Iterator[None]:
    import termios
    import tty

    saved = termios.tcgetattr(terminal)
    tty.setraw(terminal, termios.TCSANOW)
    try:
        yield
    finally:
        # Unread input goes too: it may be the terminal's answer to a query that the command printed.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSAFLUSH, saved)
