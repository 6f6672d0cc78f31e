import contextlib
import glob
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import users
from mea.sandbox.backends import open_bubblewrap, open_sandbox
from mea.sandbox.conformance import processes_with
from mea.sandbox.protocol import Bind, Launch, Overlay, Place, SandboxError
from waiting import until

OPEN = """
import os, pathlib, resource, sys, threading
from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Bind, Launch
def opened():
    return open_sandbox("auto", pathlib.Path("state"), os.path.abspath("project"))
"""


@pytest.fixture
def sandbox(tmp_path):
    with ThreadPoolExecutor(1) as pool:  # The thread that opened it ends.
        opened = pool.submit(open_sandbox, "auto", tmp_path / "state", str(tmp_path / "project")).result()
    with contextlib.closing(opened):
        yield opened


def shell(script, *mounts, **env):
    return Launch(("sh", "-c", script), "/", mounts, 60, env)


def test_two_gigabytes_of_output_take_little_memory(tmp_path):
    script = """
output = opened().run(Launch(("sh", "-c", "echo a; head -c 2G /dev/zero; echo z"), "/", (), 100)).output
assert output[:2] + output[-2:] == b"a\\nz\\n" and b"bytes left out" in output
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    done = users.run_python(OPEN + script, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 100_000


def test_256_at_once_from_a_low_limit_on_open_files(tmp_path):
    script = """
import fcntl, time
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sandbox, codes = opened(), []
os.mkdir("meet")
fcntl.flock(gate := open("meet/gate", "w"), fcntl.LOCK_EX)
def one(n):
    argv = ("sh", "-c", f": > {n}; flock -s gate true")
    codes.append(sandbox.run(Launch(argv, "/meet", (Bind("meet", "/meet", True),), 100)).exit_code)
threads = [threading.Thread(target=one, args=(n,)) for n in range(256)]
for thread in threads:
    thread.start()
while len(os.listdir("meet")) <= 256 and all(thread.is_alive() for thread in threads):
    time.sleep(0.02)
gate.close()
for thread in threads:
    thread.join()
print(codes.count(0))
"""
    done = users.run_python(OPEN + script, folder=tmp_path)
    assert done.stdout == "256\n", done.stderr


def test_killing_the_driver_leaves_no_process(tmp_path):
    script = """
sandbox = opened()
def again(script):
    while True:
        sandbox.run(Launch(("sh", "-c", script, os.environ["MARK"]), "/", (), 100))
for script in ("setsid sleep 999 & sleep 999; :", ":", ":"):
    threading.Thread(target=again, args=(script,)).start()
