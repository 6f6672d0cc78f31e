"""Runs a command as on Ubuntu 24.04, where only bubblewrap may make namespaces: `python tests/restricted.py pytest`.

A seccomp filter stands in for AppArmor. It refuses an `unshare` of mounts. bubblewrap gets those from `clone`.
"""

import ctypes
import os
import struct
import sys

_UNSHARE = {"x86_64": 272, "aarch64": 97}
_NEW_MOUNTS = 0x20000
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_REFUSE, _ALLOW = 0x50001, 0x7FFF0000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def _restrict():
    steps = [
        (_LOAD, 0, 0, 0),  # The call's number.
        (_IF_EQUAL, 0, 3, _UNSHARE[os.uname().machine]),
        (_LOAD, 0, 0, 16),  # Its first argument.
        (_IF_ANY, 0, 1, _NEW_MOUNTS),
        (_RETURN, 0, 0, _REFUSE),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


def execute(*argv):
    _restrict()
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    execute(*sys.argv[1:])
