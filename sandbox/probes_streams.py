"""Probes of what connects a running command to the outside: streams, ports and the request to stop."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from .protocol import Outcome, Stop
from .rig import BROKEN, CONNECT, Rig, bind_socket, expect, probe, short_name


@probe(BROKEN)
def streams(rig: Rig) -> None:
    """Input arrives, standard output can be kept apart, and output is passed on while the command runs."""
    (stdin, feed), (reader, stdout), pieces = os.pipe(), os.pipe(), []
    with open(feed, "wb", buffering=0) as feeder, open(reader, "rb") as printed:

        def answer(piece: bytes) -> None:
            pieces.append(piece)
            if not feeder.closed:
                feeder.write(b"answer\n")
                feeder.close()

        try:
            outcome = rig.launch("echo question >&2; cat", stdin=stdin, stdout=stdout, on_output=answer, timeout=20)
        finally:
            os.close(stdin)
            os.close(stdout)
        expect(outcome == Outcome("exited", 0, b"question\n") and b"".join(pieces) == outcome.output, outcome)
        expect(printed.read() == b"answer\n", "standard output did not reach its pipe")


@probe(BROKEN, needs="ports")
def ports(rig: Rig) -> None:
    """A port is open from the command's first moment, leads to its socket, and is not there in the next launch."""

    def serve() -> None:
        with server.accept()[0] as peer, peer.makefile("rb") as lines:
            peer.sendall(lines.readline().upper())

    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor(1) as pool:
        bind_socket(server, path := str(rig.state / "s"))
        server.listen()
        pool.submit(serve)
        try:
            outcome = rig.launch(f"{CONNECT}; echo hello | connect 3128", ports={3128: path}, timeout=20)
        finally:
            with socket.socket(socket.AF_UNIX) as nudge, short_name(path) as name:
                nudge.connect(name)  # The server may still be waiting.
    expect(outcome.output == b"HELLO\n", outcome)
    expect((outcome := rig.launch(f"{CONNECT}; connect 3128")).exit_code, outcome)


def _stopped(rig: Rig, script: str, grace: float) -> Outcome:
    (rig.tree / "up").unlink(missing_ok=True)
    with contextlib.closing(Stop(grace)) as stop, ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: rig.run(script, stop=stop))
        rig.wait_for("up", running)
        stop.set()
        expect((outcome := running.result()).ending == "cancelled", outcome)
    return outcome


@probe(BROKEN)
def grace(rig: Rig) -> None:
    """Every process is asked to stop and may clean up. One that refuses is killed, and no one waits for the dead."""
    began = time.monotonic()
    _stopped(rig, "( trap 'sleep 0.1; : > saved; exit' TERM; : > up; while :; do sleep 0.05; done ) & wait", 50)
    expect((rig.tree / "saved").exists(), "a child was killed before it had cleaned up")
    _stopped(rig, "trap '' TERM; : > up; sleep 50", 0.1)
    expect(time.monotonic() - began < 45, "a launch was waited for to the end")
