"""Builds a sandbox's file system from a list of steps, inside the launcher.

A step is `(kind, target, detail)`:

    ro, rw, device   the host path `detail`, read-only, writable, or as a usable device
    copy             the small host file `detail`, which saves a mount
    data             a file that holds the text `detail`
    link             a symbolic link to `detail`
    folder           an empty folder
    private          a new, writable file system in memory, of `detail` bytes
    alias            the new folder `detail` of a private file system, which is cheaper than another one
    hide             an empty, read-only folder over what was there
    terminals        a new set of pseudo-terminals
    overlay          `detail` is the scratch folder (or nothing) and the layers, joined by NUL

`build` mounts them itself, through handles that no symbolic link can redirect. `as_arguments` has bubblewrap do it.
"""

import errno
import os
import stat
import time

from . import kernel
from .kernel import NO_DEVICES, NO_SUID, READ_ONLY

Step = tuple[str, str, str]

STAGE = "/sys"
"""Where the root is assembled, in the launcher's own namespace: a folder that is always there and holds no source."""

_PATIENCE = 30
_SAFE = NO_SUID | NO_DEVICES
_BINDS = {"ro": _SAFE | READ_ONLY, "rw": _SAFE, "device": NO_SUID | READ_ONLY}
_FILE_SYSTEMS = {
    "private": ("tmpfs", _SAFE, "mode=755,size="),
    "hide": ("tmpfs", _SAFE | READ_ONLY, "mode=755"),
    "terminals": ("devpts", NO_SUID, "newinstance,ptmxmode=0666,mode=620"),
}
_OPTIONS = {"ro": "--ro-bind", "copy": "--ro-bind", "rw": "--bind", "device": "--dev-bind", "link": "--symlink"}


class Handles(list[int]):
    """Descriptors that are closed together."""

    def __enter__(self) -> "Handles":
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self:
            os.close(handle)

    def keep(self, handle: int) -> int:
        self.append(handle)
        return handle

    def open(self, path: str) -> int:
        return self.keep(kernel.open_path(path))

    def name(self, path: str) -> str:
        """A name for `path` that is short, needs no escaping and tells the sandbox nothing about the host."""
        return f"/proc/self/fd/{self.open(path)}"

    def holding(self, data: bytes) -> int:
        handle = self.keep(kernel.memfd_create("mea"))
        os.pwrite(handle, data, 0)
        return handle

    def made(self, path: str, *, folder: bool = True) -> int:
        """A handle on `path`, which is created if it is missing."""
        try:
            return self.open(path)
        except FileNotFoundError:
            parent, name = os.path.split(path)
            if folder:
                os.mkdir(name, 0o755, dir_fd=self.made(parent))
            else:
                os.mknod(name, 0o644, dir_fd=self.made(parent))
            return self.open(path)


def build(steps: list[Step], *, new_root: bool) -> None:
    """Apply `steps` to the stage, or to a new one over it that ends up read-only."""
    if new_root:
        kernel.mount("tmpfs", STAGE, NO_SUID, "mode=755")
    for kind, target, detail in steps:
        try:
            if kind == "alias":  # Both paths are mea's own, so no link can be on them.
                os.mkdir(STAGE + detail, 0o755)
                kernel.alias(STAGE + detail, STAGE + target)
                continue
            with Handles() as handles:
                _apply(kind, STAGE + target, detail, handles)
        except OSError as error:
            reason = "a symbolic link is in the way" if error.errno == errno.ELOOP else error.strerror
            culprit = str(error.filename).removeprefix(STAGE)
            raise OSError(f"could not mount {target}: {culprit}: {reason}") from error
    if new_root:
        _seal()


def _seal() -> None:
    """Another lane's child may hold one of the new files open for writing, until it has started its program."""
    with Handles() as handles:
        root, deadline = handles.open(STAGE), time.monotonic() + _PATIENCE
        while True:
            try:
                return kernel.restrict(root, READ_ONLY, recursive=False)
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.001)


def _made_node(path: str, source: str, handles: Handles) -> bool:
    """Every mount slows every launch, so root makes the nodes of /dev instead. They end up read-only all the same."""
    folder, name = os.path.split(path)
    if folder != STAGE + "/dev" or not stat.S_ISCHR((found := os.stat(source)).st_mode):
        return False
    try:
        os.mknod(name, found.st_mode, found.st_rdev, dir_fd=(parent := handles.made(folder)))
    except PermissionError:
        return False
    os.chmod(name, stat.S_IMODE(found.st_mode), dir_fd=parent)
    return True


def _apply(kind: str, path: str, detail: str, handles: Handles) -> None:
    if kind == "device" and _made_node(path, detail, handles):
        return
    if kind in _BINDS:
        source = handles.open(detail)
        kernel.bind(source, handles.made(path, folder=stat.S_ISDIR(os.fstat(source).st_mode)), _BINDS[kind])
    elif kind in _FILE_SYSTEMS:
        name, flags, options = _FILE_SYSTEMS[kind]
        kernel.mount(name, f"/proc/self/fd/{handles.made(path)}", flags, options + detail)
    elif kind == "overlay":
        scratch, *layers = detail.split("\0")
        options = "userxattr,lowerdir=" + ":".join(map(handles.name, layers))
        if scratch:
            # Unless it is volatile, unmounting an overlay syncs the whole file system below it.
            options += (
                f",volatile,upperdir={handles.name(scratch + '/upper')},workdir={handles.name(scratch + '/work')}"
            )
        kernel.mount("overlay", f"/proc/self/fd/{handles.made(path)}", _BINDS["rw" if scratch else "ro"], options)
    elif kind == "link":
        os.symlink(detail, os.path.basename(path), dir_fd=handles.made(os.path.dirname(path)))
    elif kind == "folder":
        handles.made(path)
    else:
        with open(f"/proc/self/fd/{handles.made(path, folder=False)}", "wb") as file:
            file.write(read(detail) if kind == "copy" else os.fsencode(detail))


def read(path: str | int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def tidy(steps: list[Step]) -> None:
    """Empty the work folders of unmounted overlays. The kernel's leavings have mode 000 and forbid a second mount."""
    for kind, _, detail in steps:
        if kind == "overlay" and (scratch := detail.partition("\0")[0]):
            _remove(scratch + "/work/work")


def _remove(folder: str) -> None:
    try:
        for entry in list(os.scandir(folder)):
            (_remove if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        os.rmdir(folder)
    except OSError:
        pass  # The mount failed, or the owner of the scratch folder will meet the same fault and report it.


def as_arguments(steps: list[Step], handles: Handles, passed: list[int]) -> list[str]:
    """The same file system, made by bubblewrap. Descriptors for it are added to `passed`, at the number they get."""
    arguments = ["--dev", "/dev"]
    for kind, target, detail in steps:
        if os.path.dirname(target) == "/dev" and kind in ("device", "link", "terminals") and "nvidia" not in target:
            continue
        if kind in _OPTIONS:
            arguments += [_OPTIONS[kind], detail, target]
        elif kind == "data":
            arguments += ["--file", str(len(passed)), target]
            passed.append(handles.holding(os.fsencode(detail)))
        elif kind == "folder":
            arguments += ["--dir", target]
        elif kind in ("private", "alias"):
            arguments += ["--tmpfs", target]
        elif kind == "hide":
            arguments += ["--tmpfs", target, "--remount-ro", target]
        else:
            raise OSError(f"could not mount {target}: overlays are not available here")
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/"]
