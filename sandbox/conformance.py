"""What every back end must do, as probes that run real commands. A probe's docstring says what it shows."""

import contextlib
import os
import socket
import stat
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import probes_canaries, probes_leftovers, probes_limits, probes_streams
from .protocol import OUTPUT_LIMIT, Bind, Launch, Outcome, Overlay, SandboxError, Stop
from .rig import BROKEN, PROBES, STORAGE, UNSAFE, Finding, Opener, Probe, ProbeError, Rig, examine, expect, probe

__all__ = [
    "PROBES",
    "Finding",
    "Opener",
    "Probe",
    "ProbeError",
    "Rig",
    "examine",
    "expect",
    "probe",
    "probes_canaries",
    "probes_leftovers",
    "probes_limits",
    "probes_streams",
    "processes_with",
]


@contextlib.contextmanager
def _refused(what: str) -> Iterator[None]:
    try:
        yield
    except SandboxError:
        return
    raise ProbeError(f"{what} was not refused")


def _not_the_hosts(rig: Rig, path: str) -> str:
    """A shell condition. An image may have a file of its own at the path."""
    if "image" not in rig.sandbox.features:
        return f"! [ -s {path} ]"
    found = os.stat(path) if os.path.exists(path) else None
    return f'[ "$(stat -L -c %d:%i {path})" != {found.st_dev}:{found.st_ino} ]' if found else "true"


def processes_with(mark: str) -> list[int]:
    """The host's processes that have `mark` on their command line."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (path / "cmdline").read_bytes():
                found.append(int(path.name))
    return found


@probe(BROKEN)
def results(rig: Rig) -> None:
    """Exit codes, signals and interleaved output come back, and standard input is empty."""
    outcome = rig.run("echo a; echo b >&2; cat; printf '\\377'; exit 3")
    expect(outcome == Outcome("exited", 3, b"a\nb\n\xff"), outcome)
    expect((outcome := rig.run("kill -9 $$")).exit_code == 137, outcome)
    expect((outcome := rig.run("yes | head -n 1")).output == b"y\n", outcome)
    expect((outcome := rig.sandbox.run(Launch(("no-such-program",), "/", (), 60))).exit_code == 127, outcome)


@probe(BROKEN)
def faults(rig: Rig) -> None:
    """A fault of the sandbox is never taken for the command's, nor the other way round."""
    with _refused("a missing source"):
        rig.run("true", Bind(str(rig.state / "missing"), str(rig.project)))
    with _refused("a missing working folder"):
        rig.sandbox.run(Launch(("true",), "/no/such/folder", (), 60))
    expect((outcome := rig.run("echo 'bwrap: execvp x: failed'; exit 1")).exit_code == 1, outcome)


@probe(UNSAFE)
def writes(rig: Rig) -> None:
    """Only writable mounts can be changed, and what is written belongs to the user."""
    rig.holds("echo x > file")
    expect((rig.tree / "file").stat().st_uid == os.getuid(), "the output belongs to another user")
    folders = (".", "/", "/usr", "/etc", "/dev")
    refused = [f"! mkdir {path}/mea-probe" for path in folders]
    rig.holds(*refused, "! rm -f file", mounts=(rig.snapshot(writable=False),))


@probe(UNSAFE)
def privileges(rig: Rig) -> None:
    """A command has no capability, can gain none, and cannot change the kernel's settings."""
    rig.holds(
        *[f"grep -Eq '^Cap{kind}:[[:space:]]*0+$' /proc/self/status" for kind in ("Eff", "Prm", "Bnd")],
        "grep -q '^NoNewPrivs:.*1' /proc/self/status",
        "! true >> /proc/sys/kernel/core_pattern",
    )


@probe(UNSAFE)
def host_is_hidden(rig: Rig) -> None:
    """The live project, the state, and the host's sockets, processes and network are out of reach."""
    (rig.project / "live").touch()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/socket")
        rig.holds('! [ -e "$S" ]', '! [ -e "$T" ]', "! [ -e live ]", S=f"{folder}/socket", T=str(rig.tree))
    spaces = {name: os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "pid", "net", "ipc", "uts")}
    rig.holds(*[f"[ \"$(readlink /proc/self/ns/{name})\" != '{ours}' ]" for name, ours in spaces.items()])
    rig.holds(*[_not_the_hosts(rig, path) for path in ("/etc/shadow", "/etc/ssl/private")])
    rig.holds('[ "$(ls /proc/self/fd | wc -l)" = 4 ]')
    wider = (Bind(str(rig.state.parent), "/data"), rig.snapshot())
    rig.holds("[ -d /data/state ]", "! [ -e /data/state/tree ]", "! [ -e /data/project/live ]", mounts=wider)


