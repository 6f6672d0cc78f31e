"""A program of some hundred bytes that makes the system calls it is sent, so that mea can act in any image.

An image may hold no Python or socat, and the user no compiler. The program reads a request from standard input (a
call's number, five arguments, and bytes for its buffer), makes the call and writes the result, until its input ends.
It has the rights of the command beside it and no more. Its assembly source is in tests/sandbox/docker.
"""

import struct
from dataclasses import dataclass

_LOADED = 0x400000
_REQUEST = struct.Struct("<7q")
BUFFER = 0x410000 + _REQUEST.size
"""The address at which a request's bytes arrive."""
BUFFER_SIZE = 256 * 1024
_CALLS = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "socket": (41, 198),
    "bind": (49, 200),
    "listen": (50, 201),
    "accept4": (288, 242),
    "sendto": (44, 206),
    "shutdown": (48, 210),
    "ppoll": (271, 73),
    "openat": (257, 56),
    "statx": (332, 291),
    "fcntl": (72, 25),
    "dup3": (292, 24),
    "chdir": (80, 49),
    "clone": (56, 220),
    "execve": (59, 221),
    "setsid": (112, 157),
    "wait4": (61, 260),
    "kill": (62, 129),
    "prctl": (157, 167),
    "ioprio_get": (252, 31),
    "rt_sigprocmask": (14, 135),
    "rt_sigtimedwait": (128, 137),
}
"""Each call's number on x86-64 and on ARM64."""


@dataclass(frozen=True)
class Program:
    machine: int
    column: int
    """Which of the numbers in `_CALLS` are its own."""
    code: str

    def elf(self) -> bytes:
        """A static ELF file: one segment for itself, and one for the request."""
        code, headers = bytes.fromhex(self.code), 64 + 2 * 56
        size = headers + len(code)
        fields = (b"\x7fELF\2\1\1", 2, self.machine, 1, _LOADED + headers, 64, 0, 0, 64, 56, 2, 0, 0, 0)
        request = BUFFER - _REQUEST.size
        return (
            struct.pack("<16sHHIQQQIHHHHHH", *fields)
            + struct.pack("<II6Q", 1, 5, 0, _LOADED, _LOADED, size, size, 0x10000)
            + struct.pack("<II6Q", 1, 6, 0, request, request, size, _REQUEST.size + BUFFER_SIZE, 0x10000)
            + code
        )

    def request(self, call: str, *arguments: int, data: bytes = b"") -> bytes:
        return _REQUEST.pack(_CALLS[call][self.column], *(*arguments, 0, 0, 0, 0, 0)[:5], len(data)) + data


PROGRAMS = {
    "x86_64": Program(
        62,
        0,
        "bb000041004889deba38000000e84c000000488b5330e843000000488b03488b7b08488b7310488b53184c8b53204c8b43280f05"
        "488903b801000000bf010000004889deba080000000f05ebb831c031ff0f054885c07e0c4801c64829c24885d275eac3b83c0000"
        "000f05",
    ),
    "aarch64": Program(
        183,
        1,
        "3308a0d2e10313aa020780d215000094621a40f913000094680240a9610a41a9631242a9010000d4600200f9080880d2200080d2"
        "e10313aa020180d2010000d4f1ffff17e80780d2000080d2010000d41f0000f1ad0000542100008b420000cb22ffffb5c0035fd6"
        "a80b80d2010000d4",
    ),
}
"""By the architecture that the daemon reports."""
