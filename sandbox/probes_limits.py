"""Probes of the limits. Every flood is bounded, so a back end that enforces nothing harms nothing."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

from .protocol import Limits, Outcome
from .rig import BROKEN, UNSAFE, Rig, expect, probe

_MIB = 1 << 20
_MEMORY, _PROCESSES, _DISK = Limits(memory=64 * _MIB), Limits(processes=32), Limits(disk=8 * _MIB)
_HOG = "dd if=/dev/zero of=/dev/null bs=200M count=100; exit 0"
_FLOOD = "( n=0; while [ $n -lt 100 ]; do sleep 10 & n=$((n + 1)); done; wait ); sleep 10"
_FILL = "head -c 32000000 /dev/zero"


def _ends(rig: Rig, script: str, limits: Limits) -> Outcome:
    """`script` is ended for the one limit that `limits` sets."""
    name = next(name for name in ("memory", "processes", "disk", "output") if getattr(limits, name))
    outcome = rig.launch(script, limits=limits)
    found = (outcome.ending, outcome.exit_code, outcome.limit)
    expect(found == (name, None, getattr(limits, name)), f"`{script}` gave {found}: {outcome.output[-300:]}")
    return outcome


@probe(UNSAFE)
def memory_limit(rig: Rig) -> None:
    """A hog ends for memory even if its command exits 0, and files in private folders count."""
    _ends(rig, _HOG, _MEMORY)
    _ends(rig, "head -c 200000000 /dev/zero > /tmp/file; sleep 10", _MEMORY)
    outcome = rig.launch("dd if=/dev/zero of=/dev/null bs=8M count=1 && head -c 99000000 /dev/zero > f", limits=_MEMORY)
    expect(outcome.exit_code == 0, f"a modest command that writes a large file was ended: {outcome}")


@probe(UNSAFE)
def process_limit(rig: Rig) -> None:
    """A flood of processes is ended, and many short ones in a row are not."""
    _ends(rig, _FLOOD, _PROCESSES)
    outcome = rig.launch("n=0; while [ $n -lt 64 ]; do (:); n=$((n + 1)); done", limits=_PROCESSES)
    expect(outcome.exit_code == 0, outcome)


@probe(UNSAFE)
def disk_limit(rig: Rig) -> None:
    """Bytes added count, however they are added and however fast. What was there before does not."""
    _ends(rig, f"{_FILL} > running; sleep 10", _DISK)
    _ends(rig, "head -c 9000000 /dev/zero > quick", _DISK)
    _ends(rig, f"fallocate -l 64M reserved || {_FILL} > reserved", _DISK)
    _ends(rig, "n=0; while [ $n -lt 400 ]; do echo > small$n; n=$((n + 1)); done", Limits(disk=_MIB))
    _ends(rig, f"exec 3> gone; rm gone; {_FILL} >&3; sleep 10", _DISK)
    expect((outcome := rig.launch("echo more >> running; mv quick moved", limits=_DISK)).exit_code == 0, outcome)


@probe(UNSAFE)
def output_limit(rig: Rig) -> None:
    """Printing past the limit ends a launch, kept or not."""
    _ends(rig, f"{_FILL}; sleep 10", Limits(output=_MIB))
    _ends(rig, "echo 0123456789", Limits(output=10))
    reader, writer = os.pipe()
    with ThreadPoolExecutor(1) as pool, open(reader, "rb") as pipe:
        pool.submit(pipe.read)
        try:
            outcome = rig.launch(f"{_FILL}; sleep 10", limits=Limits(output=_MIB), stdout=writer)
        finally:
            os.close(writer)
    expect(outcome.ending == "output", outcome)


@probe(BROKEN)
def cpu_limit(rig: Rig) -> None:
    """Busy processes get no more than their processors."""
    began = time.monotonic()
    outcome = rig.launch("for n in 1 2 3; do while :; do :; done & done; sleep 0.5", limits=Limits(cpus=1))
    spent = time.monotonic() - began
    expect(outcome.exit_code == 0 and (outcome.cpu_seconds or 0) < spent + 0.2, f"{outcome} in {spent:.2f} s")


@probe(BROKEN)
def measures(rig: Rig) -> None:
    """CPU time and peak memory are reported."""
    outcome = rig.launch("dd if=/dev/zero of=/dev/null bs=50M count=20; dd if=/dev/zero bs=50M count=1 | sleep 0.3")
    expect(0.005 < (outcome.cpu_seconds or 0) < 30 and 45 * _MIB < (outcome.peak_memory or 0) < 200 * _MIB, outcome)


@probe(UNSAFE)
def floods_fail_alone(rig: Rig) -> None:
    """A hog, a flood of processes and a disk filler each end for their own reason, while a sibling finishes."""
    (tree := rig.state / "sibling").mkdir()
    sibling = Rig(rig.sandbox, rig.state, rig.project, tree)
    with ThreadPoolExecutor(4) as pool:
        calm = pool.submit(sibling.launch, "touch up; until [ -e go ]; do sleep 0.02; done; echo fine", limits=_DISK)
        with contextlib.ExitStack() as stack:
            stack.callback((tree / "go").touch)
            sibling.wait_for("up", calm)
            floods = [(_HOG, _MEMORY), (_FLOOD, _PROCESSES), (f"{_FILL} > file; sleep 10", _DISK)]
            for ended in [pool.submit(_ends, rig, *flood) for flood in floods]:
                ended.result()
        expect(calm.result() == Outcome("exited", 0, b"fine\n"), calm.result())
