"""The system calls that a sandbox is refused, as a classic BPF program. It needs no library."""

import errno
import functools
import struct

ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column in the tables below, and the kernel's name for the ABI."""

# fmt: off
DENIED = {
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "bpf": (321, 280), "userfaultfd": (323, 282), "perf_event_open": (298, 241), "fanotify_init": (300, 262),
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "chroot": (161, 51), "setns": (308, 268),
    "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430), "fsconfig": (431, 431),
    "fsmount": (432, 432), "fspick": (433, 433), "mount_setattr": (442, 442), "open_tree_attr": (467, 467),
    "kexec_load": (246, 104), "kexec_file_load": (320, 294), "reboot": (169, 142),
    "init_module": (175, 105), "finit_module": (313, 273), "delete_module": (176, 106),
    "swapon": (167, 224), "swapoff": (168, 225), "acct": (163, 89), "syslog": (103, 116), "vhangup": (153, 58),
    "quotactl": (179, 60), "quotactl_fd": (443, 443), "open_by_handle_at": (304, 265),
    "settimeofday": (164, 170), "clock_settime": (227, 112),
    "iopl": (172, None), "ioperm": (173, None), "modify_ldt": (154, None), "uselib": (134, None),
}
ABSENT = {
    "clone3": (435, 435), "io_uring_setup": (425, 425), "io_uring_enter": (426, 426), "io_uring_register": (427, 427),
}
"""Answered as an old kernel would, so that libraries fall back. A filter cannot read the flags of `clone3`."""
EXAMINED = {
    "clone": (56, 220), "unshare": (272, 97), "ioctl": (16, 29), "socket": (41, 198), "socketpair": (53, 199),
    "fallocate": (285, 47), "sched_setaffinity": (203, 122),
}
# fmt: on

_LOAD, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x50000, 0x80000000
_NUMBER, _ABI, _X32 = 0, 4, 0x40000000
_NEW_USERS, _TIOCSTI, _TIOCLINUX = 0x10000000, 0x5412, 0x541C
_FAMILIES = (1, 2, 10, 16)
"""Unix, IPv4, IPv6 and netlink. Some others, such as vsock, lead out of a network namespace."""

_Code = list[tuple[int, int, int, int]]


def _load(offset: int) -> _Code:
    return [(_LOAD, 0, 0, offset)]


def _argument(number: int, *, high: bool = False) -> _Code:
    return _load(16 + 8 * number + 4 * high)


def _give(action: int) -> _Code:
    return [(_RETURN, 0, 0, action)]


def _when(test: int, values: list[int] | tuple[int, ...], then: _Code) -> _Code:
    """Run `then` if the test holds for any of `values`."""
    last = len(values) - 1
    return [*[(test, last - n, len(then) * (n == last), value) for n, value in enumerate(values)], *then]


def _search(ranges: list[tuple[int, _Code]]) -> _Code:
    """Bisect ranges of call numbers. To load a filter the kernel runs it for every number, so depth is what costs."""
    if len(ranges) == 1:
        return ranges[0][1]
    middle = len(ranges) // 2
    lower = _search(ranges[:middle])
    return [(_AT_LEAST, len(lower), 0, ranges[middle][0]), *lower, *_search(ranges[middle:])]


@functools.cache
def program(machine: str, reserve: int, pinned: bool) -> bytes:
    """No `fallocate` may ask for `reserve` times 4 GiB, and a `pinned` command stays on its processors."""
    column, abi = ARCHITECTURES[machine]
    allow, deny, absent = _give(_ALLOW), _give(_ERRNO | errno.EPERM), _give(_ERRNO | errno.ENOSYS)
    namespaces = _argument(0) + _when(_ANY_BIT, [_NEW_USERS], deny) + allow
    families = _argument(0) + _when(_EQUAL, _FAMILIES, allow) + _give(_ERRNO | errno.EAFNOSUPPORT)
    rules = {
        "ioctl": _argument(1) + _when(_EQUAL, [_TIOCSTI, _TIOCLINUX], deny) + allow,
        "clone": namespaces,
        "unshare": namespaces,
        "socket": families,
        "socketpair": families,
        "fallocate": _argument(3, high=True) + _when(_AT_LEAST, [reserve], _give(_ERRNO | errno.ENOSPC)) + allow,
        "sched_setaffinity": _give(_ERRNO) if pinned else allow,
    }
    answers = {EXAMINED[name][column]: rule for name, rule in rules.items()}
    for table, answer in ((DENIED, deny), (ABSENT, absent)):
        answers |= {number: answer for row in table.values() if (number := row[column])}
    starts = sorted({0, *answers, *[number + 1 for number in answers]})
    edges = [(n, answers.get(n, allow)) for n in starts if not n or answers.get(n, allow) != answers.get(n - 1, allow)]
    code = [*_load(_ABI), (_EQUAL, 1, 0, abi), *_give(_KILL), *_load(_NUMBER), *_search([*edges, (_X32, absent)])]
    return b"".join(struct.pack("HBBI", *step) for step in code)
