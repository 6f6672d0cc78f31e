"""The command that serves the API and the dashboard."""

import contextlib
from typing import Annotated, Any

from typer import Option

from . import flags, output


def _many(name: str, metavar: str, meaning: str) -> Any:
    return Option(name, metavar=metavar, help=f"{meaning} Repeatable.")


def serve(
    host: Annotated[str, Option("--host", metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", metavar="P", min=0, max=65535, help="0 takes a free one.")] = 8632,
    runs: Annotated[int, Option("--runs", metavar="N", min=1, max=1024, help="Runs at once. The rest queue.")] = 2,
    project: flags.Project = ".",
    projects: Annotated[
        list[str] | None, _many("--allow-project", "DIR", "A folder that projects may be in. Default: the project.")
    ] = None,
    secrets: Annotated[
        list[str] | None, _many("--allow-secret", "NAME[=URL|plain]", "A variable that runs may use as a secret.")
    ] = None,
    mounts: Annotated[list[str] | None, _many("--allow-mount", "PATH", "A host path that runs may mount.")] = None,
    network: Annotated[list[str] | None, _many("--allow-network", "HOST", "A host that runs may reach.")] = None,
    images: Annotated[list[str] | None, _many("--allow-image", "NAME", "An image that contracts may name.")] = None,
    agents: Annotated[
        list[str] | None, _many("--allow-agent", "NAME", "An agent that may use this machine's key or login.")
    ] = None,
    names: Annotated[list[str] | None, _many("--name", "HOST", "A name that clients call the service by.")] = None,
    jobs: flags.Jobs = None,
    sandbox: flags.Sandbox = "auto",
    image: flags.Image = None,
    ray: flags.Ray = None,
) -> None:
    """Serve the HTTP API and the dashboard.

    Clients need the token: MEA_TOKEN, or else a new one that is shown as a link.
    """
    from ..api import as_options
    from ..home import project_root
    from ..service.policy import Policy, allowed_grants
    from ..service.server import chosen_token, opened
    from ..wording import count

    as_options(settings := {"jobs": jobs, "sandbox": sandbox, "image": image, "ray": ray})
    policy = Policy(
        projects=tuple(str(project_root(folder)) for folder in projects or [project]),
        settings=settings,
        grants=allowed_grants(secrets or [], mounts or [], network or []),
        images=frozenset(images or ()),
        agents=frozenset(agents or ()),
        shows_all=not projects,
    )
    token = chosen_token()
    with opened(policy, host, port, runs, token, names or ()) as server:
        # The operator's own token is kept out of the log.
        output.show([["mea is serving at ", (server.address if token else server.link, "strong")]])
        allowed = [*(f"project  {folder}" for folder in policy.projects), *policy.grants.lines()]
        allowed += [*(f"agent    {name}" for name in agents or ()), *(f"image    {name}" for name in images or ())]
        output.tell([["Submitted runs may use:"], *([f"  {line}"] for line in allowed)])
        with contextlib.suppress(KeyboardInterrupt):
            server.listen()
        queue = server.desk.queue
        if queue.under_way:
            output.tell([[f"Still going: {count(queue.under_way, 'run')}. `mea cancel RUN` ends one."]])
        if queue.waiting:
            output.tell([[f"Kept in the queue for the next `mea serve`: {count(queue.waiting, 'run')}."]])
