import contextlib
import errno
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from mea.sandbox import seccomp
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Bind, Launch

ALLOW, ERRNO, KILL = 0x7FFF0000, 0x50000, 0x80000000
COLUMN = seccomp.ARCHITECTURES[os.uname().machine][0]
NUMBERS = seccomp.DENIED | seccomp.ABSENT | seccomp.EXAMINED


def verdict(program, abi, number, *arguments):
    """What the kernel's interpreter would answer."""
    data = struct.pack("IIQ6Q", number, abi, 0, *arguments, *[0] * (6 - len(arguments)))
    steps, at, value = list(struct.iter_unpack("HBBI", program)), 0, 0
    while True:
        code, yes, no, constant = steps[at]
        at += 1
        if code == 0x06:
            return constant
        if code == 0x20:
            value = struct.unpack_from("I", data, constant)[0]
        else:
            at += yes if {0x15: value == constant, 0x35: value >= constant, 0x45: value & constant}[code] else no


@pytest.mark.parametrize("machine", seccomp.ARCHITECTURES)
def test_every_number_gets_its_answer(machine):
    column, abi = seccomp.ARCHITECTURES[machine]
    program = seccomp.program(machine, 2, False)
    expected = {row[column]: ERRNO | errno.EPERM for row in seccomp.DENIED.values()}
    expected |= {row[column]: ERRNO | errno.ENOSYS for row in seccomp.ABSENT.values()}
    assert [verdict(program, abi, n, 1) for n in range(600)] == [expected.get(n, ALLOW) for n in range(600)]
    assert verdict(program, 0x40000003, 1) == KILL
    assert verdict(program, abi, 0x40000001) == ERRNO | errno.ENOSYS
    for name, harmless, harmful in [
        ("clone", [0x11], [0x10000011]),
        ("unshare", [0x400], [0x10000000]),
        ("ioctl", [0, 0x5401], [0, 1 << 32 | 0x5412]),
        ("socket", [10], [40]),
        ("fallocate", [3, 0, 0, 7 << 30], [3, 0, 0, 8 << 30]),
    ]:
        assert verdict(program, abi, NUMBERS[name][column], *harmless) == ALLOW
        assert verdict(program, abi, NUMBERS[name][column], *harmful) & ~0xFFFF == ERRNO


@pytest.mark.parametrize(("column", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_the_numbers_are_the_kernels(column, header):
    known = dict(re.findall(r"#define __NR_(\w+)\s+(\d+)", Path("/usr/include", header).read_text()))
    checked = {name: row[column] for name, row in NUMBERS.items() if name in known}
    assert checked == {name: int(known[name]) for name in checked}
    assert len(checked) > 40


@pytest.fixture
def run(tmp_path):
    (tmp_path / "work").mkdir()
    mounts = (Bind(str(tmp_path / "work"), "/tmp/w", True),)
    with contextlib.closing(open_sandbox("bwrap", tmp_path / "state", str(tmp_path / "project"))) as sandbox:
        yield lambda *argv: sandbox.run(Launch(argv, "/tmp/w", mounts, 60))


def test_calls_that_work_outside_are_refused_inside(run):
    script = """
import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
print(json.dumps([libc.syscall(*map(ctypes.c_long, call)) < 0 and ctypes.get_errno() for call in eval(sys.argv[1])]))
"""
    calls = [
        ("keyctl", 9999),
        ("clone3", 0, 0),
        ("ioctl", -1, 0x5412),
        ("fallocate", -1, 0, 0, 1 << 60),
        ("unshare", 0x10000000),
    ]
    text = repr([(NUMBERS[name][COLUMN], *arguments) for name, *arguments in calls])
    outside = json.loads(subprocess.check_output([sys.executable, "-c", script, text]))
    inside = json.loads(run("python3", "-c", script, text).output)
    assert inside == [errno.EPERM, errno.ENOSYS, errno.EPERM, errno.ENOSPC, errno.EPERM]
    assert all(ours != theirs for ours, theirs in zip(inside, outside, strict=True))


TOOLS = {
    "git": "git init -q . && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m ok && git log --format=%s",
    "python3": "python3 -c 'import multiprocessing as m; print(m.Pool(2).apply(str, [\"ok\"]))'",
    "node": """node -e 'fs.promises.stat("/").then(() => console.log("" + child_process.execSync("printf ok")))'""",
    "gcc": "echo 'int main(){}' | gcc -xc - && ./a.out && echo ok",
    "java": "java -version && echo ok",
    "strace": "strace -f -o log sh -c 'echo ok' && grep -q execve log",
    "gdb": "gdb -q -batch -ex run --args echo o k | tr -d ' ' | grep -x ok",
}


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if shutil.which(tool)])
def test_tools_keep_working(run, tool):
    outcome = run("sh", "-c", TOOLS[tool])
    assert (outcome.exit_code, outcome.output[-3:]) == (0, b"ok\n"), outcome.output
