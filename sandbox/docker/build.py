"""Builds the images whose Dockerfiles come with mea."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from docker import APIClient

from ..protocol import SandboxError
from . import pull
from .engine import translated

_TOP = Path(__file__).parents[2]
_PACKAGES = ("runtime", "sandbox", "scheduler", "adapters", "images")
_DISTRIBUTION = "mea-runtime"


def names() -> list[str]:
    return sorted(path.stem for path in (_TOP / "images").glob("*.Dockerfile"))


def build(api: APIClient, name: str, base: str | None, network: str | None) -> Iterator[str]:
    """Build `mea-NAME`, giving the builder's output line by line."""
    dockerfile = (_TOP / "images" / f"{name}.Dockerfile").read_text()
    base = base or str(re.findall(r"(?m)^ARG BASE=(.+)", dockerfile)[0])
    pull.obtain(api, base)
    with translated(f"build mea-{name}"):
        events = api.build(
            fileobj=_context(dockerfile),
            custom_context=True,
            tag=f"mea-{name}",
            buildargs={"BASE": base},
            network_mode=network,
            forcerm=True,
            decode=True,
        )
        for event in events:
            if "error" in event:
                raise SandboxError(
                    f"Docker could not build mea-{name}: {event['error']}\n"
                    "The base must be of the Debian family. If the build has no network, try `--network host`."
                )
            yield from filter(str.strip, re.sub(r"\x1b\[\d+m", "", event.get("stream", "")).splitlines())


def _context(dockerfile: str) -> io.BytesIO:
    files = {"Dockerfile": dockerfile.encode(), **(_own_source() if "COPY mea " in dockerfile else {})}
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    data.seek(0)
    return data


def _own_source() -> dict[str, bytes]:
    """The installed mea as a project that pip can install, with this machine's version of Ray."""
    paths = [path for package in _PACKAGES for path in sorted((_TOP / package).rglob("*")) if path.is_file()]
    files = {
        f"mea/src/mea/{path.relative_to(_TOP)}": path.read_bytes() for path in paths if "__pycache__" not in path.parts
    }
    requires = [*(metadata.requires(_DISTRIBUTION) or ()), f"ray=={metadata.version('ray')}"]
    project = (
        f'[project]\nname = "{_DISTRIBUTION}"\nversion = "{metadata.version(_DISTRIBUTION)}"\n'
        f"dependencies = {json.dumps(requires)}\n"
        'scripts = {mea = "mea.runtime.cli:main"}\n'
        '[tool.setuptools.package-data]\n"*" = ["*"]\n'
    )
    return {**files, "mea/pyproject.toml": project.encode()}
