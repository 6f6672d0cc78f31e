"""A project folder for a test to fill, run plans on, and read back."""

import os
import stat
import subprocess
from pathlib import Path

GIT_ENV = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_SYSTEM": "/dev/null",
    **{f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}


def contract(name, run, writes=(), checks="true", **more):
    return {"id": name, "run": run, "writes": writes, "checks": checks, **more}


def statuses(report):
    return {contract.id: contract.status for contract in report.contracts}


def on_disk(root, skip=(".git",)):
    """Every path with its bytes and mode, a link's target, or None for a folder."""
    found = {}
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in skip]
        for name in [*folders, *(name for name in names if name not in skip)]:
            path = Path(parent, name)
            mode = path.lstat().st_mode
            content = None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                content = (path.read_bytes(), stat.S_IMODE(mode))
            found[str(path.relative_to(root))] = content
    return found


class Folder:
    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    def write(self, files):
        for name, content in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def read(self, name):
        return (self / name).read_text()

    def git(self, *arguments, check=True):
        command = ["git", "-c", "protocol.file.allow=always", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.path, env=os.environ | GIT_ENV, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def commit(self, files=None, *init):
        self.write(files or {})
        if not (self / ".git").exists():
            self.git("init", "-q", "-b", "main", *init)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "commit")
        return self

    def run(self, *contracts, guards=(), protect=(), plan=None, **settings):
        from mea.runtime import run

        whole = {"contract": list(contracts), "guards": guards, "protect": protect, **(plan or {})}
        return run(whole, self.path, **{"jobs": 2, **settings})


def when(event_type, action, contract=None):
    """An observer that acts once, at the first durable event of a type."""
    done = []

    def observer(_state, lines):
        for line in lines:
            about = getattr(line.event, "contract", None)
            if not done and type(line.event).__name__ == event_type and contract in (None, about):
                done.append(True)
                action()

    return observer


class Signal:
    """A file that a sandboxed command waits for, so that a test decides what happens first."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.mounts = [str(self.folder)]
        self.wait = f"until [ -e '{self.folder}/go' ]; do sleep 0.01; done"

    def give(self):
        (self.folder / "go").touch()
