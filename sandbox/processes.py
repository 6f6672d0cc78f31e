"""A sandbox's processes, seen through its own /proc. That lists them all and no others, whatever else is running."""

import _signal  # pyright: ignore[reportMissingImports]
import os

from . import kernel


def view(init: int) -> int | None:
    """A handle on /proc/`init`, once the sandbox has its own root. Before that, `root/proc` would be the host's."""
    try:
        if os.path.samefile(f"/proc/{init}/ns/pid", f"/proc/{init}/root/proc/1/ns/pid"):
            return os.open(f"/proc/{init}", os.O_RDONLY)
    except OSError:
        pass
    return None


def listed(handle: int) -> list[str]:
    """The folder of each process, the sandbox's process 1 first."""
    folder = f"/proc/self/fd/{handle}/root/proc"
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def terminate(folders: list[str]) -> None:
    for folder in folders:
        try:
            process = os.open(folder, os.O_RDONLY)
        except OSError:
            continue
        try:
            kernel.signal(process, _signal.SIGTERM)
            kernel.signal(process, _signal.SIGCONT)
        except OSError:
            pass
        finally:
            os.close(process)
