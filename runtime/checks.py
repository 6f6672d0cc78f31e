"""A check together with all that decides its result, and the verdict on one run of it."""

import hashlib
import re
from dataclasses import dataclass

from ..sandbox.protocol import Limits, Outcome
from .events import Verdict
from .plans.models import Check, Contract, Limited
from .views import Scope
from .wording import quoted

EXECUTOR_ENV = {"UV_NO_SYNC": "1", "RUFF_CACHE_DIR": "/tmp/ruff"}
SCRATCH_ENV = EXECUTOR_ENV | {"MYPY_CACHE_DIR": "/tmp/mypy"}
READ_ONLY_ENV = SCRATCH_ENV | {
    "CARGO_TARGET_DIR": "/tmp/cargo-target",
    "COVERAGE_FILE": "/tmp/coverage",
    "HYPOTHESIS_STORAGE_DIRECTORY": "/tmp/hypothesis",
    # pytest keeps its cache here. Setting `cache_dir` would break a strict project that turns the cache off.
    "TOX_ENV_DIR": "/tmp",
}
"""Tools that would write beside the sources are pointed at the sandbox's private /tmp."""

_LIMITS = {
    "memory": "its memory limit of {}",
    "processes": "its limit of {} processes",
    "disk": "its disk limit of {}",
    "output": "its output limit of {}",
}


@dataclass(frozen=True, slots=True, eq=False)
class BoundCheck:
    """Two with the same key give the same verdict on a tree, so only one of them runs."""

    key: str
    check: Check
    owner: Contract | None
    """None for a guard."""
    scope: Scope

    judged = False
    """Whether an agent gives the verdict."""

    def __str__(self) -> str:
        return f"{'check' if self.owner else 'guard'} {quoted(self.check.run)}"


def bind(check: Check, owner: Contract | None, scope: Scope) -> BoundCheck:
    definition = (
        (check.run, float(check.timeout), check.scratch, check.network, check.expires and float(check.expires)),
        limits_of(check, owner),
        (sorted(owner.env.items()), owner.image) if owner else ([], None),
        (sorted(scope.declared.patterns) if scope.hermetic else None, scope.private, scope.mounts),
    )
    return BoundCheck(hashlib.sha256(ascii(definition).encode()).hexdigest()[:20], check, owner, scope)


def limits_of(own: Limited, wider: Limited | None = None) -> Limits:
    """A command's own limits, and its contract's where it has none."""
    wider = wider or own
    cpus = own.cpus or wider.cpus
    return Limits(
        memory=own.memory or wider.memory,
        processes=own.processes or wider.processes,
        disk=own.disk or wider.disk,
        output=own.output or wider.output,
        cpus=cpus and float(cpus),
    )


def ending(outcome: Outcome, timeout: float) -> str:
    if outcome.ending == "exited":
        return f"exited with {outcome.exit_code}"
    if outcome.ending in _LIMITS:
        value = outcome.limit and (f"{outcome.limit:,}" if outcome.ending == "processes" else _size(outcome.limit))
        return f"went over {_LIMITS[outcome.ending].format(value)}; to allow more, raise `{outcome.ending}`"
    return f"timed out after {timeout:g} s" if outcome.ending == "timeout" else f"was {outcome.ending}"


def _size(size: int) -> str:
    """As a plan would write it."""
    power = min((size.bit_length() - 1) // 10, 4)
    return f"{size / 1024**power:.4g}{' KMGT'[power]}".rstrip()


def verdict(command: str, outcome: Outcome) -> Verdict:
    if outcome.ending != "exited":
        return "fail" if outcome.ending in _LIMITS else "inconclusive"
    if outcome.exit_code == 0:
        return "pass"
    # 137 and 143 are SIGKILL and SIGTERM, which come from outside.
    if outcome.exit_code in (None, 125, 137, 143):
        return "inconclusive"
    # The shell could not start a program. That says nothing about the work, unless the program is part of it.
    if outcome.exit_code in (126, 127) and not re.match(r"\s*[\w.-]+/", command):
        return "inconclusive"
    return "fail"
