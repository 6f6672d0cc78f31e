"""The launcher's threads. Each serves one lane, and starts one sandbox at a time."""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import fcntl
import marshal
import os
import resource

from . import kernel, stage
from .cgroups import Group, Groups
from .listeners import open_ports
from .loopback import Loopback
from .stage import STAGE, Handles, Step
from .supervisor import Supervisor

_GONE = (2, 3, 13)
"""ENOENT, ESRCH and EACCES: what /proc says of a process that has ended."""
_SLACK = 1024
"""Processes past the limit that a flood may reach, so that the watchdog sees it and can name the reason."""
_COUNTED_BY_NAMESPACE = [int(part) for part in os.uname().release.replace("-", ".").split(".")[:2]] >= [5, 14]
"""Older kernels hold all of a user's processes against RLIMIT_NPROC."""
_ISOLATION = [
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
]
# Root may write to /proc/sys without any capability.
_PROC = ["--proc", "/proc", "--remount-ro", "/proc"]


def receive(channel: _socket.socket) -> list[int]:
    """The descriptors of the next message; none once the driver has gone."""
    try:
        _, extras, _, _ = channel.recvmsg(1, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return []
    return [handle for _, _, data in extras for handle in memoryview(data).cast("i")]


def answer(channel: _socket.socket, reply: tuple[object, ...]) -> None:
    try:  # noqa: SIM105
        channel.send(marshal.dumps(reply))  # pyright: ignore[reportArgumentType]
    except ConnectionError:
        pass


def _restrain(init: int, processes: int) -> None:
    """Without a cgroup, bound what can happen before the watchdog next looks."""
    with open(f"/proc/{init}/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")
    if _COUNTED_BY_NAMESPACE:
        ceiling, hard = processes + _SLACK, resource.getrlimit(resource.RLIMIT_NPROC)[1]
        if hard == resource.RLIM_INFINITY or ceiling < hard:
            resource.prlimit(init, resource.RLIMIT_NPROC, (ceiling, ceiling))


class Shared:
    """What all lanes share."""

    def __init__(self, program: str, root: list[Step], staged: bool, groups: Groups) -> None:
        self.program, self.root, self.staged, self.groups = program, root, staged, groups
        self.lanes: set[Lane] = set()
        self.cpus = sorted(os.sched_getaffinity(0))
        if staged:
            stage.build(root, new_root=True)
            self.namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        else:
            kernel.adopt_orphans()
        # Through a writable mount, root could change the mode of the host's own /dev/null.
        self.nothing = os.open(STAGE + "/dev/null" if staged else "/dev/null", os.O_RDONLY)

    def next_cpus(self, count: float) -> list[int]:
        """Processors in rotation, so that pinned launches spread out."""
        whole, cpus = int(-(-count // 1)), self.cpus
        self.cpus = cpus[whole:] + cpus[:whole]
        return cpus[:whole]


class Lane:
    def __init__(self, launcher: Shared, channel: _socket.socket) -> None:
        self.launcher, self.channel = launcher, channel
        self.group: Group | None = None
        self.loopback = Loopback()
        launcher.lanes.add(self)

    def end(self) -> None:
        """Kill the sandbox, and any that is already asked for. The lane still answers, and then takes no more."""
        try:  # noqa: SIM105
            self.channel.shutdown(_socket.SHUT_RD)
        except OSError:
            pass

    def serve(self) -> None:
        try:
            while received := receive(self.channel):
                with Handles(received[1:]) as streams:
                    try:
                        reply = "done", *self.launch(streams, marshal.loads(stage.read(received[0])))
                    except (OSError, ValueError) as error:
                        reply = "fault", str(error)[:4096]
                answer(self.channel, reply)
        finally:
            self.launcher.lanes.remove(self)
            self.channel.close()
            self.loopback.close()
            if self.group:
                self.group.close()

    def launch(self, streams: list[int], request: dict) -> tuple[object, ...]:
        """The exit code, CPU time, largest process, the limit that was hit, and whether a cgroup watched."""
        launcher, steps, new_root = self.launcher, request["steps"], request["new_root"]
        if launcher.groups:
            self.group = self.group or Group(launcher.groups)
            self.group.limit(request["memory"], request["processes"], request["cpus"])
        if not launcher.staged:
            return *self.run(streams, request, launcher.root + steps), self.tripped(None), bool(self.group)
        # With a mount namespace for each launch, no sandbox that starts meanwhile copies or pins this one's overlays.
        kernel.unshare(kernel.NEW_MOUNTS)
        try:
            stage.build(launcher.root + steps if new_root else steps, new_root=new_root)
            return *self.run(streams, request, []), self.tripped(request["private"]), bool(self.group)
        finally:
            kernel.enter(launcher.namespace)
            stage.tidy(steps)

    def tripped(self, private: list[str] | None) -> str | None:
        if self.group:
            return self.group.tripped()
        return "memory" if private and not os.statvfs(STAGE + private[0]).f_bfree else None

    def run(self, streams: list[int], request: dict, steps: list[Step]) -> tuple[int | None, float, int]:
        with Handles() as kept:
            with Handles() as given:
                status, status_end = os.pipe()
                kept.keep(status)
                passed = [(*streams, self.launcher.nothing)[2], *streams[:2], given.keep(status_end)]
                mounts = stage.as_arguments(steps, given, passed) if steps else ["--dev-bind", STAGE, "/"]
                words = [*_ISOLATION, "--json-status-fd", "3", *mounts, *_PROC, *request["options"]]
                if request["alone"] or request["ports"] or not self.launcher.staged:
                    words.append("--unshare-net")
                else:
                    self.loopback.renew()
                pinned = bool(request["cpus"]) and not (self.group and self.group.limits_cpus)
                if rules := request["filters"][pinned]:
                    words += ["--seccomp", str(len(passed))]
                    passed.append(given.holding(rules))
                gate = None
                if request["ports"] or not self.group:
                    words += ["--block-fd", str(len(passed))]
                    kept.extend(gate := os.pipe())
                    passed.append(gate[0])
                bwrap = self.spawn(request["argv"], words, passed, request["cpus"] if pinned else 0)
            supervisor = Supervisor(bwrap, status, self.channel, self.group)
            try:
                if gate and (init := supervisor.init()):
                    self.finish(init, request)
                    os.write(gate[1], b".")
            except OSError as error:
                supervisor.doomed = True
                result = supervisor.wait()
                if error.errno in _GONE:  # Bubblewrap gave up first, and its output says why.
                    return result
                raise
            return supervisor.wait()

    def finish(self, init: int, request: dict) -> None:
        """The last touches to a sandbox whose command has not started."""
        if not self.group:
            _restrain(init, request["processes"])
        if request["ports"]:
            open_ports(init, request["ports"], self.channel)

    def spawn(self, argv: list[str], words: list[str], passed: list[int], cpus: float) -> int:
        # Options travel in a file: they hold the command's environment, which is for no one else to see.
        options, group = os.fsencode("\0".join([*words, ""])), self.group
        with Handles() as handles:
            if group and group.unified:
                handles.extend(ends := os.pipe())  # Bubblewrap waits for its options while it is moved.
                bwrap = self.execute(argv, [*passed, ends[0]], cpus)
                os.close(handles.pop(0))
                try:
                    group.admit(bwrap)
                    with open(ends[1], "wb", closefd=False) as pipe:
                        pipe.write(options)
                except OSError:
                    os.kill(bwrap, _signal.SIGKILL)
                    os.waitpid(bwrap, 0)
                    raise
                return bwrap
            try:
                if group:
                    group.visit(True)
                return self.execute(argv, [*passed, handles.holding(options)], cpus)
            finally:
                if group:
                    group.visit(False)

    def execute(self, argv: list[str], passed: list[int], cpus: float) -> int:
        if cpus:
            os.sched_setaffinity(0, self.launcher.next_cpus(cpus))
        try:
            with Handles() as copies:
                # Moving one into place must not overwrite another.
                high = [
                    copies.keep(fcntl.fcntl(handle, fcntl.F_DUPFD_CLOEXEC, len(passed))) if handle <= number else handle
                    for number, handle in enumerate(passed)
                ]
                return os.posix_spawn(
                    self.launcher.program,
                    ["bwrap", "--args", str(len(passed) - 1), "--", *argv],
                    {},
                    file_actions=[(os.POSIX_SPAWN_DUP2, handle, number) for number, handle in enumerate(high)],
                )
        finally:
            if cpus:
                os.sched_setaffinity(0, self.launcher.cpus)
