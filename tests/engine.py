"""A real Docker engine of the tests' own. Nothing here reaches a default socket or a public registry."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

IMAGE = "mea-test-busybox"
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
NO_NETWORK = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]


@dataclass
class Engine:
    host: str
    pid: int | None = None

    def __post_init__(self):
        import docker

        self.api = docker.APIClient(self.host, version="auto")

    def containers(self, state):
        """Those of one state folder, running or not."""
        return self.api.containers(all=True, filters={"label": f"mea.state={state}"})

    def volumes(self, state):
        return self.api.volumes({"label": f"mea.state={state}"})["Volumes"] or []


def missing():
    """Why no engine can be started here."""
    if os.getuid() != 0:
        return "starting a Docker engine takes root"
    absent = [name for name in ("dockerd", "busybox") if not shutil.which(name, path=PATH)]
    return f"needs {' and '.join(absent)} (Debian's docker.io and busybox-static)" if absent else None


def busybox(without=(), **files):
    """A root file system, as a tar archive."""
    program = shutil.which("busybox", path=PATH)
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add("/usr/bin", "bin", recursive=False)
        archive.add(os.path.realpath(program), "bin/busybox")
        for name in sorted(set(applets) - {"busybox", *without}):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def private_folder():
    """With a short path, since sockets go in it."""
    folder = Path(tempfile.mkdtemp(prefix="mea-engine-", dir="/tmp"))
    folder.chmod(0o711)
    return folder


@contextlib.contextmanager
def started(*options, wrapper=(), folder=None):
    """An engine that has IMAGE. `wrapper` is a command that starts it, such as `unshare`."""
    import docker

    if reason := missing():
        pytest.skip(reason)
    folder = folder or private_folder()
    host = f"unix://{folder}/socket"
    # Debian's runsc takes every network namespace of a recent kernel for the host's, so it is told to look at none.
    runtimes = {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}}
    (folder / "daemon.json").write_text(json.dumps({"runtimes": runtimes}))
    places = {"data-root": "data", "exec-root": "run", "pidfile": "pid", "config-file": "daemon.json"}
    argv = ["dockerd", f"--host={host}", *[f"--{key}={folder}/{name}" for key, name in places.items()], *NO_NETWORK]
    env = {"PATH": PATH, "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    with (folder / "log").open("w") as log:
        daemon = subprocess.Popen([*wrapper, *argv, *options], stdout=log, stderr=log, env=env, cwd=folder)
    try:
        while True:
            assert daemon.poll() is None, (folder / "log").read_text()[-3000:]
            with contextlib.suppress(docker.errors.DockerException):
                running = Engine(host, daemon.pid)
                break
            time.sleep(0.05)
        running.api.import_image_from_data(busybox(), IMAGE)
        yield running
    finally:
        daemon.terminate()
        daemon.wait(60)
        for point in (folder / "run/netns/default", folder / "data"):
            subprocess.run(["umount", point], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def session_engine():
    """MEA_TEST_DOCKER names an engine that was started for the tests, to save starting one."""
    if host := os.environ.get("MEA_TEST_DOCKER"):
        running = Engine(host)
        if not running.api.images(IMAGE):
            running.api.import_image_from_data(busybox(), IMAGE)
        yield running
    else:
        with started() as running:
            yield running


@pytest.fixture
def engine(session_engine, monkeypatch):
    """The engine, with this test's environment pointing at it."""
    monkeypatch.setenv("DOCKER_HOST", session_engine.host)
    return session_engine


@pytest.fixture(scope="session", autouse=True)
def no_default_engine():
    """`auto` falls back to Docker, and must not find the machine's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", "unix:///nonexistent/mea-tests.sock")
        yield
