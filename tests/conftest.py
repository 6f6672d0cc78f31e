import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from mea.sandbox.files import remove
from mea.sandbox.protocol import SandboxError
from mea.sandbox.remedies import provide
from projects import Folder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): is skipped unless they are all on PATH")
    provide_bubblewrap(config)


def pytest_collection_modifyitems(items):
    for item in items:
        programs = [name for mark in item.iter_markers("needs") for name in mark.args]
        if absent := [name for name in programs if not shutil.which(name)]:
            item.add_marker(pytest.mark.skip(reason=f"needs {' and '.join(absent)} on PATH"))


def provide_bubblewrap(config):
    """Where bubblewrap is missing, mea would unpack it anew for each test's state folder, and some have no network."""
    if not shutil.which("bwrap"):
        folder = Path(tempfile.mkdtemp(prefix="mea-tools-"))
        config.add_cleanup(lambda: remove(folder))
        try:
            program = Path(provide(folder))
        except SandboxError as error:
            raise pytest.UsageError(str(error)) from None
        for path in (folder, program.parent):
            path.chmod(0o755)
        os.environ["PATH"] += f"{os.pathsep}{program.parent}"


@pytest.fixture(scope="session", autouse=True)
def nothing_left(request, tmp_path_factory):
    """pytest would keep nearly a gigabyte for each of the last three sessions. It is of use only after a failure."""
    yield
    if not (request.session.testsfailed or request.config.option.basetemp):
        remove(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def mea_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MEA_HOME", str(home))
    monkeypatch.delenv("MEA_SNAPSHOTS", raising=False)
    yield home
    remove(home)


@pytest.fixture(params=["overlay", "copy"])
def snapshots(request, monkeypatch, default_sandbox):
    """Runs a test on each kind of snapshot."""
    if request.param == "overlay" and "overlay" not in default_sandbox.features:
        pytest.skip("this user can't mount overlays in the temporary folder")
    monkeypatch.setenv("MEA_SNAPSHOTS", request.param)
    return request.param


@pytest.fixture(scope="session")
def default_sandbox(tmp_path_factory):
    """Closed: it only tells what this machine allows."""
    from mea.sandbox.backends import open_sandbox

    sandbox = open_sandbox("bwrap", tmp_path_factory.mktemp("probe"), str(tmp_path_factory.mktemp("project")))
    sandbox.close()
    return sandbox


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the launches' clock on by some seconds, so that no short timeout has to outlast their work."""
    skipped = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped), thread_time=time.thread_time)
    monkeypatch.setattr("mea.sandbox.conversation.time", clock)
    return skipped.append


@pytest.fixture
def project(tmp_path):
    return Folder(tmp_path / "project")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Unpacks a published source package."""
    downloads = tmp_path_factory.mktemp("downloads")

    def unpack(name, version, into):
        if not (archive := downloads / f"{name}-{version}.tar.gz").exists():
            download = ["download", "-q", "--no-deps", "--no-binary", name, "-d", downloads, f"{name}=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        into.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", into, "--strip-components=1", "--no-same-owner"], check=True)
        return Folder(into)

    return unpack


def pytest_sessionfinish(session):
    """CI provides for every test, so a skip there is a test that silently stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("MEA_TEST_NO_SKIPS") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
