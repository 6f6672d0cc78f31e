"""What a plan takes from the host: secrets, host paths and network. A plan file gets them once the user accepts."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from ..sandbox.gateway.hosts import Allowlist, address
from .errors import MeaError
from .home import make_project_state, project_state
from .plans.models import Contract, Plan
from .plans.placeholders import PLACEHOLDER, fill_text, values_for
from .secrets import api_for

if TYPE_CHECKING:
    from ..adapters.protocol import Settings


@dataclass(frozen=True)
class Grants:
    secrets: frozenset[tuple[str, str | None]] = frozenset()
    """Each name with its upstream, or with None if commands can read the value."""
    mounts: frozenset[str] = frozenset()
    """With links resolved."""
    network: frozenset[str] = frozenset()

    @classmethod
    def of(cls, plan: Plan, project: str | os.PathLike[str]) -> Self:
        contracts = plan.demands
        apis = {name: api_for(name, plan) for name in {name for contract in contracts for name in contract.secrets}}
        # An agent's usual key, sent to its usual provider, is no grant: the user set it up for just that.
        agents = _agents(plan) if plan.agents else []
        commands = [*contracts, *(check for contract in contracts for check in contract.checks), *plan.guards]
        return cls(
            frozenset((name, api.upstream if api else None) for name, api in apis.items())
            | {(one.key_env, one.base_url or f"the provider of {one.agent}") for one in agents if one.key_env},
            frozenset(path for contract in contracts for path in granted_mounts(contract, os.fspath(project))),
            frozenset(host for command in (*commands, plan.setup) if command for host in command.network)
            | {urlsplit(one.base_url).netloc for one in agents if one.base_url},
        )

    def __bool__(self) -> bool:
        return bool(self.secrets or self.mounts or self.network)

    def within(self, other: "Grants") -> bool:
        """Whether `other` allows all of this."""
        allowed = Allowlist(other.network)
        return (
            self.secrets <= other.secrets
            and all(is_below(path, other.mounts) for path in self.mounts)
            and all(
                allowed.lists(target) and (not address(target.host) or allowed.admits(*target))
                for target in Allowlist(self.network).targets
            )
        )

    def lines(self) -> list[str]:
        uses: dict[str, set[str | None]] = {}
        for name, upstream in self.secrets:
            uses.setdefault(name, set()).add(upstream)
        return [
            *(f"secret   {name}, {_use(uses[name])}" for name in sorted(uses)),
            *(f"mount    {path}, read-only" for path in sorted(self.mounts)),
            *(f"network  {host}" for host in sorted(self.network)),
        ]

    def to_json(self) -> dict[str, Any]:
        secrets = [{"name": name, "upstream": upstream} for name, upstream in sorted(self.secrets, key=str)]
        return {"secrets": secrets, "mounts": sorted(self.mounts), "network": sorted(self.network)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        secrets = frozenset((secret["name"], secret["upstream"]) for secret in data["secrets"])
        return cls(secrets, frozenset(data["mounts"]), frozenset(data["network"]))


def _use(upstreams: set[str | None]) -> str:
    sent = " and ".join(sorted(filter(None, upstreams)))
    if None not in upstreams:
        return f"sent only to {sent}"
    return "which its commands can read" + (sent and f", and sent to {sent}")


def _agents(plan: Plan) -> "list[Settings]":
    from .roles.settings import in_use

    return list(in_use(plan))


def is_below(path: str, folders: frozenset[str]) -> bool:
    return path in folders or any(str(parent) in folders for parent in Path(path).parents)


def granted_mounts(contract: Contract, project: str) -> Iterator[str]:
    """Where a placeholder stands for files that are not yet known, the grant is the folder before it."""
    items = [contract.each] if isinstance(contract.each, str) else contract.each or []
    for mount in contract.mounts:
        paths = [mount]
        if items and (found := PLACEHOLDER.search(mount)):
            listed = [item for item in items if "*" not in item and not isinstance(contract.each, str)]
            paths = [fill_text(mount, values_for(item)) for item in listed]
            if len(listed) < len(items):
                paths.append(os.path.dirname(mount[: found.start()]))
        yield from (os.path.realpath(os.path.normpath(os.path.join(project, path))) for path in paths)


def is_accepted(grants: Grants, root: Path) -> bool:
    """Sets are not joined: a secret from one and a host from another would be a way out that nobody accepted."""
    accepted = (Grants.from_json(json.loads(path.read_bytes())) for path in project_state(root).glob("grants/*.json"))
    return not grants or any(map(grants.within, accepted))


def require(plan: Plan, root: Path, source: str, accepts: Callable[[Grants], bool], remedy: str) -> None:
    """Returns only if the plan's grants are accepted for this project, from before or by `accepts` now."""
    grants = Grants.of(plan, root)
    if not grants or is_accepted(grants, root):
        return
    if not accepts(grants):
        listed = "".join(f"  {line!r}\n" if "\n" in line else f"  {line}\n" for line in grants.lines())
        raise MeaError(f"{source} asks for grants that you have not accepted for this project:\n{listed}{remedy}")
    text = json.dumps(grants.to_json())
    path = make_project_state(root) / "grants" / f"{hashlib.sha256(text.encode()).hexdigest()[:20]}.json"
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(f".{os.urandom(4).hex()}").open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)
