"""A plan that asks for what can't be given is refused before anything runs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..sandbox.backends import open_sandbox
from ..sandbox.protocol import Sandbox
from .errors import MeaError
from .events import Options
from .grants import granted_mounts, is_below
from .home import home
from .plans.expand import Item
from .plans.models import Contract, Plan
from .plans.placeholders import PLACEHOLDER
from .secrets import api_for, keys_for
from .views import host_paths


def choose_sandbox(plan: Plan, options: Options, project: str) -> Sandbox:
    return open_sandbox(options.sandbox, home(), project, image=options.image, needs=features(plan, options))


def features(plan: Plan, options: Options) -> frozenset[str]:
    return frozenset(feature for _, _, feature in _needs(plan, options))


def admit(plan: Plan, options: Options, project: str, sandbox: Sandbox) -> None:
    for where, key, feature in _needs(plan, options):
        if feature not in sandbox.features:
            remedy = " Use `--sandbox docker`." if feature == "image" else ""
            raise MeaError(f"{where} uses `{key}`, which the {sandbox.name} sandbox can't provide.{remedy}")
    for contract in plan.demands:
        _admit_mounts(contract, project)
    for names in {contract.secrets for contract in plan.demands}:
        keys_for(names, plan)
    if plan.task or any(
        contract.goal or contract.criteria or contract.review == "second" for contract in plan.contracts
    ):
        _admit_agents(plan, options, sandbox)


def _admit_agents(plan: Plan, options: Options, sandbox: Sandbox) -> None:
    from .agents.access import require_installed, resolve
    from .roles.settings import in_use

    on_this_host = sandbox.name == "bwrap" and options.ray in (None, "local") and "image" not in features(plan, options)
    for settings in {repr(settings): settings for settings in in_use(plan)}.values():
        if resolve(settings, max_cost=options.max_cost) and "ports" not in sandbox.features:
            raise MeaError(f"The agent {settings.agent} needs a model, which the {sandbox.name} sandbox can't lead to.")
        if on_this_host:
            require_installed(settings)


def admit_items(plan: Plan, items: Iterable[Item], project: str) -> None:
    """A mount with a placeholder is known only now, and must stay within what the user was shown."""
    granted = {
        contract.id: frozenset(granted_mounts(contract, project))
        for contract in plan.contracts
        if contract.each and any(map(PLACEHOLDER.search, contract.mounts))
    }
    for item in items:
        if item.group in granted:
            _admit_mounts(item.contract, project)
            for path in host_paths(item.contract, project):
                if not is_below(real := os.path.realpath(path), granted[item.group]):
                    raise MeaError(
                        f"Contract {item.contract.id!r} mounts {path}, which leads to {real}, outside the folder that "
                        "the plan names. Write its items out in `each`, so that each mount is a grant of its own."
                    )


def _needs(plan: Plan, options: Options) -> Iterator[tuple[str, str, str]]:
    """Where the run uses a key that takes a feature of the sandbox, the key, and the feature."""
    if options.image:
        yield "The run", "--image", "image"
    if plan.setup and plan.setup.network:
        yield "The setup", "network", "ports"
    if any(guard.network for guard in plan.guards):
        yield "A guard", "network", "ports"
    for contract in plan.demands:
        where = f"Contract {contract.id!r}"
        if contract.image:
            yield where, "image", "image"
        if contract.network or any(check.network for check in contract.checks):
            yield where, "network", "ports"
        if any(api_for(name, plan) for name in contract.secrets):
            yield where, "secrets", "ports"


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
