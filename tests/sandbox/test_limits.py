import os
import signal
import subprocess
import sys

import users
from mea.sandbox import watchdog
from mea.sandbox.limits import GIB, DiskWatch, machine, resolve
from mea.sandbox.protocol import Bind, Limits
from waiting import until

WATCHED = """
import os, pathlib, sys
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Bind, Launch, Limits
sandbox = open_sandbox("bwrap", pathlib.Path("state"), "/no/project")
os.mkdir("work")
for script in sys.argv[1:]:
    limits = Limits(memory=100 << 20, disk=8 << 20)
    launch = Launch(("sh", "-c", script), "/tmp/w", (Bind("work", "/tmp/w", True),), 30, limits=limits)
    print(sandbox.run(launch).ending)
"""


def test_defaults_leave_room_for_others_and_for_real_work(tmp_path):
    found, (memory, processes), disk = resolve(Limits(), tmp_path), machine(), os.statvfs(tmp_path)
    assert memory / 2 < found.memory < memory
    assert found.processes <= processes / 4
    assert 0.5 < found.disk / (disk.f_bavail * disk.f_frsize) < 0.9
    assert found.output > 2 * GIB
    assert resolve(given := Limits(1, 2, 3, 4, 0.5), tmp_path) == given


def test_a_large_limit_notices_a_filling_disk_without_a_first_walk(tmp_path, monkeypatch):
    free = [100 * GIB]
    monkeypatch.setattr("mea.sandbox.limits._free", lambda _: free[0])
    monkeypatch.setattr("mea.sandbox.limits._size", lambda found: found.st_size)
    watch = DiskWatch([Bind(str(tmp_path), "/w", True)], 10 * GIB)
    free[0] -= 20 * GIB
    assert not watch.exceeded(), "another process's bytes were counted"
    with open(tmp_path / "file", "wb") as file:
        file.truncate(11 * GIB)
    free[0] -= 11 * GIB
    assert watch.exceeded(final=True)


def test_memory_that_passes_to_the_last_of_its_sharers_is_counted_once(monkeypatch):
    """Each process ends just after it was read, so the next has a larger share."""
    script = "import os; data = b'x' * (50 << 20); os.fork(); os.fork(); os.write(1, b'%d\\n' % os.getpid()); input()"
    read = watchdog._sizes

    def read_and_end(path):
        found = read(path)
        if path.endswith("smaps_rollup") and len(living) > 1 and (pid := int(path.split("/")[2])) in living:
            living.remove(pid)
            os.kill(pid, signal.SIGKILL)
            until(lambda: read(f"/proc/{living[0]}/smaps_rollup")[0] >= (50 << 20) // len(living))
        return found

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as family:
        living = [int(family.stdout.readline()) for _ in range(4)]
        monkeypatch.setattr(watchdog, "_sizes", read_and_end)
        found = watchdog.Watchdog(-1, (), 90 << 20)._memory([f"/proc/{pid}" for pid in living], 0)
        os.kill(living[0], signal.SIGKILL)
    assert 45 << 20 < found < 90 << 20


def test_an_ordinary_user_is_held_to_the_limits(tmp_path):
    hold = "python3 -c 'import os, time; {}; time.sleep({})'".format
    in_memory = 'import ctypes; f = ctypes.CDLL(None).memfd_create(b"x", 0)'
    cases = {
        hold(f"{in_memory}; [os.write(f, bytes(1 << 20)) for _ in range(200)]", 20): "memory",
        hold('data = b"x" * (50 << 20); os.fork(); os.fork()', 0.6): "exited",
        "mkdir shut; exec 3> shut/file; chmod 0 shut; head -c 200000000 /dev/zero >&3; sleep 20": "disk",
    }
    done = users.run_python(WATCHED, *cases, folder=tmp_path)
    (tmp_path / "work/shut").chmod(0o700)
    assert done.stdout.split() == list(cases.values()), done.stderr
