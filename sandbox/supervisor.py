"""The launcher's watch over one running bubblewrap."""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import marshal
import os
import select

from . import kernel, processes
from .cgroups import Group

_YOUNG = 0.03
"""Seconds for which a sandbox is not looked at. Most checks are over by then."""


def _signal_to(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except ProcessLookupError:
        pass


class Supervisor:
    def __init__(self, bwrap: int, status_pipe: int, lane: _socket.socket, group: Group | None) -> None:
        self._bwrap, self._pipe, self._lane, self._group = bwrap, status_pipe, lane, group
        self._status = b""
        self._view: int | None = None
        self._asked = self._terminated = self.doomed = False

    def _field(self, name: bytes) -> int | None:
        """A number from the JSON lines that bubblewrap has written so far."""
        _, found, rest = self._status.partition(b'"%s": ' % name)
        return int(rest.split()[0].rstrip(b",")) if found else None

    def init(self) -> int | None:
        """The sandbox's process 1, as soon as there is one."""
        self._status = self._status or os.read(self._pipe, 4096)
        return self._field(b"child-pid")

    def wait(self) -> tuple[int | None, float, int]:
        """Wait until the sandbox is dead. Returns the exit code, the CPU time and the largest process's size."""
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        poll.register(self._lane, select.POLLIN)
        pause, killed = _YOUNG, False
        while True:
            # Killing bubblewrap itself would orphan a sandbox that has not yet asked to die with it.
            if self.doomed and not killed and (init := self.init()):
                killed = True
                if self._field(b"exit-code") is None:
                    _signal_to(init, _signal.SIGKILL)
                _signal_to(self._bwrap, _signal.SIGCONT)
            ready = dict(poll.poll(pause * 1000))
            if self._pipe in ready:
                if not (chunk := os.read(self._pipe, 4096)):
                    break
                self._status += chunk
            elif self._lane.fileno() in ready and self._heard():
                self._asked, pause = True, 0.005
            elif ready:
                self.doomed = True
                poll.unregister(self._lane)
            elif not self.doomed:
                self._look()
                pause = 0.01 if self._asked or self._view is None else 0.1
        if self._view is not None:
            os.close(self._view)
        return self._field(b"exit-code"), *self._reap()

    def _heard(self) -> bool:
        try:
            return bool(self._lane.recv(1))
        except ConnectionError:
            return False

    def _look(self) -> None:
        if self._group and self._group.tripped():
            self.doomed = True
        if self._view is None and (init := self._field(b"child-pid")) and (view := processes.view(init)) is not None:
            self._view = view
            try:
                kernel.send(self._lane, marshal.dumps(("running", bool(self._group))), [view])
            except OSError:
                self.doomed = True
        if self._asked and self._view is not None:
            command = processes.listed(self._view)[1:]
            if self._terminated:
                self.doomed |= not command
            elif command:
                # Bubblewrap would end the sandbox with the first process, while the others are still cleaning up.
                _signal_to(self._bwrap, _signal.SIGSTOP)
                processes.terminate(command)
                self._terminated = True

    def _reap(self) -> tuple[float, int]:
        """Bubblewrap exits before the sandbox's process 1, which passes to the launcher and is the last to die."""
        usage = os.wait4(self._bwrap, 0)[2]
        seconds = usage.ru_utime + usage.ru_stime
        if init := self._field(b"child-pid"):
            try:
                pid, _, last = os.wait4(init, os.WNOHANG)
                if not pid:
                    _signal_to(init, _signal.SIGKILL)
                    last = os.wait4(init, 0)[2]
                usage, seconds = last, seconds + last.ru_utime + last.ru_stime
            except ChildProcessError:
                pass
        return seconds, usage.ru_maxrss * 1024
