"""What the operator lets a submitted run use."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..agents.access import resolve
from ..errors import MeaError
from ..grants import Grants, is_accepted, is_below
from ..home import home, project_root
from ..plans.models import Plan
from ..roles.settings import in_use
from .errors import ForbiddenError

TOKEN_VARIABLE = "MEA_TOKEN"


@dataclass(frozen=True)
class Policy:
    projects: tuple[str, ...]
    """Folders, with links resolved. A relative path in a request starts from the first."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The operator's flags for every run. `jobs` is the most that one may have."""
    grants: Grants = field(default_factory=Grants)
    images: frozenset[str] = frozenset()
    agents: frozenset[str] = frozenset()
    """Those that may use the key or login that they find on this machine."""
    shows_all: bool = False
    """Runs of other projects can be looked at, though not acted on."""
    personal: bool = False
    """The one user is the operator, so what they have accepted for a project is allowed too."""

    def shows(self, project: str | Path) -> bool:
        return self.shows_all or is_below(os.fspath(project), frozenset(self.projects))

    def path(self, given: str | Path, start: str | Path | None = None) -> Path:
        """Refused before it is known to exist, so that an answer tells nothing about the rest of the machine."""
        try:
            real = os.path.realpath(os.path.join(start or self.projects[0], given))
        except ValueError:
            raise MeaError(f"{os.fspath(given)!r} is not a valid path.") from None
        if not is_below(real, frozenset(self.projects)) or Path(real).is_relative_to(home()):
            raise ForbiddenError(
                f"{given} is outside the folders that this service may use: {', '.join(self.projects)}. "
                "The operator adds one with `--allow-project`."
            )
        return Path(real)

    def project(self, given: str | Path) -> Path:
        if not os.path.isdir(path := self.path(given)):
            raise MeaError(f"The project {given} is not a folder.")
        return project_root(path)

    def admit(self, plan: Plan, root: Path) -> None:
        if self.project(root) != root:
            raise ForbiddenError(f"The project {root} has become a link to another folder. Submit the run again.")
        grants = Grants.of(plan, root)
        if not grants.within(self.grants) and not (self.personal and is_accepted(grants, root)):
            listed = "".join(
                f"\n  {line}" for one in _each(grants) if not one.within(self.grants) for line in one.lines()
            )
            remedy = (
                "Start it once with `mea run`, which asks you to accept them."
                if self.personal
                else "The operator allows them with `--allow-secret`, `--allow-mount` and `--allow-network`."
            )
            raise ForbiddenError(f"The plan asks for more than this service allows:{listed}\n{remedy}")
        if not self.personal:
            self._admit_images(plan)
            self._admit_agents(plan)

    def _admit_agents(self, plan: Plan) -> None:
        """An agent's usual key is no grant: on the command line it is the user's own. Here it is the operator's."""
        for settings in in_use(plan):
            if settings.key_env or settings.agent in self.agents:
                continue
            access = resolve(settings)
            if access and access.key and (access.source, access.upstream) not in self.grants.secrets:
                raise ForbiddenError(
                    f"The agent {settings.agent} would use the service's own key. "
                    f"The operator allows that with `--allow-agent {settings.agent}`."
                )

    def _admit_images(self, plan: Plan) -> None:
        images = {contract.image for contract in plan.demands if contract.image} - {self.settings.get("image")}
        if refused := sorted(images - self.images):
            raise ForbiddenError(f"The plan uses the image {refused[0]}. The operator allows it with `--allow-image`.")


def _each(grants: Grants) -> list[Grants]:
    return [
        *(Grants(secrets=frozenset([secret])) for secret in sorted(grants.secrets, key=str)),
        *(Grants(mounts=frozenset([mount])) for mount in sorted(grants.mounts)),
        *(Grants(network=frozenset([host])) for host in sorted(grants.network)),
    ]


def allowed_grants(secrets: list[str], mounts: list[str], network: list[str]) -> Grants:
    """From the operator's flags. A secret is `NAME`, `NAME=URL` or `NAME=plain`."""
    from ...sandbox.gateway.hosts import parse

    try:
        return Grants(
            frozenset(map(_secret, secrets)),
            frozenset(os.path.realpath(os.path.expanduser(mount)) for mount in mounts),
            frozenset(str(parse(host)) for host in network),
        )
    except ValueError as error:
        raise MeaError(f"A secret or host to allow is wrong: {error}.") from None


def _secret(flag: str) -> tuple[str, str | None]:
    from ..plans.file import stored_plan
    from ..plans.values import url
    from ..secrets import api_for

    name, _, use = flag.partition("=")
    if name == TOKEN_VARIABLE:
        raise MeaError(f"{name} is the service's own token, which no run may have.")
    if not os.environ.get(name):
        raise MeaError(f"The secret {name} is not set. Export it before you start `mea serve`.")
    if use:
        return name, None if use == "plain" else url(use)
    api = api_for(name, stored_plan({}))
    if not (api and api.upstream):
        raise MeaError(f"Say where the secret {name} may go: `{name}=URL`, or `{name}=plain` if commands may read it.")
    return name, api.upstream
