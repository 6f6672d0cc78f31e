"""What a later session of a run is asked to do, and what of the earlier ones it may rely on."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .context import Rules
from .errors import MeaError
from .events import Options, Purpose, Survey
from .ledger import digest
from .retry import is_unrepeatable
from .state import OPEN, Record, State


@dataclass(frozen=True)
class Resumption:
    purpose: Purpose | None = None
    """None finishes whatever the last session was doing."""
    failed: bool = False
    repeat: tuple[str, ...] = ()
    branch: str | None = None
    partial: bool = False
    """Apply what is verified even though the run was all or nothing."""
    jobs: int | None = None
    ray: str | None = None
    """Where to place the work from now on; 'none' for this machine."""
    budget: Mapping[str, Any] = field(default_factory=dict)
    """New values for the run's `max_` options."""
    amended: bool = False
    """An amendment waits in the run's inbox."""

    @property
    def retries(self) -> bool:
        return self.failed or bool(self.repeat)

    def _is_unfinished(self, state: State) -> bool:
        # A session that only reports the Manager's `blocked` has done all that it was for.
        blocked = state.status == "blocked" and not (state.task and state.task.reason == state.reason)
        return self.purpose is None and not (self.retries or self.amended) and (blocked or state.status == "running")

    def purpose_for(self, state: State) -> Purpose:
        return self.purpose or (state.purpose if self._is_unfinished(state) else "run")

    def branch_for(self, state: State) -> str | None:
        return state.branch if self._is_unfinished(state) else self.branch

    def options(self, state: State) -> Options:
        changed: dict[str, Any] = {
            "jobs": self.jobs or state.options.jobs,
            "atomic": state.options.atomic and not self.partial,
        }
        if self.ray is not None:
            changed["ray"] = None if self.ray in ("", "none") else self.ray
            if changed["ray"] in (None, "local"):
                changed["jobs"] = changed["jobs"] or os.cpu_count() or 1
        return replace(state.options, **changed, **self.budget)

    def adopts(self, state: State) -> bool:
        """Whether the run goes on from the folder as it is now, so that what the user has fixed there counts."""
        at_rest = (
            bool(state.task) and self.purpose is None and (self.amended or state.status not in ("running", "cancelled"))
        )
        purpose = self.purpose_for(state)
        return purpose != "undo" and (self.retries or state.undone or at_rest or (state.adopting and purpose == "run"))

    def has_work(self, state: State) -> bool:
        """Raises `MeaError` if what is asked makes no sense for this run."""
        run = state.opened.run_id
        if unknown := [name for name in self.repeat if name not in state.contracts]:
            raise MeaError(f"Run {run} has no contract {unknown[0]!r}. `mea report` lists them.")
        if state.applying and state.applying.undo and self.purpose_for(state) != "undo":
            raise MeaError(f"Run {run} was interrupted while it was being undone. Finish that with `mea resume`.")
        if state.applying or self._is_unfinished(state):
            return True
        if self.purpose == "undo":
            effects = any(record.terms.effect == "compensable" for record in state.with_status("verified"))
            if not (state.applies or effects or state.purpose == "undo"):
                raise MeaError(f"Run {run} has applied nothing, so there is nothing to undo.")
            return bool(state.applies or effects) or state.status != "cancelled"
        if self.purpose == "apply":
            if not state.landings:
                raise MeaError(f"Nothing has landed in run {run}, so there is nothing to apply.")
            if self.branch:
                from .folder.branch import require_free

                require_free(Path(state.opened.project), self.branch)
            return bool(self.branch) or not state.applied or state.status == "running"
        if self.amended:
            return True
        if self.retries:
            return state.status != "completed"
        if state.undone and state.status == "cancelled":
            raise MeaError(f"Run {run} was undone. `mea apply` applies it again, and `mea resume --failed` goes on.")
        undecided = state.task and not state.task.verdict
        return state.status not in ("completed", "failed") or bool(undecided or state.with_status(*OPEN))


def retries(state: State, rules: Rules, how: Resumption) -> tuple[list[str], list[str]]:
    """The contracts that get another turn, and those of them that are run whatever they did before."""
    retry = []
    for record in _still_wanted(state, how.repeat) if how.retries else ():
        name = record.terms.id
        effect = record.standing_effect() if is_unrepeatable(rules.contracts[name]) else None
        # One whose outcome is unknown is inquired into again. One that is known to have run needs `repeat`.
        if name in how.repeat or record.status == "blocked" or (how.failed and not (effect and effect.known)):
            retry.append(name)
    return retry, [name for name in how.repeat if name in retry]


def _still_wanted(state: State, named: tuple[str, ...]) -> list[Record]:
    """What did not land, but for the Manager's contracts that were dropped, replaced, or meant for an earlier goal."""
    ended = state.with_status("failed", "inconclusive", "blocked", "cancelled")
    if not (task := state.task):
        return ended
    from .roles.standing import unresolved

    owed = {record.terms.id for record in unresolved(state)}
    return [
        record
        for record in ended
        if not (mandate := record.terms.mandate)
        or record.terms.id in named
        or (record.terms.id in owed and task.rounds[mandate.round - 1].goal == state.goal)
    ]


def surroundings(root: Path, survey: Survey, rules: Rules) -> str:
    """Changes when a dependency is installed or removed, or a mount's own entries change. Deeper edits don't show."""
    folders = [root / path for path in survey.dependencies]
    packages = [found for folder in folders for found in folder.glob("lib/*/site-packages")]
    mounts = sorted({path for scope in rules.scopes.values() for path in scope.mounts})
    times = []
    for path in (*folders, *packages, *mounts):
        with contextlib.suppress(OSError):
            times.append((os.fspath(path), os.stat(path).st_mtime_ns))
    return digest(ascii(times).encode())
