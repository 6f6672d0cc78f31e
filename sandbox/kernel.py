"""The Linux calls that the launcher needs and `os` lacks. Like the launcher, it imports little, to start fast.

A Python that was built for old systems, as conda's is, lacks more of them than a distribution's does.
"""

import _socket
import ctypes
import os

NEW_MOUNTS, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES = 1, 2, 4
"""The same bits serve `mount` and `mount_setattr`."""

_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 424, 428, 429, 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)
_NO_LINKS = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, 0x04)


def _checked(result: int, name: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result


def _syscall(name: str, *arguments: object) -> int:
    return _checked(_libc.syscall(*[ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]), name)


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def enter(namespace: int) -> None:
    _checked(_libc.setns(namespace, 0), "setns")


def send(channel: _socket.socket, message: bytes, handles: list[int]) -> None:
    rights = bytes((ctypes.c_int * len(handles))(*handles))
    channel.sendmsg([message], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])


def memfd_create(name: str) -> int:
    """A file in memory, closed on `exec`."""
    return _checked(_libc.memfd_create(name.encode(), 1), "memfd_create")


def signal(process: int, number: int) -> None:
    """`process` is a handle on its folder in /proc."""
    _syscall("pidfd_send_signal", _PIDFD_SEND_SIGNAL, process, number, None, 0)


def die_with_parent() -> None:
    _checked(_libc.prctl(1, ctypes.c_ulong(9)), "prctl")


def adopt_orphans() -> None:
    _checked(_libc.prctl(36, ctypes.c_ulong(1)), "prctl")


def open_path(path: str) -> int:
    """A handle on `path`. Fails with ELOOP if any part of it is a symbolic link."""
    return _syscall(path, _OPENAT2, _AT_FDCWD, os.fsencode(path), _NO_LINKS, ctypes.sizeof(_NO_LINKS))


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    name = kind.encode()
    _checked(_libc.mount(name, os.fsencode(target), name, ctypes.c_ulong(flags), options.encode()), kind)


def alias(source: str, target: str) -> None:
    _checked(_libc.mount(source.encode(), target.encode(), None, ctypes.c_ulong(0x1000), None), target)


def stop_propagation() -> None:
    """Keep this namespace's mounts from the host, and the host's later ones, which may be writable, from it."""
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(0x4000 | 0x40000), None), "mount")


def detach(path: str) -> bool:
    return _libc.umount2(os.fsencode(path), 2) == 0


def restrict(handle: int, flags: int, *, recursive: bool) -> None:
    attributes = (ctypes.c_uint64 * 4)(flags)
    at = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _syscall("mount_setattr", _MOUNT_SETATTR, handle, b"", at, attributes, ctypes.sizeof(attributes))


def bind(source: int, target: int, flags: int) -> None:
    """Show `source`, and every mount below it, at `target`."""
    tree = _syscall("open_tree", _OPEN_TREE, source, b"", 1 | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)
    try:
        restrict(tree, flags, recursive=True)
        _syscall("move_mount", _MOVE_MOUNT, tree, b"", target, b"", 0x04 | 0x40)
    finally:
        os.close(tree)
