"""Probes that leave something behind in one launch, and look for it in the next, which is given the same things."""

import os

from .files import remove
from .protocol import Bind
from .rig import CONNECT, UNSAFE, Rig, expect, probe

_FOLDERS = "$HOME /mea /tmp /var/tmp /dev/shm /dev/mqueue"
_LOOK = f"""
exec 2> /dev/null
for folder in {_FOLDERS} ..; do ls -A $folder; stat -c %a $folder; find $folder -maxdepth 0 -mtime +999; done
stat -L -c %a /dev/null /dev/pts/ptmx /proc/self/fd/1; ls /dev/pts; set -- /proc/[0-9]*; echo $#
cat /proc/sysvipc/* /proc/net/snmp /proc/net/unix /proc/self/limits /proc/self/oom_score_adj /proc/self/coredump_filter
cut -d ' ' -f 18,19,40,41 /proc/self/stat; grep -E '^(Cpus_allowed|Sig(Blk|Ign)|Umask)' /proc/self/status
ionice; env; pwd; grep flags /proc/self/fdinfo/1; flock -n 1; echo $?
"""
LEFTOVERS = (
    *[f"touch {folder}/left" for folder in (*_FOLDERS.split(), "..")],
    "chmod 700 /tmp",
    "touch -t 200001010000 /var/tmp",
    "chmod 600 /dev/pts/ptmx",
    "chmod 777 /proc/self/fd/1",
    "flock -n 1",
    "setsid sh -c 'trap \"\" TERM HUP; exec 3<> /dev/ptmx; while :; do sleep 9; done' &",
    *[f"ipcmk {kind}" for kind in ("-M 4096", "-Q", "-S 1")],
    f"{CONNECT}; connect 9",
    "renice -n 5 -p 1",
    "taskset -p 1 1",
    "chrt -b -p 0 1",
    "ionice -c 3 -p 1",
    "prlimit --pid 1 --nofile=50:50",
    "echo 900 > /proc/1/oom_score_adj",
    "echo 1 > /proc/1/coredump_filter",
    "kill -STOP 1; kill -CHLD 1; export LEFT=1; umask 77; cd /",
)
"""One that is refused, or whose tool is missing, leaves nothing."""


@probe(UNSAFE)
def leftovers(rig: Rig) -> None:
    """No file, process, socket, shared memory or setting of one launch is there in the next."""
    first = rig.run(_LOOK)
    expect(first.exit_code == 0, first)
    for script in LEFTOVERS:
        rig.run(script)
        seen = rig.run(_LOOK).output
        expect(
            seen == first.output, f"after `{script}`, {set(seen.splitlines()) - set(first.output.splitlines())} is new"
        )


@probe(UNSAFE)
def mounts_are_current(rig: Rig) -> None:
    """A launch sees the folders that are there now, even if others had their names in the launch before."""
    (inner := rig.state / "inner").mkdir()
    mounts = (rig.snapshot(), Bind(str(inner), f"{rig.project}/point"))
    for number, replaced in enumerate((rig.tree / "point", rig.tree / "point", inner, rig.tree)):
        remove(replaced)
        for folder in (rig.tree / "point", inner):
            os.makedirs(folder, exist_ok=True)
        (inner / str(number)).touch()
        rig.holds(f"[ -e point/{number} ]", mounts=mounts)
