"""What must be the same on a node as on the driver: mea itself, and the host paths that jobs see."""

import functools
import hashlib
import os
from importlib import metadata
from pathlib import Path

_TOP = Path(__file__).parents[2]
_PACKAGES = ("runtime", "sandbox", "scheduler", "adapters")


@functools.cache
def version() -> str:
    """With a digest of the source, since two checkouts can differ under one number."""
    digest = hashlib.sha256()
    for path in sorted(path for package in _PACKAGES for path in (_TOP / package).rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{metadata.version('mea-runtime')}+{digest.hexdigest()[:8]}"


def path_digest(path: str) -> str:
    """A digest of a file's size, or of what lies directly in a folder; empty if there is neither.

    A virtual environment's packages count too. Reading more would cost as much as the copy that `mounts` avoids.
    """
    try:
        if not os.path.isdir(path):
            return f"{os.stat(path).st_size} bytes"
        packages = sorted(Path(path).glob("lib/*/site-packages"))
        return hashlib.sha256(ascii([_entries(folder) for folder in (Path(path), *packages)]).encode()).hexdigest()
    except OSError:
        return ""


def _entries(folder: Path) -> list[tuple[str, int | None]]:
    """Tools keep their caches under these names."""
    with os.scandir(folder) as entries:
        shown = (entry for entry in entries if not entry.name.startswith((".", "__pycache__")))
        return sorted((entry.name, entry.stat().st_size if entry.is_file() else None) for entry in shown)
