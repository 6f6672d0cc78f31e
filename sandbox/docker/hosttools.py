"""The host's toolchain in a container, as bubblewrap shows it: an image of links, with the host's folders bound in."""

import hashlib
import io
import os
import tarfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from docker import APIClient

from ..layout import Layout
from ..protocol import Bind, Launch
from ..toolchain import inside
from .config import PRIVATE
from .engine import translated
from .mounts import Hide, Shown, over
from .pull import find

_SBIN = "/.sbin"
"""Docker puts its init in /sbin, so that must be a folder of the image."""


class HostTools:
    def __init__(self, state: str, project: str) -> None:
        self._layout = Layout(state, project, dict(os.environ), {})
        self.fingerprint = self._layout.fingerprint

    def image(self, api: APIClient) -> dict[str, Any] | None:
        data = self._skeleton()
        tag = hashlib.sha256(data).hexdigest()[:16]
        if not find(api, f"mea-host:{tag}"):
            with translated("import an image for the host's toolchain"):
                api.import_image_from_data(data, "mea-host", tag)
        return find(api, f"mea-host:{tag}")

    def _skeleton(self) -> bytes:
        steps = [step for step in self._layout.root if step[1] != "/sbin" and not inside(step[1], "/dev")]
        if os.path.isdir("/sbin"):
            real = os.path.realpath("/sbin") if os.path.islink("/sbin") else _SBIN
            names = sorted(set(os.listdir("/sbin")) - {"docker-init"})
            steps += [("link", f"/sbin/{name}", f"{real}/{name}") for name in names]
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            for parent in sorted({str(way) for _, target, _ in steps for way in Path(target).parents[:-1]}):
                archive.addfile(_entry(parent, tarfile.DIRTYPE))
            for kind, target, detail in steps:
                if kind == "link":
                    archive.addfile(_entry(target, tarfile.SYMTYPE, link=detail))
                elif kind in ("copy", "data"):
                    content = Path(detail).read_bytes() if kind == "copy" else os.fsencode(detail)
                    archive.addfile(_entry(target, tarfile.REGTYPE, size=len(content)), io.BytesIO(content))
        return data.getvalue()

    def mounts(self, launch: Launch) -> list[Shown]:
        """To go below the launch's own."""
        shown: list[Shown] = []
        own = {os.path.normpath(mount.target) for mount in launch.mounts}
        for kind, target, detail in (*self._layout.root, *self._layout.steps(launch, launch.limits.memory or 0)[0]):
            if inside(target, "/dev") or any(inside(target, path) for path in own):
                continue
            in_memory = any(inside(target, path) for path in PRIVATE)
            if kind == "hide":
                shown = over(shown, [Hide(target)])
            elif kind in ("ro", "device") or (kind == "copy" and in_memory):
                shown = over(shown, [Bind(detail, _SBIN if target == "/sbin" else target)])
        return shown

    def environment(self, launch: Launch) -> dict[str, str]:
        return self._layout.environment(replace(launch, env={}))


def _entry(path: str, kind: bytes, *, link: str = "", size: int = 0) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path.lstrip("/"))
    entry.type, entry.linkname, entry.size, entry.mode = kind, link, size, 0o644 if kind == tarfile.REGTYPE else 0o755
    return entry
