"""A plan that asks for what can't be given is refused before anything runs."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..sandbox.backends import open_sandbox
from ..sandbox.protocol import Sandbox
from .errors import MeaError
from .events import Options
from .home import home
from .plan import Contract, Plan
from .views import host_paths


def choose_sandbox(plan: Plan, options: Options, project: str) -> Sandbox:
    return open_sandbox(options.sandbox, home(), project)


def admit(plan: Plan, options: Options, project: str, sandbox: Sandbox) -> None:
    for where, key, feature in _needs(plan):
        if feature not in sandbox.features:
            raise MeaError(f"{where} uses `{key}`, which the {sandbox.name} sandbox can't provide.")
    for contract in plan.contracts:
        _admit_mounts(contract, project)


def _needs(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """Where the plan uses a key that takes a feature, the key, and the feature."""
    if plan.setup:
        yield "The plan", "setup", "setup"
    if any(guard.network for guard in plan.guards):
        yield "A guard", "network", "network"
    for contract in plan.contracts:
        where = f"Contract {contract.id!r}"
        for key in ("goal", "criteria", "network", "secrets", "image", "memory"):
            if getattr(contract, key):
                yield where, key, key
        if any(check.network for check in contract.checks):
            yield where, "network", "network"


def _admit_mounts(contract: Contract, project: str) -> None:
    for path in host_paths(contract, project):
        where, real = f"Contract {contract.id!r} mounts {path}", Path(path).resolve()
        if contract.each and "{" in path:
            continue
        if not os.path.exists(path):
            raise MeaError(f"{where}, which does not exist.")
        if real.is_relative_to(home()) or home().is_relative_to(real):
            raise MeaError(f"{where}, which would show mea's own state in {home()}. Mount a narrower path.")
        if real == Path(project):
            raise MeaError(f"{where}, the project itself. The snapshot is already there; remove the mount.")
