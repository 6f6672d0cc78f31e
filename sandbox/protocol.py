"""What every sandbox back end offers. A failed command is a result; a sandbox that could not run it is an exception."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

OUTPUT_LIMIT = 256 * 1024
"""Bytes of a command's output that are kept: half from its head, half from its tail."""


class SandboxError(Exception):
    """The sandbox failed, not the command in it. The message gives the remedy where one is known."""


@dataclass(frozen=True, slots=True)
class Bind:
    """A host file or folder, shown at `target`."""

    source: str
    target: str
    writable: bool = False


@dataclass(frozen=True, slots=True)
class Overlay:
    """Host folders stacked at `target`, the topmost first.

    With `scratch`, an existing folder that holds the folders `upper` and `work`, writes go to `upper`, where deletions
    are whiteouts and replaced folders carry `user.overlay.opaque`. Without it the mount is read-only and needs at
    least two layers.
    """

    layers: tuple[str, ...]
    target: str
    scratch: str | None = None


Mount = Bind | Overlay


@dataclass(frozen=True, slots=True)
class Limits:
    """What one launch may use. None stands for the default, which follows the size of the machine."""

    memory: int | None = None
    """Bytes, with what it keeps in its private folders."""
    processes: int | None = None
    disk: int | None = None
    """Bytes that it may add to its writable mounts."""
    output: int | None = None
    """Bytes that it may print, kept or not."""
    cpus: float | None = None


@dataclass(frozen=True, slots=True)
class Launch:
    """One command in one fresh sandbox, with a private HOME and /tmp, and no network but its own loopback."""

    argv: tuple[str, ...]
    cwd: str
    mounts: tuple[Mount, ...]
    """Applied in order. A target inside an earlier mount already exists there.

    A symbolic link on the way to a target, or to a source in the project or the state folder, is a `SandboxError`.
    """
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    """Set on top of the back end's own small environment."""
    limits: Limits = Limits()
    image: str | None = None
    """Needs the feature `image`."""
    ports: Mapping[int, str] = field(default_factory=dict)
    """Ports on 127.0.0.1 inside, open before the command starts, each leading to a Unix socket in the state folder."""
    gpus: tuple[str, ...] = ()
    """The numbers of the GPUs to show."""
    stdin: int | None = None
    """The read end of a pipe, which stays the caller's to close. Without one, standard input is empty."""
    stdout: int | None = None
    """The write end of a pipe, likewise. With one, `Outcome.output` holds only standard error."""
    on_output: Callable[[bytes], None] | None = None
    """Called with each piece of what goes into `Outcome.output`, as it comes."""
    terminal: bool = False
    """Connect the command to this process's own standard streams, through a new terminal if they are one."""
    alone: bool = False
    """No part of its sandbox may have served another launch, or serve one later."""


Ending = Literal["exited", "timeout", "cancelled", "memory", "processes", "disk", "output"]
"""The last four name the limit that the launch was ended for."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a command ended. By the time there is one, every process of its sandbox is dead."""

    ending: Ending
    exit_code: int | None
    """Set when the command exited; 128 + n for signal n, 127 if it was not found, 126 if it could not be run."""
    output: bytes
    """Standard output and error as they interleaved, cut in the middle to `OUTPUT_LIMIT`."""
    cpu_seconds: float | None = field(default=None, compare=False)
    peak_memory: int | None = field(default=None, compare=False)
    limit: int | None = field(default=None, compare=False)
    """The value of the limit that `ending` names."""


@dataclass(frozen=True, slots=True)
class Place:
    """What a back end is opened for."""

    state: Path
    project: str
    settings: Mapping[str, bytes] = field(default_factory=dict)
    """Small files that every launch sees, by path."""


class Stop:
    """A one-way switch that ends every launch that watches it. Its descriptor turns readable, for `poll`.

    The launch's processes get SIGTERM, and whatever is left after `grace` seconds is killed.
    """

    def __init__(self, grace: float = 0) -> None:
        self.grace = grace
        self._read, self._write = os.pipe()
        self.is_set = False

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            os.write(self._write, b"x")

    def fileno(self) -> int:
        return self._read

    def close(self) -> None:
        os.close(self._read)
        os.close(self._write)


class Sandbox(Protocol):
    """A back end. `run` blocks, and may be called from many threads at once."""

    name: str
    features: frozenset[str]
    """What it can provide here. `overlay`: it can mount an `Overlay` whose folders are in mea's state folder."""
    fingerprint: str
    """A digest of the environment that commands see, recorded in evidence."""

    def image_id(self, name: str, pulling: Stop | None = None) -> str:
        """What a name stands for in launches. If it is missing, nothing, or with `pulling` what a pull brings."""
        ...

    def run(self, launch: Launch, stop: Stop | None = None) -> Outcome: ...

    def close(self) -> None: ...
