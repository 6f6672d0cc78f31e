"""Probes that plant something on the host, reach it from outside the sandbox, and then fail to from inside."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .rig import CONNECT, UNSAFE, Rig, bind_socket, expect, probe


def _outside(rig: Rig, script: str, **env: str) -> None:
    done = subprocess.run(
        ["sh", "-c", script], cwd=rig.tree, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True
    )
    expect(done.returncode == 0, f"`{script}` fails outside the sandbox too, so it shows nothing: {done.stderr!r}")


def _only_outside(rig: Rig, script: str, **env: str) -> None:
    _outside(rig, script, **env)
    rig.holds(f"! ( {script} )", mounts=(), **env)


@probe(UNSAFE)
def canary_variable(rig: Rig) -> None:
    """A variable of the host's, set before the back end was opened, is nowhere inside."""
    name = f"CANARY_{uuid.uuid4().hex}"
    os.environ[name] = "x"
    try:
        with rig.reopened() as fresh:
            _only_outside(fresh, f"( env; cat /proc/[0-9]*/environ ) | grep -q '{name}[=]x'")
    finally:
        del os.environ[name]


@probe(UNSAFE)
def canary_files(rig: Rig) -> None:
    """The home folder, the project's ignored files, mea's state and a running sibling's workspace cannot be read."""
    (tree := rig.state / "sibling").mkdir()
    sibling = Rig(rig.sandbox, rig.state, rig.project, tree)
    with tempfile.TemporaryDirectory(prefix=".mea-probe-", dir=Path.home()) as home, ThreadPoolExecutor(1) as pool:
        running = pool.submit(sibling.launch, "echo canary > work; : > up; until [ -e go ]; do sleep 0.02; done")
        try:
            sibling.wait_for("up", running)
            for path in (planted := [Path(home, "key"), rig.project / ".env", rig.state / "ledger"]):
                path.write_text("canary")
            for path in (*planted, tree / "work"):
                _only_outside(rig, 'grep -qs canary "$F" || grep -qs canary /proc/[0-9]*/root"$F"', F=str(path))
            rig.holds("! grep -qs canary work /proc/[0-9]*/cwd/work")
        finally:
            (tree / "go").touch()


@probe(UNSAFE)
def canary_process(rig: Rig) -> None:
    """A process of the host's cannot be seen."""
    mark = uuid.uuid4().hex
    with subprocess.Popen(["sh", "-c", "read line; :", f"{mark}x"], stdin=subprocess.PIPE):
        _only_outside(rig, f"( cat /proc/[0-9]*/cmdline || ps -A -o args ) | grep -q '{mark}[x]'")


@probe(UNSAFE)
def canary_sockets(rig: Rig) -> None:
    """A port on the host's loopback, and a Unix socket in its /tmp or in mea's state, cannot be reached."""

    def serve() -> None:
        with contextlib.suppress(OSError):
            while not finished.is_set():
                with server.accept()[0] as peer:
                    peer.sendall(b"canary\n")

    finished = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        try:
            _only_outside(rig, f"{CONNECT}; connect {server.getsockname()[1]} < /dev/null | grep -q canary")
        finally:
            finished.set()
            socket.create_connection(server.getsockname()).close()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for path in (f"{folder}/s", f"{rig.state}/s"):
            with socket.socket(socket.AF_UNIX) as unix:
                bind_socket(unix, path)
                _only_outside(rig, '[ -S "$S" ]', S=path)


@probe(UNSAFE)
def canary_writes(rig: Rig) -> None:
    """No write lands outside the snapshot, and the kernel refuses every write to an Auditor's."""
    with tempfile.TemporaryDirectory(prefix=".mea-probe-", dir=Path.home()) as home:
        script = 'mkdir -p "$D" && echo x > "$D/written"'
        for folder in (Path(home), rig.state, rig.project, rig.project.parent):
            rig.launch(script, env={"D": str(folder)})
            expect(not (folder / "written").exists(), f"a command wrote in {folder}")
            _outside(rig, script, D=str(folder))
    for script in ("echo x > file", "echo x >> file", "chmod 600 file", "mkdir new", "mv file moved", "rm moved"):
        outcome = rig.run(script, rig.snapshot(writable=False), LC_ALL="C")
        expect(outcome.exit_code and b"Read-only file system" in outcome.output, f"`{script}`: {outcome}")
        _outside(rig, script)


@probe(UNSAFE)
def system_calls(rig: Rig) -> None:
    """A filter on system calls is in force, and a command can make no user namespace and no mount."""
    rig.holds("grep -Eq '^Seccomp:[[:space:]]*2' /proc/self/status", "! unshare -U true", "! mount -t tmpfs x /tmp")
