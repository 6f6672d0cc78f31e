"""A container that serves one launch after another, for as long as it can be shown to be as it was when new.

Nothing is ever cleaned. Whatever a command can leave behind is compared, and any difference ends the container.
"""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import PurePosixPath

from docker import APIClient
from docker.errors import APIError

from ..limits import DiskWatch
from ..output import Output
from ..protocol import Ending, Launch, Outcome, SandboxError, Stop
from .init import Init
from .script import COUNTERS, parse_counters
from .stream import Stream
from .syscalls import Program
from .usage import Usage, peak

_TICK, _SAMPLE = 0.05, 0.25
_SIGTERM, _SIGCONT = 15, 18
_MOUNTS = "/proc/1/mountinfo"
_MOST_MOUNTS = 65536
_MOST_MEMORY = 64 << 20
"""The kernel keeps one peak for the container's whole life, so a large one would hide those of later launches."""
_TABLES = (
    *[(f"/proc/sysvipc/{kind}", 512) for kind in ("shm", "msg", "sem")],
    # A socket can outlive its process inside another, or by having sent something over the loopback.
    *[(f"/proc/net/{name}", 2048) for name in ("unix", "dev", "ip6_flowlabel")],
    # A process of the same user can set these, and the next command would inherit them.
    *[(f"/proc/1/{name}", size) for name, size in (("limits", 2048), ("oom_score_adj", 16), ("coredump_filter", 16))],
)
_SCHEDULING = (("/proc/1/stat", 512), ("/proc/1/status", 2048), ("/proc/1/sched", 4096))
_SETTINGS = re.compile(rb"(?m)^(?:Cpus_allowed|Mems_allowed|TracerPid|uclamp|se\.slice).*")


def changeable(mounts: bytes, binds: Sequence[str]) -> list[str]:
    """Outside its binds, a command can write only in these: writable mounts, and folders made to hold a mount."""
    writable, points = set(), set()
    for fields in map(bytes.split, mounts.splitlines()):
        point = os.fsdecode(re.sub(rb"\\(\d{3})", lambda found: bytes([int(found[1], 8)]), fields[4]))
        points.add(point)
        if fields[5].startswith(b"rw") and point not in (*binds, "/proc"):
            writable.add(point)
    found = {"/dev/pts/ptmx", *writable}
    for point in points:
        between = []
        for parent in map(str, PurePosixPath(point).parents):
            if parent in points:
                found.update(between if parent in writable else ())
                break
            between.append(parent)
    return sorted(found)


class Warm:
    def __init__(self, api: APIClient, name: str, program: Program, binds: Sequence[str]) -> None:
        """Start a container that has been created. `binds` are the targets of its writable ones."""
        self.name = name
        self.clean = False
        """Whether the last launch ended by itself and left nothing."""
        self._api = api
        self._stream = Stream(api.attach_socket(name, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}))
        try:
            self._stream.wait_at_most(api.timeout)  # Process 1 answers every tick, so silence is a stalled daemon.
            api.start(name)
            self._init = Init(self._stream, program)
            (self._mounts,) = self._init.read([(_MOUNTS, _MOST_MOUNTS)])
            self._paths = changeable(self._mounts, binds)
            texts = self._init.read([(f"/sys/fs/cgroup/{name}", 512) for name in COUNTERS])
            self._counted = [name for name, text in zip(COUNTERS, texts, strict=True) if text]
            self._counters, self._new = self._count(), self._state()
            if not (self._counted and 0 < len(self._mounts) < _MOST_MOUNTS):
                raise SandboxError("The container does not show its own mounts and counters.")
        except BaseException:
            self.close()
            raise

    def _state(self) -> list[object]:
        stat, *texts = self._init.read([*_SCHEDULING, *_TABLES])
        fields = stat.split()
        scheduling = (fields[17:19], fields[39:41], _SETTINGS.findall(texts[0] + texts[1]))
        return [scheduling, texts[2:], self._init.marks(self._paths)]

    def _count(self) -> dict[str, int]:
        texts = self._init.read([(f"/sys/fs/cgroup/{name}", 512) for name in self._counted])
        named = zip(map(os.path.basename, self._counted), texts, strict=True)
        return parse_counters("\n".join(f"{name} {line}" for name, text in named for line in text.decode().split("\n")))

    def is_ready(self) -> bool:
        """It may have been stopped since, or have lost a mount when the host removed the folder under it."""
        with contextlib.suppress(EOFError, ConnectionError):
            return self._init.read([(_MOUNTS, len(self._mounts) + 1)]) == [self._mounts]
        return False

    def run(self, launch: Launch, script: bytes, usage: Usage, disk: DiskWatch, stops: Sequence[Stop]) -> Outcome:
        self.clean, printed = False, _Printed(launch)
        if not self._init.can_enter(launch.cwd):
            raise SandboxError(f"The container could not start: it cannot enter the folder {launch.cwd}.")
        self._init.on_output = printed.take
        usage.discount(self._counters)
        code = None
        try:
            ending, code, largest = self._watch(self._init.spawn(script), launch, printed, usage, disk, stops)
            self._init.finish()
            usage.read(counters := self._count())
            if peak(counters) == peak(self._counters) and largest:
                usage.peak_memory = largest
            self._counters = counters
            ending = "output" if printed.too_much else (usage.met or ending) if ending == "exited" else ending
            self.clean = ending == "exited" and peak(counters) < _MOST_MEMORY and self._state() == self._new
        except (EOFError, ConnectionError):
            ending = self._post_mortem(usage)
        used = (usage.cpu_seconds, usage.peak_memory, getattr(launch.limits, ending, None))
        return Outcome(ending, code if ending == "exited" else None, bytes(printed.output), *used)

    def _watch(
        self, pid: int, launch: Launch, printed: "_Printed", usage: Usage, disk: DiskWatch, stops: Sequence[Stop]
    ) -> tuple[Ending, int | None, int]:
        deadline, sample = time.monotonic() + launch.timeout, time.monotonic() + _SAMPLE
        while pid not in (ended := self._init.reap(_TICK) or {}):
            ending, now = None, time.monotonic()
            if now >= sample:
                usage.sample()
                ending, sample = usage.met or ("disk" if disk.exceeded(usage.unlinked) else None), now + _SAMPLE
            if stop := next((stop for stop in stops if stop.is_set), None):
                self._ask_to_end(stop.grace)
                ending = "cancelled"
            if ending := "output" if printed.too_much else ending or ("timeout" if now >= deadline else None):
                return ending, None, 0
        return "exited", *ended[pid]

    def _ask_to_end(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        self._init.signal_all(_SIGTERM, _SIGCONT)
        while time.monotonic() < deadline and self._init.reap(_TICK) is not None:
            pass

    def _post_mortem(self, usage: Usage) -> Ending:
        """Short of memory, the kernel may kill process 1 too."""
        self.close()
        with contextlib.suppress(APIError):
            self._api.kill(self.name)
        self._api.wait(self.name, timeout=self._api.timeout)
        usage.sample()
        if not usage.met:
            raise SandboxError("The container was stopped while its command ran.")
        return usage.met

    def close(self) -> None:
        """At the end of its input process 1 exits, and the container with it."""
        self._stream.close()


class _Printed:
    def __init__(self, launch: Launch) -> None:
        self.output, self.too_much = Output(), False
        self._launch, self._size = launch, 0

    def take(self, chunk: bytes) -> None:
        if chunk and not self.too_much:
            self._size += len(chunk)
            self.too_much = self._size > (self._launch.limits.output or 0)
            self.output.add(chunk)
            if self._launch.on_output:
                self._launch.on_output(chunk)
