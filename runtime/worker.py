"""The one worker function: run a command on a snapshot in a sandbox. It is the same here and on a cluster."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..sandbox.gateway import Gateway
from ..sandbox.protocol import Bind, Launch, Limits, Mount, Outcome, Sandbox, SandboxError, Stop
from ..sandbox.snapshots import Capture, CaptureError, Snapshot, Snapshots, View
from ..sandbox.trees import Trees
from ..scheduler.paths import PathSet
from .ages import ages
from .builds import Builds, Recipe
from .folder.ignore import IgnoreRules, is_cache
from .leaks import find_leak
from .printing import Printing
from .reach import agent_with, mask_for, run_with
from .secrets import Key

if TYPE_CHECKING:
    from .agents.run import AgentRequest, AgentResult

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
    image: str | None = None
    needs: frozenset[str] = frozenset()
    """The features that a node's sandbox must have."""
    setup: Recipe | None = None
    built: frozenset[str] = frozenset()
    """The ignored files of the base that the plan does not name."""
    settings: Mapping[str, bytes] = field(default_factory=dict)
    """The driver's `outer_settings`, for nodes."""


@dataclass(frozen=True, slots=True)
class Job:
    argv: tuple[str, ...]
    view: View
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[str, ...] = ()
    keep_new: bool = True
    """False for a throwaway view, of which only changes to existing files are of interest."""
    limits: Limits = Limits()  # noqa: RUF009
    resources: Mapping[str, float] = field(default_factory=dict)
    """What it asks of a cluster, beside `limits.cpus` and `limits.memory`."""
    image: str | None = None
    """In place of the site's."""
    network: tuple[str, ...] = ()
    secrets: tuple[Key, ...] = ()
    terminal: bool = False
    """A person's shell, of which nothing is captured."""
    agent: "AgentRequest | None" = None
    """Runs in place of `argv`."""
    gpus: tuple[str, ...] = ()
    live: str | None = None
    """The name under which `Worker.live` shows its output."""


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
    refused: tuple[str, ...] = ()
    in_setup: bool = False
    """The command never ran: all of this is about the setup, which failed."""
    leaked: bool = False
    """The change holds a secret, which `fault` names."""
    agent: "AgentResult | None" = None


