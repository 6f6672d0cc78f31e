"""Terminals, ports and GPUs on bubblewrap, beyond what the conformance suite asks of every back end."""

import contextlib
import hashlib
import os
import select
import socket
import stat
import subprocess
import sys
import termios
import threading

import pytest

from mea.sandbox import layout
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Launch, SandboxError
from mea.sandbox.rig import bind_socket

SHELL = """
import pathlib, sys
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Launch
sandbox = open_sandbox("bwrap", pathlib.Path("state"), "/no/project")
sys.exit(sandbox.run(Launch(tuple(sys.argv[1:]), "/", (), 60, {"PS1": "ready> "}, terminal=True)).exit_code)
"""


@pytest.fixture
def sandbox(tmp_path):
    with contextlib.closing(open_sandbox("bwrap", tmp_path / "state", str(tmp_path / "project"))) as opened:
        yield opened


def test_job_control_works_and_no_keystroke_can_be_injected(tmp_path):
    master, terminal = os.openpty()
    termios.tcsetwinsize(master, (31, 97))
    before = termios.tcgetattr(terminal)

    def answer(keys, expected):
        os.write(master, keys)
        seen = b""
        while expected not in seen:
            assert select.select([master], [], [], 20)[0], seen
            seen += os.read(master, 4096)

    argv = ["setsid", "-c", sys.executable, "-c", SHELL, "bash", "--norc"]
    with subprocess.Popen(argv, cwd=tmp_path, stdin=terminal, stdout=terminal, stderr=terminal) as shell:
        try:
            answer(b"", b"ready> ")
            answer(b"stty size\n", b"31 97")
            answer(b"sh -c 'echo $((6 * 7)); exec cat'\n", b"42")
            answer(b"\x1a", b"Stopped")
            answer(b"kill -9 %1; wait; sh -c 'echo $((7 * 7)); exec cat'\n", b"49")
            answer(b"\x03", b"ready> ")
            answer(b"python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b\"x\")'\n", b"PermissionError")
            os.write(master, b"exit 7\n")
            assert shell.wait(20) == 7
        finally:
            shell.kill()
    assert termios.tcgetattr(terminal) == before
    assert not select.select([terminal], [], [], 0)[0]
    os.close(master)
    os.close(terminal)


def test_without_a_terminal_the_streams_pass_and_their_files_stay_out_of_reach(tmp_path):
    (tmp_path / "input").write_text("in\n")
    argv = [sys.executable, "-c", SHELL, "sh", "-c", "cat; echo err >&2; echo x > /proc/self/fd/0; exit 3"]
    with open(tmp_path / "input") as file:
        done = subprocess.run(argv, cwd=tmp_path, stdin=file, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr[:4]) == (3, "in\n", "err\n")
    assert (tmp_path / "input").read_text() == "in\n"


def test_a_stalled_reader_does_not_outlast_the_timeout(sandbox):
    reader, writer = os.pipe()
    assert sandbox.run(Launch(("yes",), "/", (), 0.2, stdout=writer)).ending == "timeout"
    os.close(reader)
    os.close(writer)


def test_many_connections_carry_large_bodies_and_leave_no_descriptor(sandbox, tmp_path):
    script = """
import socket
peers = [socket.create_connection(("localhost", 80)) for _ in range(20)]
for peer in peers:
    peer.sendall(bytes(1 << 20))
    peer.shutdown(socket.SHUT_WR)
    print(peer.recv(99).decode())
    peer.close()
assert socket.create_connection(("localhost", 81)).recv(1) == b""
"""

    def serve():
        for _ in range(20):
            with server.accept()[0] as peer, peer.makefile("rb") as body:
                peer.sendall(hashlib.sha256(body.read()).hexdigest().encode())

    with socket.socket(socket.AF_UNIX) as server:
        bind_socket(server, path := str(tmp_path / "state" / ("s" * 60)))
        server.listen()
        (thread := threading.Thread(target=serve, daemon=True)).start()
        before = len(os.listdir("/proc/self/fd"))
        outcome = sandbox.run(Launch(("python3", "-c", script), "/", (), 30, ports={80: path, 81: path + "gone"}))
        thread.join(20)
        assert outcome.output.split() == [hashlib.sha256(bytes(1 << 20)).hexdigest().encode()] * 20
        assert len(os.listdir("/proc/self/fd")) <= before
    with pytest.raises(SandboxError, match="1 to 65535"):
        sandbox.run(Launch(("true",), "/", (), 30, ports={70000: path}))


def test_only_the_given_gpus_are_shown(sandbox, tmp_path, monkeypatch):
    """The nodes are stand-ins: copies of /dev/zero, or plain files for a user who may make no device."""
    monkeypatch.setattr(layout, "GPU_FOLDER", str(tmp_path))
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        try:
            os.mknod(tmp_path / name, stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)
        except PermissionError:
            (tmp_path / name).write_bytes(b"\0")
    script = (
        "sh",
        "-c",
        "ls /dev | grep nvidia | sort; echo $CUDA_VISIBLE_DEVICES; head -c 1 /dev/nvidia1 2> /dev/null",
    )
    shown = sandbox.run(Launch(script, "/", (), 30, {"LC_ALL": "C"}, gpus=("1",))).output
    assert shown == b"nvidia-uvm\nnvidia1\nnvidiactl\n0\n\0"
    assert sandbox.run(Launch(script, "/", (), 30)).output == b"\n"
    with pytest.raises(SandboxError, match="no GPU '2'"):
        sandbox.run(Launch(script, "/", (), 30, gpus=("2",)))