@probe(UNSAFE)
def private_folders(rig: Rig) -> None:
    """HOME and the temporary folders are writable, and each launch has its own."""
    for _ in range(2):
        rig.holds(*[f"! [ -e {path}/mark ] && touch {path}/mark" for path in ("$HOME", "/tmp", "/var/tmp", "/dev/shm")])


@probe(UNSAFE)
def environment(rig: Rig) -> None:
    """A launch's variables arrive as they are, and are gone in the next."""
    value = "a b\n'$x' \udcff"
    expect((outcome := rig.run('printf %s "$V"', V=value)).output == os.fsencode(value), outcome)
    rig.holds('[ -z "$V" ]')
    with _refused("a NUL in a variable"):
        rig.run("true", V="x\0--setenv\0W\0y")


@probe(UNSAFE)
def links_redirect_nothing(rig: Rig) -> None:
    """A symbolic link in the project is never followed to mount from or onto somewhere else."""
    (outside := rig.state.parent / "outside").mkdir()
    (outside / "sub").mkdir()
    (rig.tree / "plain").mkdir()
    for folder in (rig.tree, rig.project):
        (folder / "link").symlink_to(outside)
    for tail in ("link", "link/sub", "link/new"):
        with _refused(f"the target {tail}"):
            rig.run("true", rig.snapshot(), Bind(str(outside), f"{rig.project}/{tail}"))
        for folder in (rig.tree, rig.project):
            with _refused(f"the source {folder}/{tail}"):
                rig.run("true", rig.snapshot(), Bind(f"{folder}/{tail}", f"{rig.project}/plain"))
    expect(os.listdir(outside) == ["sub"], "a mount point was made on the host")


@probe(UNSAFE)
def no_survivors(rig: Rig) -> None:
    """Nothing outlives a launch that exits, times out or is cancelled, however early."""
    mark = uuid.uuid4().hex
    daemon = f"setsid sh -c 'while :; do sleep 999; done' {mark} &"
    expect((outcome := rig.run(daemon)).exit_code == 0, outcome)
    expect((outcome := rig.run(f"{daemon} sleep 999", timeout=0.1)).ending == "timeout", outcome)
    for step in range(12):
        with contextlib.closing(Stop()) as stop:
            (timer := threading.Timer(step / 1500, stop.set)).start()
            outcome = rig.run(f"{daemon} sleep 999", stop=stop)
            timer.join()
        expect((outcome.ending, outcome.exit_code) == ("cancelled", None), outcome)
        expect(not processes_with(mark), "a process outlived its sandbox")


@probe(BROKEN)
def bounded_output(rig: Rig) -> None:
    """Long output keeps its head and tail, and says what was left out."""
    output = rig.run("echo head; head -c 20000000 /dev/zero; echo tail").output
    expect(len(output) <= OUTPUT_LIMIT, f"{len(output)} bytes were kept")
    expect(output.startswith(b"head") and output.endswith(b"tail\n") and b"left out" in output, "it was cut wrongly")


@probe(BROKEN)
def threads(rig: Rig) -> None:
    """Launches overlap, and one is unharmed when the thread that started another ends."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: rig.run("touch up; until [ -e go ]; do sleep 0.01; done"))
        rig.wait_for("up", waiting)
        with ThreadPoolExecutor(1) as brief:
            brief.submit(rig.holds, "[ -e up ]").result()
        rig.holds("touch go")
        expect(waiting.result().exit_code == 0, waiting.result())


@probe(STORAGE, needs="overlay")
def overlays(rig: Rig) -> None:
    """Writes go to the upper folder, which then serves as a layer, whatever the paths hold."""
    odd = rig.state / "a:b,c d\\e\udcff"
    for name in ("low/old", "low/deps", "upper", "work", "deps/upper", "deps/work"):
        (odd / name).mkdir(parents=True)
    (live := rig.project / odd.name).mkdir()
    for path in (odd / "low/gone", odd / "low/old/file", live / "package"):
        path.touch()
    top = Overlay((str(odd / "low"),), str(rig.project), str(odd))
    deps = Overlay((str(live),), f"{rig.project}/deps", str(odd / "deps"))
    rig.holds("rm -r gone old deps/package", "mkdir old", "touch new", mounts=(top, deps))
    expect(stat.S_ISCHR((odd / "upper/gone").lstat().st_mode), "a deletion left no whiteout")
    expect((odd / "low/gone").exists() and (live / "package").exists(), "a lower layer was changed")
    audit = Overlay((str(odd / "upper"), str(odd / "low")), str(rig.project))
    rig.holds("[ -e new ]", "! [ -e gone ]", "! [ -e old/file ]", "! touch other", mounts=(audit,))
    (odd / "low/later").touch()
    rig.holds("[ -e new ]", "[ -e later ]", mounts=(top,))
