"""The one process that starts a driver's sandboxes, and that ends them all when the driver goes.

Standard input is a socket to the driver. Its first message holds the steps of the shared root; each later one brings
a lane: a socket that a long-lived thread serves, one launch at a time. A request on a lane carries two descriptors,
the marshalled launch and the pipe for its output. Shutting the lane down ends the launch. The reply is
`(exit code or None, fault or None)`, sent once every process of the sandbox is dead and its mounts are gone.

A *staged* launcher has namespaces of its own and does the mounting, which is faster and allows overlays. Where only
bubblewrap may make namespaces, a *plain* one passes the mounts on to it.

Every run waits for this module to load, so it uses the C modules behind `socket`, `signal` and `threading`.
"""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import _thread
import marshal
import os
import select
import sys
import time

from . import kernel, stage
from .listeners import open_ports
from .stage import STAGE, Handles, Step

_CONTROL = 0
_RESERVED = 16
"""Descriptors below this are kept busy, so that moving one into place for bubblewrap never overwrites another."""
_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
_ISOLATION = [
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
]
# Root may write to /proc/sys without any capability.
_PROC = ["--proc", "/proc", "--remount-ro", "/proc"]


def _receive(channel: _socket.socket) -> list[int]:
    """The descriptors of the next message; none once the driver has gone."""
    try:
        _, extras, _, _ = channel.recvmsg(1, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return []
    return [handle for _, _, data in extras for handle in memoryview(data).cast("i")]


def _send(channel: _socket.socket, reply: tuple[object, ...]) -> None:
    try:  # noqa: SIM105
        channel.send(marshal.dumps(reply))
    except ConnectionError:
        pass


def _enter_namespaces() -> None:
    """Become process 1 of a namespace, so that no sandbox outlives this process, not even one that is half started."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_PIDS)
    except PermissionError:
        kernel.unshare(kernel.NEW_USERS | kernel.NEW_MOUNTS | kernel.NEW_PIDS)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    kernel.stop_propagation()
    if child := os.fork():
        os.close(_CONTROL)
        os.waitpid(child, 0)
        os._exit(0)
    kernel.die_with_parent()
    kernel.mount("proc", "/proc", kernel.NO_SUID | kernel.NO_DEVICES)
    kernel.detach(STAGE)  # Fewer mounts for each launch to copy. Only root may.


def _field(status: bytes, name: bytes) -> int | None:
    """A number from the JSON lines that bubblewrap has written so far."""
    _, found, rest = status.partition(b'"%s": ' % name)
    return int(rest.split()[0].rstrip(b",")) if found else None


def _supervise(bwrap: int, status_pipe: int, lane: int, status: bytes) -> int | None:
    """Wait until the sandbox is dead, and kill it if the driver asks or goes. Returns the command's exit code."""
    init, doomed = _field(status, b"child-pid"), False
    poll = select.poll()
    poll.register(status_pipe, select.POLLIN)
    poll.register(lane, select.POLLIN)
    poll.register(_CONTROL, select.POLLRDHUP)
    while True:
        ready = dict(poll.poll())
        if status_pipe in ready:
            if not (chunk := os.read(status_pipe, 4096)):
                break
            status += chunk
            init = _field(status, b"child-pid")
        elif not doomed:
            doomed = True
            poll.unregister(lane)
            poll.unregister(_CONTROL)
        # Killing bubblewrap itself would orphan a sandbox that has not yet asked to die with it.
        if doomed and init and _field(status, b"exit-code") is None:
            _kill(init)
    os.waitpid(bwrap, 0)
    if init:
        _reap(init)
    return _field(status, b"exit-code")


def _kill(pid: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, _signal.SIGKILL)
    except ProcessLookupError:
        pass


def _reap(init: int) -> None:
    """Bubblewrap exits before the sandbox's process 1, which passes to the launcher and is the last to die."""
    try:
        if os.waitpid(init, os.WNOHANG)[0] == 0:
            _kill(init)
            os.waitpid(init, 0)
    except ChildProcessError:
        pass


class _Launcher:
    def __init__(self, program: str, root: list[Step], staged: bool) -> None:
        self.program, self.root, self.staged = program, root, staged
        self.busy: set[int] = set()
        if staged:
            stage.build(root, new_root=True)
            self.namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        else:
            kernel.adopt_orphans()
        # Through a writable mount, root could change the mode of the host's own /dev/null.
        self.nothing = os.open(STAGE + "/dev/null" if staged else "/dev/null", os.O_RDONLY)

    def serve(self, lane: _socket.socket) -> None:
        try:
            while received := _receive(lane):
                self.busy.add(lane.fileno())
                with Handles(received[1:]) as streams:
                    try:
                        reply = "done", self.launch(lane, streams, marshal.loads(stage.read(received[0])))
                    except (OSError, ValueError) as error:
                        reply = "fault", str(error)[:4096]
                self.busy.remove(lane.fileno())
                _send(lane, reply)
        finally:
            lane.close()

    def launch(self, lane: _socket.socket, streams: list[int], request: dict) -> int | None:
        steps, new_root = request["steps"], request["new_root"]
        if not self.staged:
            return self.run(lane, streams, request, self.root + steps)
        # With a mount namespace for each launch, no sandbox that starts meanwhile copies or pins this one's overlays.
        kernel.unshare(kernel.NEW_MOUNTS)
        try:
            stage.build(self.root + steps if new_root else steps, new_root=new_root)
            return self.run(lane, streams, request, [])
        finally:
            kernel.enter(self.namespace)
            stage.tidy(steps)

    def run(self, lane: _socket.socket, streams: list[int], request: dict, steps: list[Step]) -> int | None:
        with Handles() as kept:
            with Handles() as given:
                status, status_end = os.pipe()
                kept.keep(status)
                passed = [(*streams, self.nothing)[2], *streams[:2], given.keep(status_end)]
                mounts = stage.as_arguments(steps, given, passed) if steps else ["--dev-bind", STAGE, "/"]
                words = [*_ISOLATION, "--json-status-fd", "3", *mounts, *_PROC, *request["options"]]
                go = -1
                if request["ports"]:
                    wait, go = os.pipe()
                    kept.extend((wait, go))
                    words += ["--block-fd", str(len(passed))]
                    passed.append(wait)
                # Options travel in a file: they hold the command's environment, which is for no one else to see.
                passed.append(given.holding(os.fsencode("\0".join([*words, ""]))))
                bwrap = os.posix_spawn(
                    self.program,
                    ["bwrap", "--args", str(len(passed) - 1), "--", *request["argv"]],
                    {},
                    file_actions=[(os.POSIX_SPAWN_DUP2, handle, number) for number, handle in enumerate(passed)],
                )
            heard, fault = b"", None
            if request["ports"] and (init := _field(heard := os.read(status, 4096), b"child-pid")):
                try:
                    open_ports(init, request["ports"], lane)
                    os.write(go, b".")
                except OSError as error:
                    fault = error
                    _kill(init)
            code = _supervise(bwrap, status, lane.fileno(), heard)
            if fault:
                raise fault
            return code


def main() -> None:
    program, staged = sys.argv[1], sys.argv[2] == "staged"
    while os.open("/dev/null", os.O_RDONLY) < _RESERVED:
        pass
    # An ignored or blocked signal would be inherited by every command. A handled one is not.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    for number in _SIGNALS:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, lambda *_: None)
    control = _socket.socket(fileno=_CONTROL)
    try:
        if staged:
            _enter_namespaces()
        if not (first := _receive(control)):
            return
        launcher = _Launcher(program, marshal.loads(stage.read(first[0])), staged)
    except OSError as error:
        _send(control, ("fault", str(error)))
        return
    _send(control, ("ready",))
    while received := _receive(control):
        _thread.start_new_thread(launcher.serve, (_socket.socket(fileno=received[0]),))
    while launcher.busy:
        time.sleep(0.001)
    os._exit(0)
