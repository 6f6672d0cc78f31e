"""What a container has used, and which limit it has met."""

import contextlib
from collections.abc import Mapping

import psutil
from docker import APIClient
from docker.errors import APIError

from ..protocol import Ending, Limits
from .script import HELPERS


class Gauge:
    def __init__(self, api: APIClient, container: str, limits: Limits, *, watchdog: bool) -> None:
        """`watchdog` is for a daemon on this machine that has no cgroups: the processes are then measured from here."""
        self.cpu_seconds: float | None = None
        self.peak_memory: int | None = None
        self.met: Ending | None = None
        self._api, self._container, self._limits, self._watchdog = api, container, limits, watchdog

    def sample(self) -> None:
        state = self._api.inspect_container(self._container)["State"]
        if state["OOMKilled"]:
            self.met = "memory"
        if not state["Running"]:
            return
        with contextlib.suppress(APIError, KeyError, ValueError, psutil.Error):
            cpu, memory, processes = self._from_here(state["Pid"]) if self._watchdog else self._from_daemon()
            self._note(cpu, memory)
            if self._watchdog and memory > (self._limits.memory or memory):
                self.met = "memory"
            if processes - HELPERS >= (self._limits.processes or processes) + 1:
                self.met = self.met or "processes"

    def _from_daemon(self) -> tuple[float, int, int]:
        stats: dict = self._api.stats(self._container, stream=False, one_shot=True)  # pyright: ignore
        memory = stats["memory_stats"].get("max_usage") or stats["memory_stats"]["usage"]
        return stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9, memory, stats["pids_stats"].get("current", 0)

    def _from_here(self, init: int) -> tuple[float, int, int]:
        cpu, memory, tasks = 0.0, 0, 1
        for process in psutil.Process(init).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                used = process.memory_info()
                cpu += sum(process.cpu_times()[:4])
                memory += used.rss - used.shared
                tasks += process.num_threads()
        return cpu, memory, tasks

    def read(self, counters: Mapping[str, int]) -> None:
        """Take the kernel's exact figures, from cgroups of either version."""
        if self._watchdog:
            return  # The container has no cgroup of its own, so these are someone else's.
        cpu = counters.get("cpu.stat usage_usec", 0) / 1e6 or counters.get("cpuacct.usage", 0) / 1e9
        self._note(cpu, counters.get("memory.peak") or counters.get("memory.max_usage_in_bytes", 0))
        if counters.get("memory.events oom_kill") or counters.get("memory.oom_control oom_kill"):
            self.met = "memory"
        elif counters.get("pids.events max"):
            self.met = self.met or "processes"

    def _note(self, cpu: float, memory: int) -> None:
        self.cpu_seconds = max(self.cpu_seconds or 0, cpu) or None
        self.peak_memory = max(self.peak_memory or 0, memory) or None