class _SetupError(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Worker:
    """Safe to share between threads."""

    def __init__(self, site: Site, trees: Trees, sandbox: Sandbox, state: Path, node: str) -> None:
        overlay = "overlay" in sandbox.features and site.snapshots != "copy"
        if site.snapshots == "overlay" and not overlay:
            raise SandboxError(f"Overlay snapshots don't work in {state}. Use `--snapshots copy`, or move MEA_HOME.")
        self.stop = Stop(GRACE)
        self._site, self._trees, self._sandbox, self._node = site, trees, sandbox, node
        self._ignored = functools.lru_cache(4096)(site.rules.ignored)
        times = ages(trees, site.base, site.outputs, site.built, self._ignored)
        self._snapshots = Snapshots(trees, state / "snapshots", site.project, site.base, times, overlay=overlay)
        self._printing = Printing()
        self.live = self._printing.fresh
        self._gateway = Gateway(state / "gateway")
        self._builds = site.setup and Builds(site.setup, trees, state / "setup", self.stop)

    def work(self, job: Job) -> Result:
        result = Result(self._node, self._environment(job), time.time(), 0)
        try:
            with self._with_setup(job) as view, self._snapshots.open(view) as snapshot:
                # Outer mounts first, so that the snapshot covers the live project in a mount that holds it.
                binds = (Bind(os.path.realpath(path), path) for path in job.mounts)
                mounts = tuple(sorted((*snapshot.mounts, *binds), key=lambda mount: len(mount.target)))
                result = self._run(job, mounts)
                result = self._capture(job, snapshot, result)
        except _SetupError as error:
            return error.result
        except (SandboxError, CaptureError, OSError) as error:
            result = replace(result, finished=result.finished or time.time(), fault=str(error))
        return _masked(result, job.secrets) if job.secrets else result

    def _environment(self, job: Job) -> str:
        return f"{self._sandbox.fingerprint} {job.image}" if job.image else self._sandbox.fingerprint

    def _run(self, job: Job, mounts: tuple[Mount, ...]) -> Result:
        launch = Launch(
            job.argv,
            self._site.project,
            mounts,
            job.timeout,
            job.env,
            job.limits,
            job.image,
            gpus=job.gpus,
            terminal=job.terminal,
            alone=bool(job.secrets),
        )
        started = time.time()
        with self._printing.under(job.live) as show:
            reach = (self._sandbox, self._gateway, replace(launch, on_output=show), self.stop, job.network, job.secrets)
            session = job.agent and agent_with(job.agent, *reach)
            outcome, refused = (session.outcome, session.refused_hosts) if session else run_with(*reach)
        return Result(self._node, self._environment(job), started, time.time(), outcome, refused=refused, agent=session)

    @contextlib.contextmanager
    def _with_setup(self, job: Job) -> Iterator[View]:
        """The job's view, with what the setup builds from the inputs in it."""
        view, recipe = job.view, self._site.setup
        if not (self._builds and recipe) or (job.agent and job.agent.role == "manager"):
            yield view
            return

        def build(folder: str) -> None:
            setup = Job(
                recipe.argv,
                view,
                recipe.timeout,
                recipe.env,
                limits=recipe.limits,
                image=job.image,
                network=recipe.network,
            )
            result = self._run(setup, (Bind(folder, self._site.project, writable=True),))
            if not (result.outcome and (result.outcome.ending, result.outcome.exit_code) == ("exited", 0)):
                raise _SetupError(replace(result, in_setup=True))

        # An image can be built anew under the same name.
        version = self._sandbox.image_id(job.image, self.stop) if job.image else ""
        with self._builds.use(view.tree, self._environment(job) + version, build) as outputs:
            points = tuple(
                path for path in outputs if path not in recipe.outputs and not self._trees.entry(view.tree, path)
            )
            yield replace(view, dependencies={**view.dependencies, **outputs}, mount_points=points)

    def _capture(self, job: Job, snapshot: Snapshot, result: Result) -> Result:
        """What a command left as it broke a limit is not worth storing, and may be huge."""
        assert result.outcome
        # mea itself ends an agent that lingers after its reply, or has spent its share of the budget.
        endings = ("exited", "timeout", "cancelled") if job.agent and not self.stop.is_set else ("exited", "timeout")
        if not job.view.writable or job.terminal or result.outcome.ending not in endings:
            return result
        skip = self._is_litter if job.keep_new else lambda _path, _folder: True
        if job.secrets and (leak := find_leak(self._trees, job.view.tree, snapshot, skip, job.secrets)):
            return replace(result, fault=leak, leaked=True)
        mask = mask_for(job.secrets) if job.secrets else None

        def is_unfit(path: str, _is_folder: bool) -> bool:
            """For a file that was moved to an ignored path, whose name `find_leak` has not seen."""
            return is_cache(path) or bool(mask and mask.found_in([os.fsencode(path)]))

        return replace(result, capture=snapshot.capture(skip, is_unfit if job.keep_new else None))

    def _is_litter(self, path: str, is_folder: bool) -> bool:
        if is_cache(path):
            return True
        outputs = self._site.outputs
        if outputs.covers(path) or (is_folder and outputs.reaches(path)):
            return False
        return self._ignored(path, is_folder)

    def close(self) -> None:
        self._gateway.close()
        self._snapshots.close()
        self.stop.close()


def _masked(result: Result, keys: tuple[Key, ...]) -> Result:
    """A command chooses the names of its files, and those appear in faults and among the dropped paths."""
    mask = mask_for(keys)
    capture = result.capture and replace(result.capture, dropped=list(map(mask.text, result.capture.dropped)))
    return replace(result, fault=mask.text(result.fault), capture=capture)
