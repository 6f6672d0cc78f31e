"""What a container has used, and which limit it has met."""

import contextlib
import os
import re
import select
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from docker import APIClient
from docker.errors import APIError

from ..protocol import Ending, Limits
from .config import PRIVATE, Daemon
from .script import HELPERS
from .stream import Stream


def _cpu(counters: Mapping[str, int]) -> float:
    return counters.get("cpu.stat usage_usec", 0) / 1e6 or counters.get("cpuacct.usage", 0) / 1e9


def peak(counters: Mapping[str, int]) -> int:
    return counters.get("memory.peak") or counters.get("memory.max_usage_in_bytes", 0)


def _view_of_child(init: int) -> int | None:
    """Only root can look into a warm container through its process 1, which is not dumpable."""
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{init}/task/{init}/children").read_text().split():
            if os.path.exists(f"/proc/{child}/root/proc"):
                return os.open(f"/proc/{child}", os.O_RDONLY)
    return None


class Usage:
    def __init__(self, api: APIClient, container: str, limits: Limits, daemon: Daemon) -> None:
        self.cpu_seconds: float | None = None
        self.peak_memory: int | None = None
        self.met: Ending | None = None
        self.unlinked = 0
        """Bytes on this machine's disk of files that are deleted but open."""
        self._api, self._container, self._limits, self._daemon = api, container, limits, daemon
        self._volume_size: _VolumeSize | None = None
        self._earlier = 0.0

    def discount(self, counters: Mapping[str, int]) -> None:
        """Leave out the time that the container had used before this launch."""
        self._earlier = _cpu(counters)

    def watch_volumes(self, targets: Sequence[str], size: int) -> None:
        """For writable mounts on the daemon's disk, which hold at most `size` bytes now."""
        self._volume_size = _VolumeSize(self._api, self._container, targets, size) if targets else None

    def sample(self) -> None:
        state = self._api.inspect_container(self._container)["State"]
        if state["OOMKilled"]:
            self.met = "memory"
        if not state["Running"]:
            return
        with contextlib.suppress(APIError, KeyError, ValueError):
            if self._volume_size and self._volume_size.growth() > (self._limits.disk or 0):
                self.met = self.met or "disk"
            if self._daemon.is_this_machine:
                self._from_here(state["Pid"])
            if self._daemon.cgroups:
                self._from_daemon()

    def _from_daemon(self) -> None:
        stats: dict = self._api.stats(self._container, stream=False, one_shot=True)  # pyright: ignore
        memory = stats["memory_stats"].get("max_usage") or stats["memory_stats"]["usage"]
        self._note(stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9, memory, stats["pids_stats"].get("current", 0))

    def _from_here(self, init: int) -> None:
        """Without cgroups, this is all that enforces the limits."""
        from ..processes import view
        from ..watchdog import Watchdog

        if (handle := view(init) or _view_of_child(init)) is None:
            return
        try:
            found = Watchdog(handle, (*PRIVATE, "/dev/shm"), self._limits.memory or 0).sample()
        finally:
            os.close(handle)
        self.unlinked = found.unlinked
        if not self._daemon.cgroups:
            self._note(found.cpu_seconds, found.memory, found.processes + 1)
            if found.memory > (self._limits.memory or 0):
                self.met = "memory"

    def read(self, counters: Mapping[str, int]) -> None:
        """Take the kernel's exact figures, from cgroups of either version."""
        if not self._daemon.cgroups:
            return  # The container has none of its own, so these are someone else's.
        self._note(_cpu(counters), peak(counters), 0)
        if counters.get("memory.events oom_kill") or counters.get("memory.oom_control oom_kill"):
            self.met = "memory"
        elif counters.get("pids.events max"):
            self.met = self.met or "processes"

    def _note(self, cpu: float, memory: int, processes: int) -> None:
        self.cpu_seconds = max(self.cpu_seconds or 0, cpu - self._earlier) or None
        self.peak_memory = max(self.peak_memory or 0, memory) or None
        if processes - HELPERS > (self._limits.processes or 0):
            self.met = self.met or "processes"

    def close(self) -> None:
        if self._volume_size:
            self._volume_size.close()


class _VolumeSize:
    """Docker neither limits a volume nor measures one cheaply, so `du` does it inside. Nobody waits for the answer."""

    def __init__(self, api: APIClient, container: str, targets: Sequence[str], size: int) -> None:
        self._api, self._container, self._targets, self._size = api, container, targets, size
        self._asked: Stream | None = None
        self._since = self._next = time.monotonic() + 0.5

    def growth(self) -> int:
        now, text = time.monotonic(), b""
        if self._asked:
            poll = select.poll()
            poll.register(self._asked, select.POLLIN)
            if poll.poll(0):
                with contextlib.suppress(EOFError):
                    text = self._asked.frame()[1]
                self.close()
                self._next = now + 4 * (now - self._since)
        elif now >= self._next:
            argv = ["/bin/sh", "-c", 'read -r _; du -sck "$@" | tail -n 1', "sh", *self._targets]
            program = self._api.exec_create(self._container, argv, stdin=True, stderr=False)["Id"]
            self._asked, self._since = Stream(self._api.exec_start(program, socket=True)), now
            self._asked.send(b"\n")  # Output that came with the response's head would be lost in the SDK's buffer.
        return int(found[0]) * 1024 - self._size if (found := re.match(rb"\d{1,20}", text)) else 0

    def close(self) -> None:
        if self._asked:
            self._asked.close()
            self._asked = None
