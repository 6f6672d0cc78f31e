import contextlib
import hashlib
import os
import shutil
import subprocess

import pytest

from mea.sandbox import remedies
from mea.sandbox.backends import open_bubblewrap, open_sandbox
from mea.sandbox.protocol import Launch, Place, SandboxError


def fake_bwrap(folder):
    folder.mkdir(parents=True)
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_an_unknown_choice(tmp_path):
    with pytest.raises(SandboxError, match="auto, bwrap"):
        open_sandbox("none", tmp_path, "/project")


def test_a_refused_bubblewrap_is_diagnosed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_bwrap(tmp_path / "tools"))
    with pytest.raises(SandboxError, match=r"(?s)does not work here.*uid map: Permission denied\n.") as caught:
        open_sandbox("auto", tmp_path / "state", str(tmp_path / "project"))
    assert "mea-tests.sock: No such file or directory" in str(caught.value)


def test_a_bwrap_in_the_project_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_bwrap(tmp_path / "project/.venv/bin"))
    with contextlib.closing(open_sandbox("auto", tmp_path / "state", str(tmp_path / "project"))) as sandbox:
        assert sandbox.run(Launch(("true",), "/", (), 60)).exit_code == 0


@pytest.mark.parametrize(
    ("settings", "container", "expected"),
    [
        ({"kernel.apparmor_restrict_unprivileged_userns": "1"}, False, "apparmor_parser -r"),
        ({"user.max_user_namespaces": "0"}, False, "sysctl -w user.max_user_namespaces"),
        ({}, True, "seccomp=unconfined"),
    ],
)
def test_remedies(settings, container, expected):
    assert expected in remedies.remedy("/usr/bin/bwrap", settings, container)


def test_install_lines():
    assert remedies.install_line({"ID": "rocky", "ID_LIKE": "rhel centos"}, False) == "sudo dnf install -y bubblewrap"
    assert remedies.install_line({"ID": "debian"}, True) == "apt-get update && apt-get install -y bubblewrap"


def test_without_apt_the_install_line_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"Install it:\n  .*bubblewrap"):
        remedies.provide(tmp_path)


@pytest.mark.needs("apt-get")
@pytest.mark.parametrize("trusted", [True, False])
def test_the_package_is_unpacked_only_from_a_source_that_apt_trusts(tmp_path, monkeypatch, capsys, trusted):
    for name in ("package/DEBIAN", "package/usr/bin", "archive", "empty/partial", "state"):
        (tmp_path / name).mkdir(parents=True, mode=0o755)
    control = "Package: bubblewrap\nVersion: 99\nArchitecture: all\nMaintainer: none\nDescription: test\n"
    (tmp_path / "package/DEBIAN/control").write_text(control)
    shutil.copy(shutil.which("bwrap"), tmp_path / "package/usr/bin")
    subprocess.run(["dpkg-deb", "-b", "package", "archive/b.deb"], cwd=tmp_path, check=True)
    data = (tmp_path / "archive/b.deb").read_bytes()
    index = f"{control}Filename: ./b.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
    (tmp_path / "archive/Packages").write_text(index)
    (tmp_path / "sources.list").write_text(f"deb {'[trusted=yes]' * trusted} copy:{tmp_path}/archive ./\n")
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc "{tmp_path}"; Dir::State::Lists "{tmp_path}/empty"; Dir::State::status "/dev/null";'
        f'Dir::Cache "{tmp_path}/empty";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    if trusted:
        program = remedies.provide(tmp_path / "state")
        assert program in capsys.readouterr().err
        open_bubblewrap(program, Place(tmp_path / "state", str(tmp_path / "project")), staged=False).close()
    else:
        with pytest.raises(SandboxError, match="Install it"):
            remedies.provide(tmp_path / "state")
        assert not os.listdir(tmp_path / "state/tools")
