"""For a daemon that can't see this machine's files: mounts are copied to volumes, and changes are copied back."""

import contextlib
import filecmp
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from docker import APIClient

from ..files import remove
from ..protocol import Bind, SandboxError
from .engine import remove_container, translated
from .mounts import Hide, Shown, for_docker


class Volumes:
    """The files go through a container that is never started, since a read-only mount takes none."""

    def __init__(self, api: APIClient, name: str, labels: Mapping[str, str], spool: Path) -> None:
        self._api, self._name, self._labels, self._spool = api, name, dict(labels), spool
        self._binds: list[Bind] = []

    def load(self, shown: Sequence[Shown], image: str, user: tuple[int, int]) -> list[dict[str, Any]]:
        """Returns the mounts for the launch's container."""
        self._binds = [mount for mount in shown if isinstance(mount, Bind)]
        names = [f"{self._name}-{number}" for number in range(len(self._binds))]
        with translated("copy files to the daemon"), tempfile.TemporaryFile(dir=self._spool) as data:
            points = [self._api.create_volume(name, labels=self._labels)["Mountpoint"] for name in names]
            mounts = [_volume(name, f"/mea/{number}", True) for number, name in enumerate(names)]
            config = {"Image": image, "Entrypoint": ["none"], "Labels": self._labels, "NetworkDisabled": True}
            self._api.create_container_from_config({**config, "HostConfig": {"Mounts": mounts}}, self._name)
            with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
                for number, bind in enumerate(self._binds):
                    name = f"mea/{number}" if os.path.isdir(bind.source) else f"mea/{number}/file"
                    archive.add(bind.source, name, filter=_packer(name, bind, shown, user))
                    # No hard link can lead from one volume to another.
                    archive.inodes.clear()  # pyright: ignore[reportAttributeAccessIssue]
            data.seek(0)
            self._api.put_archive(self._name, "/", data)
        return [
            _volume(name, bind.target, bind.writable)
            if os.path.isdir(bind.source)
            else for_docker(Bind(f"{point}/file", bind.target, bind.writable))
            for bind, name, point in zip(self._binds, names, points, strict=True)
        ] + [for_docker(mount) for mount in shown if isinstance(mount, Hide)]

    def writable(self) -> tuple[list[str], int]:
        """Where the writable mounts are, and a bound on their size before the launch."""
        binds = [bind for bind in self._binds if bind.writable]
        return [bind.target for bind in binds], sum(_size(bind.source) for bind in binds)

    def unload(self, growth: int) -> bool:
        """False, with the host's files as they were, if they would grow by more than `growth` bytes."""
        with translated("copy changes back"), contextlib.ExitStack() as files:
            archives = []
            for number, bind in enumerate(self._binds):
                if bind.writable:
                    data = files.enter_context(tempfile.TemporaryFile(dir=self._spool))
                    growth += _size(bind.source)
                    path = f"/mea/{number}" if os.path.isdir(bind.source) else f"/mea/{number}/file"
                    for chunk in self._api.get_archive(self._name, path)[0]:
                        if (growth := growth - data.write(chunk)) < 0:
                            return False
                    data.seek(0)
                    archives.append((data, bind.source))
            for data, source in archives:
                restore(data, source, self._spool)
        return True

    def discard(self) -> None:
        with translated("remove volumes"):
            remove_container(self._api, self._name)
            for number in range(len(self._binds)):
                self._api.remove_volume(f"{self._name}-{number}", force=True)


def _volume(name: str, target: str, writable: bool) -> dict[str, Any]:
    options = {"ReadOnly": not writable, "VolumeOptions": {"NoCopy": True}}
    return {"Type": "volume", "Source": name, "Target": target, **options}


def _packer(
    top: str, bind: Bind, shown: Sequence[Shown], user: tuple[int, int]
) -> Callable[[tarfile.TarInfo], tarfile.TarInfo | None]:
    hidden = {mount.target for mount in shown if isinstance(mount, Hide)}

    def pack(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.isdev() or os.path.dirname(bind.target + entry.name[len(top) :]) in hidden:
            return None
        entry.uid, entry.gid, entry.uname, entry.gname = *user, "", ""
        return entry

    return pack


def _size(source: str) -> int:
    """At least what `source` takes on a disk or in an archive."""
    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(source) for name in folders + files]
    return sum(os.lstat(path).st_size + 4096 for path in (source, *paths)) + 10240


def restore(data: IO[bytes], root: str, spool: Path) -> None:
    """Make `root` hold what the archive's one top entry does. Files that are the same are left untouched.

    The archive is the command's work. An entry is written only into a folder that an earlier entry made, and never
    over another entry, so no name or link leads outside.
    """
    kinds: dict[str, bytes] = {}
    by_name: dict[str, tarfile.TarInfo] = {}
    try:
        with tarfile.open(fileobj=data, mode="r:") as archive:
            for entry in archive:
                _, *parts = entry.name.split("/")
                path = os.path.join(root, *parts)
                astray = bool(parts) and kinds.get(os.path.dirname(path)) != tarfile.DIRTYPE
                if astray or path in kinds or {"", ".", ".."} & set(parts) or (not parts and entry.issym()):
                    raise tarfile.TarError(f"{entry.name!r} is out of place")
                by_name[entry.name] = first = by_name[entry.linkname] if entry.islnk() else entry
                kinds[path] = entry.type
                _put(archive, first, path, spool)
    except (tarfile.TarError, KeyError, RecursionError) as error:
        raise SandboxError(f"The changes that came back from the Docker daemon are damaged: {error}") from error
    for folder in [path for path, kind in kinds.items() if kind == tarfile.DIRTYPE]:
        for name in os.listdir(folder):
            if (path := os.path.join(folder, name)) not in kinds:
                remove(path)


def _put(archive: tarfile.TarFile, entry: tarfile.TarInfo, path: str, spool: Path) -> None:
    """Times come back too: they tell a moved file from a new one, and the tools in a setup's outputs read them."""
    times = (entry.mtime, entry.mtime)
    old = os.lstat(path).st_mode if os.path.lexists(path) else 0
    if entry.isdir():
        if not stat.S_ISDIR(old):
            remove(path)
            os.mkdir(path)
        os.chmod(path, entry.mode & 0o777 | stat.S_IRWXU)
    elif entry.issym():
        if not stat.S_ISLNK(old) or os.readlink(path) != entry.linkname:
            remove(path)
            os.symlink(entry.linkname, path)
            os.utime(path, times, follow_symlinks=False)
    elif entry.isreg() and (content := archive.extractfile(entry)):
        with tempfile.NamedTemporaryFile(dir=spool, delete=False) as new:
            shutil.copyfileobj(content, new)
        mode = entry.mode & 0o777
        filecmp.clear_cache()
        if old == stat.S_IFREG | mode and mode & stat.S_IRUSR and filecmp.cmp(new.name, path, shallow=False):
            os.unlink(new.name)
        else:
            remove(path)
            shutil.move(new.name, path)
            os.chmod(path, mode)
            os.utime(path, times)
    else:
        remove(path)
        if entry.isfifo():
            os.mkfifo(path)
