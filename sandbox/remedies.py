"""What to do on a machine where bubblewrap is missing or refused."""

import contextlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .protocol import SandboxError

_INSTALL = {
    "debian": "apt-get update && {sudo}apt-get install -y bubblewrap",
    "fedora": "dnf install -y bubblewrap",
    "rhel": "dnf install -y bubblewrap",
    "suse": "zypper install -y bubblewrap",
    "arch": "pacman -S bubblewrap",
    "alpine": "apk add bubblewrap",
    "gentoo": "emerge sys-apps/bubblewrap",
    "void": "xbps-install bubblewrap",
    "nixos": "nix-env -iA nixos.bubblewrap",
}
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 15000}


def install_line(release: Mapping[str, str], root: bool) -> str:
    """The command that installs bubblewrap on the distribution that `release`, from os-release, describes."""
    sudo = "" if root else "sudo "
    for name in f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split():
        if name in _INSTALL:
            return sudo + _INSTALL[name].format(sudo=sudo)
    return "(your package manager's install command) bubblewrap"


def _install_line() -> str:
    release = {}
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
    return install_line(release, os.getuid() == 0)


def provide(state: Path) -> str:
    """The distribution's own bubblewrap, unpacked in the state folder. apt checks its signature, and needs no root."""
    program = state.absolute() / "tools/bwrap"
    if not program.exists():
        try:
            program.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=program.parent) as folder:
                _unpack(Path(folder)).replace(program)
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxError(
                f"mea runs every command in a sandbox, and bubblewrap is missing. Install it:\n  {_install_line()}"
            ) from error
        print(f"mea: unpacked it as {program}. An installed one is preferred: {_install_line()}", file=sys.stderr)
    return str(program)


def _unpack(folder: Path) -> Path:
    def call(*argv: str | Path) -> None:
        subprocess.run(argv, cwd=folder, check=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)

    call("apt-get", "--version")
    print("mea: bubblewrap is not installed; fetching this distribution's package with apt.", file=sys.stderr)
    apt = ["apt-get", "-o", "APT::Get::AllowUnauthenticated=false", "-o", "Acquire::Retries=0"]
    try:
        call(*apt, "download", "bubblewrap")
    except subprocess.CalledProcessError:
        # A fresh machine has no package lists, or stale ones. Private ones leave the system's as they are.
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "hookless.conf").write_text(
            "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))
        )
        apt += ["-c", "hookless.conf", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        with contextlib.suppress(subprocess.CalledProcessError):  # One broken source need not matter.
            call(*apt, "update")
        call(*apt, "download", "bubblewrap")
    call("dpkg-deb", "-x", *folder.glob("*.deb"), "package")
    call(program := folder / "package/usr/bin/bwrap", "--version")
    return program


def refused(program: str, fault: str) -> str:
    settings = {}
    for name in (_APPARMOR, *_SWITCHES):
        with contextlib.suppress(OSError):
            settings[name] = Path("/proc/sys", name.replace(".", "/")).read_text().strip()
    container = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")))
    advice = remedy(os.path.realpath(program), settings, container)
    return f"bubblewrap ({program}) does not work here, and mea runs nothing outside a sandbox.\n{fault}\n{advice}"


def remedy(program: str, settings: Mapping[str, str], container: bool) -> str:
    for name, value in _SWITCHES.items():
        if settings.get(name) == "0":
            return f"User namespaces are switched off. Switch them on:\n  sudo sysctl -w {name}={value}"
    if container:
        return (
            "This is a container, and by default those forbid the namespaces that a sandbox needs. Start it with:\n"
            "  --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined"
        )
    if settings.get(_APPARMOR) == "1":
        if not program.startswith("/usr/"):
            # A profile for a file that the user can replace would lift the restriction for any program.
            return f"AppArmor restricts user namespaces. Install bubblewrap, and run mea again:\n  {_install_line()}"
        profile = f'abi <abi/4.0>, profile mea-bwrap "{program}" flags=(unconfined) {{ userns, }}'
        return (
            "AppArmor restricts user namespaces. Allow them for bubblewrap:\n"
            f"  echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/mea-bwrap"
            " && sudo apparmor_parser -r /etc/apparmor.d/mea-bwrap"
        )
    return (
        "mea needs bubblewrap 0.6 or later, and a kernel that lets this user run `unshare --user --map-root-user true`."
    )
