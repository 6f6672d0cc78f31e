"""The one process that starts a driver's sandboxes, and that ends them all when the driver goes.

Standard input is a socket to the driver. Its first message holds the steps of the shared root; each later one brings
a lane: a socket that a long-lived thread serves, one launch at a time. A request on a lane carries descriptors: the
marshalled launch, then standard output, error and perhaps input. A byte on the lane asks the command to stop, and
shutting the lane down kills it. The launcher may send `ports` and `running`. It ends with `fault` or `done`, once
every process of the sandbox is dead and its mounts are gone.

A *staged* launcher has namespaces of its own and does the mounting, which is faster and allows overlays. Where only
bubblewrap may make namespaces, a *plain* one passes the mounts on to it.

Every run waits for this module to load, so it uses the C modules behind `socket`, `signal` and `threading`.
"""

import _signal  # pyright: ignore[reportMissingImports]
import _socket
import _thread
import marshal
import os
import sys
import time

from . import kernel, stage
from .cgroups import Groups
from .lanes import Lane, Shared, answer, receive
from .stage import STAGE

_CONTROL = 0
_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}


def _enter_namespaces(groups: Groups) -> None:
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
        groups.close()
        os._exit(0)
    kernel.die_with_parent()
    kernel.mount("proc", "/proc", kernel.NO_SUID | kernel.NO_DEVICES)
    for path in (STAGE, "/dev/pts", "/dev/mqueue", "/dev/hugepages"):
        while kernel.detach(path):  # Fewer mounts for each launch to copy. Only root may.
            pass


def main() -> None:
    program, staged = sys.argv[1], sys.argv[2] == "staged"
    # An ignored or blocked signal would be inherited by every command. A handled one is not.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    for number in _SIGNALS:
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, lambda *_: None)
    control = _socket.socket(fileno=_CONTROL)
    groups = Groups.here(int(sys.argv[3]))
    try:
        _serve(control, program, staged, groups)
    finally:
        if os.getpid() != 1:  # That one's parent does it, and can see the driver.
            groups.close()
    os._exit(0)


def _serve(control: _socket.socket, program: str, staged: bool, groups: Groups) -> None:
    try:
        if staged:
            _enter_namespaces(groups)
        if not (first := receive(control)):
            return
        launcher = Shared(program, marshal.loads(stage.read(first[0])), staged, groups)
    except OSError as error:
        answer(control, ("fault", str(error)))
        return
    answer(control, ("ready", bool(groups)))
    while received := receive(control):
        _thread.start_new_thread(Lane(launcher, _socket.socket(fileno=received[0])).serve, ())
    for lane in list(launcher.lanes):
        lane.end()
    while launcher.lanes:
        time.sleep(0.001)
