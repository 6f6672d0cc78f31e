"""The one worker function: run a command on a snapshot in a sandbox. It is the same here and on a cluster."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..sandbox.protocol import Bind, Launch, Outcome, Sandbox, SandboxError, Stop
from ..sandbox.snapshots import Capture, CaptureError, Snapshots, View
from ..sandbox.trees import Trees
from ..scheduler.paths import PathSet
from .ignore import IgnoreRules, is_cache

GRACE = 3
"""Seconds that a cancelled command has to end by itself."""


@dataclass(frozen=True, slots=True)
class Site:
    """What all the jobs of a run have in common."""

    project: str
    base: str
    rules: IgnoreRules
    outputs: PathSet
    """Ignored paths that the plan names as outputs."""
    sandbox: str
    snapshots: Literal["auto", "overlay", "copy"]


@dataclass(frozen=True, slots=True)
class Job:
    argv: tuple[str, ...]
    view: View
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[str, ...] = ()
    keep_new: bool = True
    """False for a throwaway view, of which only changes to existing files are of interest."""


@dataclass(frozen=True, slots=True)
class Result:
    node: str
    environment: str
    started: float
    finished: float
    outcome: Outcome | None = None
    """None if the sandbox failed."""
    capture: Capture | None = None
    """For a writable view, unless it could not be captured."""
    fault: str = ""
    """Why there is no outcome, or no capture."""


class Worker:
    """Safe to share between threads."""

    def __init__(self, site: Site, trees: Trees, sandbox: Sandbox, state: Path, node: str) -> None:
        overlay = "overlay" in sandbox.features and site.snapshots != "copy"
        if site.snapshots == "overlay" and not overlay:
            raise SandboxError(f"Overlay snapshots don't work in {state}. Use `--snapshots copy`, or move MEA_HOME.")
        self.stop = Stop(GRACE)
        self._site, self._sandbox, self._node = site, sandbox, node
        self._snapshots = Snapshots(trees, state / "snapshots", site.project, site.base, overlay=overlay)

    def work(self, job: Job) -> Result:
        started = time.time()
        finished = outcome = capture = None
        fault = ""
        try:
            with self._snapshots.open(job.view) as snapshot:
                # Outer mounts first, so that the snapshot covers the live project in a mount that holds it.
                binds = (Bind(os.path.realpath(path), path) for path in job.mounts)
                mounts = tuple(sorted((*snapshot.mounts, *binds), key=lambda mount: len(mount.target)))
                started = time.time()
                outcome = self._sandbox.run(
                    Launch(job.argv, self._site.project, mounts, job.timeout, job.env), self.stop
                )
                finished = time.time()
                if job.view.writable and outcome.ending != "cancelled":
                    capture = snapshot.capture(self._is_litter if job.keep_new else lambda _path, _folder: True)
        except (SandboxError, CaptureError, OSError) as error:
            fault = str(error)
        return Result(self._node, self._sandbox.fingerprint, started, finished or time.time(), outcome, capture, fault)

    def _is_litter(self, path: str, is_folder: bool) -> bool:
        if is_cache(path):
            return True
        outputs = self._site.outputs
        if outputs.covers(path) or (is_folder and outputs.reaches(path)):
            return False
        return self._site.rules.ignored(path, is_folder)

    def close(self) -> None:
        self._snapshots.close()
        self.stop.close()