"""
    mark = uuid.uuid4().hex
    with subprocess.Popen(
        [sys.executable, "-c", OPEN + script], cwd=tmp_path, env=os.environ | {"MARK": mark}
    ) as driver:
        try:
            until(lambda: len(processes_with(mark)) >= 3)
            family = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not processes_with(mark) and not any(map(alive, family)))


def test_a_killed_launcher_is_a_fault_and_is_replaced(sandbox):
    mark = uuid.uuid4().hex
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, shell(f"sleep 999; : {mark}"))
        until(lambda: len(processes_with(mark)) >= 3)
        sandbox._launcher.process.send_signal(signal.SIGKILL)
        with pytest.raises(SandboxError, match="has ended"):
            running.result()
    until(lambda: not processes_with(mark))
    assert sandbox.run(shell("exit 4")).exit_code == 4


def test_a_launcher_that_no_longer_listens_is_replaced_before_it_has_exited(tmp_path, monkeypatch):
    with contextlib.closing(open_sandbox("bwrap", tmp_path / "state", str(tmp_path / "project"))) as sandbox:
        launcher = sandbox._launcher
        launcher.idle.pop().close()
        launcher.control.shutdown(socket.SHUT_WR)
        monkeypatch.setattr(launcher.process, "poll", lambda: None)
        assert sandbox.run(shell("exit 4")).exit_code == 4


def test_closing_cancels_and_variables_stay_off_the_host(sandbox):
    mark, secret = uuid.uuid4().hex, uuid.uuid4().hex
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run, shell(f"sleep 999; : {mark}", SECRET=secret))
        try:
            until(lambda: len(processes_with(mark)) >= 3)
            assert not processes_with(secret)
            assert os.getsid(sandbox._launcher.process.pid) != os.getsid(0)
        finally:
            sandbox.close()
        assert running.result().ending == "cancelled"
    assert not processes_with(mark)
    with pytest.raises(SandboxError, match="closed"):
        sandbox.run(shell("true"))


@pytest.mark.parametrize("plain", [False, True])
def test_closing_at_any_point_of_a_launch_cancels_it_and_leaves_no_process(sandbox, tmp_path, plain):
    mark, endings = uuid.uuid4().hex, set()
    for step in range(30):
        closed = open_bubblewrap(
            sandbox.program, Place(tmp_path, str(tmp_path / "p")), staged=sandbox.staged and not plain
        )
        with ThreadPoolExecutor(4) as pool:
            launches = [pool.submit(closed.run, shell(f"sleep 999; : {mark}")) for _ in range(4)]
            time.sleep(step**2 / 20000)
            closed.close()
            assert not processes_with(mark)
        endings |= {str(launch.exception() or launch.result().ending) for launch in launches}
    assert endings - {"The sandbox is closed."} == {"cancelled"}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("folder", ["/tmp/repository", "/repository"])
def test_many_settings_files_all_show(sandbox, tmp_path, plain, folder):
    settings = {f"{folder}/{n}": b"\xff\0%d\n" % n for n in range(60)}
    place = Place(tmp_path, f"{folder}/project", settings)
    with contextlib.closing(open_bubblewrap(sandbox.program, place, staged=sandbox.staged and not plain)) as opened:
        assert opened.run(Launch(("cat", *settings), "/", (), 60)).output == b"".join(settings.values())


def test_ld_preload_reaches_only_the_command(sandbox):
    assert sandbox.run(shell(":", LD_PRELOAD="/missing.so")).output.count(b"/missing.so") == 1


def test_no_descriptor_leaks_on_success_or_failure(sandbox, tmp_path):
    def batch():
        for _ in range(10):
            assert sandbox.run(shell(":")).exit_code == 0
            with pytest.raises(SandboxError):
                sandbox.run(shell(":", Bind(str(tmp_path / "missing"), "/tmp/x")))
        assert sandbox.run(shell(":")).exit_code == 0

    def count():
        launcher = psutil.Process(sandbox._launcher.process.pid)
        return sum(process.num_fds() for process in (psutil.Process(), launcher, *launcher.children()))

    batch()
    before = count()
    batch()
    until(lambda: count() <= before)  # A lane that has failed is closed by its own thread.


def test_a_mount_point_of_one_launch_is_not_in_the_next(sandbox, tmp_path):
    (tmp_path / "file").write_text("hi")
    assert sandbox.run(shell("cat /a/b:c; ! [ -w /a ]", Bind(str(tmp_path / "file"), "/a/b:c"))).exit_code == 0
    assert sandbox.run(shell("[ -e /a ]")).exit_code == 1


@pytest.mark.parametrize("use", ["udp/127.0.0.1/9", "tcp/::1/9", "udp/::1/9"])
def test_a_network_serves_again_only_if_nobody_used_it(sandbox, use):
    if not sandbox.staged:
        pytest.skip("only bubblewrap may make namespaces here, so each launch has a new network")

    def network(script=":", **options):
        launch = Launch(("bash", "-c", f"readlink /proc/self/ns/net; {script}"), "/", (), 60, **options)
        name = sandbox.run(launch).output.split()[0].decode()
        # The kernel gives the name of a namespace that is gone to the next one.
        for thread in glob.glob(f"/proc/{psutil.Process(sandbox._launcher.process.pid).children()[0].pid}/task/*"):
            held.callback(os.close, os.open(f"{thread}/ns/net", os.O_RDONLY))
        return name

    with contextlib.ExitStack() as held:
        first = network()
        assert first != os.readlink("/proc/self/ns/net")
        assert network(alone=True) != first
        assert network(f"echo > /dev/{use}") == first
        assert network() != first or (":" in use and not os.path.exists("/proc/net/snmp6"))


def test_many_layers_and_a_work_folder_left_empty(sandbox, tmp_path):
    if "overlay" not in sandbox.features:
        pytest.skip("no overlay here")
    state = tmp_path / "state"
    layers = [state / f"{n}{'x' * 200}" for n in range(100)]
    for folder in (*layers, state / "upper", state / "work"):
        folder.mkdir()
    for layer in layers:
        (layer / layer.name).touch()
    overlay = Overlay(tuple(map(str, layers)), "/tmp/o", str(state))
    assert sandbox.run(shell("ls /tmp/o | wc -l; rm /tmp/o/1*", overlay)).output == b"100\n"
    assert not os.listdir(state / "work")


def test_terminals_and_a_file_that_cannot_run(sandbox):
    python = ("python3", "-c", "import os, multiprocessing as m; m.Lock(); os.openpty()")
    assert sandbox.run(Launch(python, "/", (), 60)).exit_code == 0
    assert sandbox.run(Launch(("/etc/passwd",), "/", (), 60)).exit_code == 126


def test_where_namespaces_are_refused_the_remedy_is_given_and_nothing_runs(tmp_path):
    """The limit is that of a user namespace made for this test, and the capabilities to lift it are then dropped."""
    script = (
        "import sys\ntry:\n    opened()\nexcept Exception as error:\n    sys.exit(f'{type(error).__name__}: {error}')"
    )
    refuse = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -all "$@"'
    argv = ["unshare", "-Ur", "sh", "-c", refuse, "sh", sys.executable, "-c", OPEN.replace("auto", "bwrap") + script]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.startswith("SandboxError: "), done.stderr
    assert "runs nothing outside a sandbox" in done.stderr
    assert "sysctl -w user.max_user_namespaces" in done.stderr


def test_a_socket_of_the_hosts_cannot_be_connected_to(sandbox):
    script = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1].replace('@', '\\0'))"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in (f"{folder}/socket", f"@{uuid.uuid4().hex}"):
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(name.replace("@", "\0"))
                server.listen()
                subprocess.run([sys.executable, "-c", script, name], check=True)
                output = sandbox.run(Launch(("python3", "-c", script, name), "/", (), 60)).output
                assert b"FileNotFoundError" in output or b"ConnectionRefusedError" in output
