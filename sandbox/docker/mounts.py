"""A launch's mounts, checked and put in the form that Docker takes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os.path import realpath
from typing import Any

from ..protocol import Bind, Mount, SandboxError
from ..toolchain import inside


@dataclass(frozen=True, slots=True)
class Hide:
    """An empty, read-only folder over what a bind would show there."""

    target: str


Shown = Bind | Hide


def checked(mounts: Iterable[Mount], state: str, project: str) -> list[Shown]:
    """With real sources. Docker follows links in both paths, and makes what is missing, so neither is left to it."""
    shown: list[Shown] = []
    closed = (realpath(project), realpath(state))
    for mount in mounts:
        if not isinstance(mount, Bind):
            raise SandboxError("The Docker sandbox mounts no overlays. Use `--snapshots copy`.")
        target = os.path.normpath(mount.target)
        if not target.startswith("/") or not target.strip("/") or "\0" in target + mount.source:
            raise SandboxError(f"Cannot mount {mount.source!r} at {mount.target!r}: give an absolute path below /.")
        source = _source(mount.source, (state, project, *closed))
        if source == closed[1]:
            raise SandboxError(f"Cannot show {source} in a sandbox: it is mea's state folder.")
        for path in (source, *_mount_point(shown, target)):
            if realpath(path) != path:
                raise SandboxError(f"The sandbox could not mount {target}: {path}: a symbolic link is in the way")
            if not os.path.exists(path):
                raise SandboxError(f"The sandbox could not mount {target}: {path} does not exist")
        if any("\udc80" <= letter <= "\udcff" for letter in source + target):
            raise SandboxError(f"Docker cannot mount {source!r} at {target!r}: it takes only paths in UTF-8.")
        below = [path for path in closed if path != source and inside(path, source)]
        outermost = [path for path in below if not any(inside(os.path.dirname(path), other) for other in below)]
        shown = over(shown, [Bind(source, target, mount.writable)])
        shown += [Hide(os.path.join(target, os.path.relpath(path, source))) for path in outermost]
    return shown


def _source(path: str, closed: Sequence[str]) -> str:
    """Resolve the links that the user made, but none in the project or the state."""
    path = os.path.abspath(path)
    for folder in sorted(closed, key=len, reverse=True):
        if inside(path, folder):
            return realpath(folder) + path[len(folder) :]
    return realpath(path)


def _mount_point(earlier: Sequence[Shown], target: str) -> list[str]:
    """Where on the host a target lies, if in an earlier bind."""
    outer = [mount for mount in earlier if inside(target, mount.target) and target != mount.target][-1:]
    return [mount.source + target[len(mount.target) :] for mount in outer if isinstance(mount, Bind)]


def over(earlier: Sequence[Shown], later: Sequence[Shown]) -> list[Shown]:
    """Docker mounts by depth and not in order, so what a later mount would cover is left out."""
    return [*(mount for mount in earlier if not any(inside(mount.target, top.target) for top in later)), *later]


def for_docker(mount: Shown) -> dict[str, Any]:
    if isinstance(mount, Hide):
        return {"Type": "tmpfs", "Target": mount.target, "ReadOnly": True}
    # Below a recursive read-only bind, other file systems may stay writable.
    access = {} if mount.writable else {"ReadOnly": True, "BindOptions": {"NonRecursive": True}}
    return {"Type": "bind", "Source": mount.source, "Target": mount.target, **access}
