"""Process 1 of a container that serves many launches: the program of syscalls.py, driven from here.

No command can steer it. The kernel gives a namespace's process 1 no signal that it has no handler for, and one that is
not dumpable cannot be traced, nor its memory or streams opened. So what it says on standard output is true.
"""

import os
import struct
import uuid
from collections.abc import Callable, Sequence

from ..protocol import SandboxError
from .stream import STDOUT, Stream
from .syscalls import BUFFER, Program

Call = tuple[bytes, int]
"""A request, and the number of bytes that it writes before its result."""

# Linux's numbers, whatever the driver runs on.
_SIGCHLD, _SIGKILL, _CLONE_VFORK, _AT_FDCWD, _SET_DUMPABLE, _GET_PIPE_SIZE = 17, 9, 0x4000, -100, 4, 1032
_WNOHANG, _WALL, _ECHILD = 1, 0x40000000, 10
_CHILD_SIGNAL = struct.pack("<Q", 1 << _SIGCHLD - 1)
_FILE, _ANSWER = 3, BUFFER + 8192
_STATUS_SIZE = 256
_SHELL = (b"/bin/sh", b"-c", b'exec </dev/null >&2; eval "unset mea_job; $mea_job"', b"sh")


class Init:
    def __init__(self, stream: Stream, program: Program) -> None:
        self.on_output: Callable[[bytes], None] = lambda _: None
        """Takes what commands print."""
        self._stream, self._program = stream, program
        self._answers = bytearray()
        self._environment = self.read([("/proc/self/environ", 65536)])[0].split(b"\0")[:-1]
        self._must(
            self._call("prctl", _SET_DUMPABLE, 0), self._call("rt_sigprocmask", 0, BUFFER, 0, 8, data=_CHILD_SIGNAL)
        )

    def _call(self, name: str, *arguments: int, data: bytes = b"") -> Call:
        return self._program.request(name, *arguments, data=data), 0

    def _fetch(self, size: int) -> Call:
        return self._program.request("write", 1, _ANSWER, size), size

    def _receive(self) -> None:
        number, chunk = self._stream.frame()
        if number == STDOUT:
            self._answers += chunk
        else:
            self.on_output(chunk)

    def _ask(self, *calls: Call) -> list[tuple[int, bytes]]:
        """Each call's result and what it wrote, in one round trip."""
        self._stream.send(b"".join(request for request, _ in calls))
        found = []
        for _, size in calls:
            while len(self._answers) < size + 8:
                self._receive()
            found.append((struct.unpack_from("<q", self._answers, size)[0], bytes(self._answers[:size])))
            del self._answers[: size + 8]
        return found

    def _must(self, *calls: Call) -> None:
        if (worst := min(result for result, _ in self._ask(*calls))) < 0:
            raise SandboxError(f"The container could not start the command: {os.strerror(-worst)}.")

    def read(self, files: Sequence[tuple[str, int]]) -> list[bytes]:
        """The start of each file, up to about the size given. One that is missing is empty."""
        calls = []
        for path, size in files:
            calls.append(self._call("openat", _AT_FDCWD, BUFFER, 0, data=os.fsencode(path) + b"\0"))
            for _ in range(0, size, 2048):  # The kernel's tables come a page at a time, in whole lines.
                calls += [self._call("read", _FILE, _ANSWER, min(size, 4096)), self._fetch(min(size, 4096))]
            calls.append(self._call("close", _FILE))
        answers, texts = iter(self._ask(*calls)), []
        for _, size in files:
            _, *parts, _ = (next(answers) for _ in range(2 + 2 * len(range(0, size, 2048))))
            texts.append(b"".join(data[: max(0, n)] for (n, _), (_, data) in zip(parts[::2], parts[1::2], strict=True)))
        return texts

    def marks(self, paths: Sequence[str]) -> list[object]:
        """What any change to these paths, to the pipe for output or to this process's disk priority would alter."""
        calls = [self._call("ioprio_get", 1, 0), self._call("fcntl", 2, _GET_PIPE_SIZE)]
        for path in ("/proc/self/fd/2", *paths):
            name = os.fsencode(path) + b"\0"
            calls += [self._call("statx", _AT_FDCWD, BUFFER, 0, 0x7FF, _ANSWER, data=name), self._fetch(_STATUS_SIZE)]
        priority, size, _, (_, pipe), *rest = self._ask(*calls)
        return [priority, size, pipe[20:30], *rest]  # The pipe's owner and mode: its times move with every write.

    def can_enter(self, folder: str) -> bool:
        """It does not stay: the shell starts with this process's streams, so it must load nothing from the project."""
        there_and_back = [self._call("chdir", BUFFER, data=os.fsencode(path) + b"\0") for path in (folder, "/")]
        return not any(result for result, _ in self._ask(*there_and_back))

    def spawn(self, script: bytes) -> int:
        """Start a shell. The script is in a variable, since anyone on the host could read an argument."""
        # Until the child runs the shell, the parent sleeps and the child takes the requests.
        self._must(
            self._call("clone", _CLONE_VFORK | _SIGCHLD),
            self._call("setsid"),
            self._call("rt_sigprocmask", 1, BUFFER, 0, 8, data=_CHILD_SIGNAL),
            # Flags and locks belong to an open file, so each launch opens the pipe anew.
            self._call("openat", _AT_FDCWD, BUFFER, 1, data=b"/proc/self/fd/2\0"),
            self._call("dup3", _FILE, 2),
            self._call("close", _FILE),
        )
        data = _vectors([*_SHELL, None, *self._environment, b"mea_job=" + script, None])
        program = struct.unpack_from("<Q", data)[0]
        pid = self._ask(self._call("execve", program, BUFFER, BUFFER + 8 * (len(_SHELL) + 1), data=data))[0][0]
        if pid < 0:
            raise SandboxError(f"The container could not start: {os.strerror(-pid)}. mea needs /bin/sh in the image.")
        return pid

    def reap(self, seconds: float) -> dict[int, tuple[int, int]] | None:
        """The exit code and peak memory of processes that end within the time, or None if none is left.

        The wait is short because only between two can it notice that the driver has died.
        """
        wait = _CHILD_SIGNAL + struct.pack("<2q", 0, int(seconds * 1e9))
        calls = [self._call("rt_sigtimedwait", BUFFER, 0, BUFFER + 8, 8, data=wait)]
        one, ended = [self._call("wait4", -1, _ANSWER, _WNOHANG | _WALL, _ANSWER + 8), self._fetch(48)], {}
        while True:
            answers = self._ask(*calls, *one * (32 if ended else 2))[len(calls) :]
            for (pid, _), (_, data) in zip(answers[::2], answers[1::2], strict=True):
                status, kibibytes = struct.unpack("<i36xq", data)
                if pid > 0:
                    ended[pid] = (128 + (status & 127) if status & 127 else status >> 8, kibibytes * 1024)
            if (last := answers[-2][0]) <= 0 or len(ended) > 1024:
                return None if last == -_ECHILD and not ended else ended
            calls = []

    def signal_all(self, *numbers: int) -> None:
        self._ask(*[self._call("kill", -1, number) for number in numbers])

    def finish(self) -> None:
        """Kill every other process, and return when all are gone and their output has been passed on."""
        self.signal_all(_SIGKILL)
        seconds = 0.0
        while self.reap(seconds) is not None:
            seconds = 0.01
        # No command knows this mark, and the pipe is empty once it has come through.
        mark, tail, deliver = uuid.uuid4().bytes, bytearray(), self.on_output
        self.on_output = tail.extend
        self._must(self._call("write", 2, BUFFER, len(mark), data=mark))
        while not tail.endswith(mark):
            self._receive()
        self.on_output = lambda _: None
        deliver(bytes(tail[: -len(mark)]))


def _vectors(items: Sequence[bytes | None]) -> bytes:
    """Pointers, as they will be in the buffer, and after them the strings."""
    pointers, strings = [], b""
    for item in items:
        pointers.append(0 if item is None else BUFFER + 8 * len(items) + len(strings))
        strings += b"" if item is None else item + b"\0"
    return struct.pack(f"<{len(items)}Q", *pointers) + strings
