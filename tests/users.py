"""Runs Python or `mea` as an ordinary user: a made-up one when the tests run as root, and the current one otherwise.

The interpreter may live in a folder that only root can enter. The child gets a private mount namespace in which each
such folder is replaced by an open one that holds just the way through, so no permission changes on the machine.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

IS_ROOT = os.getuid() == 0
UID = 4242 if IS_ROOT else os.getuid()
GID = 4243 if IS_ROOT else os.getgid()
TESTS = Path(__file__).resolve().parent


def run_python(snippet, *args, folder, cwd=None, env=None, timeout=120):
    """Run `snippet`, with `args` in `sys.argv[1:]` and the modules in tests/ on its path. Output is captured as text.

    `folder`, such as `tmp_path`, is given to the user with all that it holds. HOME is `folder / "home"`.
    """
    home = Path(folder, "home")
    home.mkdir(exist_ok=True)
    argv = [sys.executable, "-c", snippet, *map(str, args)]
    if IS_ROOT:
        subprocess.run(["chown", "-hR", f"{UID}:{GID}", folder], check=True)
        argv = [sys.executable, __file__, str(folder), *argv]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    return subprocess.run(
        argv,
        cwd=cwd or folder,
        env={**inherited, "HOME": str(home), "PYTHONPATH": str(TESTS), **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )


def run_mea(*args, folder, cwd=None, env=None, timeout=120):
    """Run the `mea` command. Its state is under HOME, unless MEA_HOME is set."""
    snippet = "import sys; from mea.runtime.cli import main; sys.argv[0] = 'mea'; sys.exit(main())"
    return run_python(snippet, *args, folder=folder, cwd=cwd, env=env, timeout=timeout)


def _become_user(folder, argv):
    from mea.sandbox import kernel
    from mea.sandbox.stage import Handles

    kernel.unshare(kernel.NEW_MOUNTS)
    kernel.stop_propagation()
    cwd, handles = os.getcwd(), Handles()
    needed = [Path(path).resolve() for path in (folder, TESTS, sys.prefix, sys.base_prefix, sys.executable)]
    ways = sorted({way for path in needed for way in (path, *path.parents)})
    closed = [way for way in ways if not way.stat().st_mode & 0o001 and way.stat().st_uid != UID]
    for parent in closed:
        children = {str(way): handles.open(str(way)) for way in ways if way.parent == parent}
        kernel.mount("tmpfs", str(parent), 0, "mode=755")
        for path, handle in children.items():
            kernel.bind(handle, handles.made(path), 0)
    entries = {"/etc/passwd": f"tester:x:{UID}:{GID}::{os.environ['HOME']}:/bin/sh", "/etc/group": f"tester:x:{GID}:"}
    # Writable by no one but root, and gone with the namespace.
    with tempfile.TemporaryDirectory() as scratch:
        kernel.mount("tmpfs", scratch, 0)
        for path, entry in entries.items():
            copy = Path(scratch, Path(path).name)
            copy.write_text(f"{Path(path).read_text()}{entry}\n", errors="surrogateescape")
            copy.chmod(0o644)
            kernel.bind(handles.open(str(copy)), handles.open(os.path.realpath(path)), kernel.READ_ONLY)
        kernel.detach(scratch)
    os.setgroups([])
    os.setgid(GID)
    os.setuid(UID)
    os.chdir(cwd)
    os.execv(argv[0], argv)


if __name__ == "__main__":
    _become_user(sys.argv[1], sys.argv[2:])
