"""The commands that start a run."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import flags, output

if TYPE_CHECKING:
    from ..grants import Grants
    from ..plan import Plan


def plan_path(plan: str, project: str) -> str:
    """With `-C`, a plan that is not in the current folder may be in the project's."""
    inside = os.path.join(project, plan)
    return inside if not os.path.exists(plan) and os.path.exists(inside) else plan


def granted_plan(plan: str, project: str, accept_grants: bool) -> "Plan":
    """A plan file whose grants the user has accepted."""
    from ..grants import require
    from ..home import project_root
    from ..planfile import load_plan

    loaded = load_plan(plan_path(plan, project))
    remedy = "Nothing was run. If you trust it with them, add `--accept-grants`."
    require(loaded, project_root(project), plan, lambda grants: accept_grants or _ask(plan, grants), remedy)
    return loaded


def _ask(plan: str, grants: "Grants") -> bool:
    if not (os.isatty(0) and sys.stderr.isatty()):
        return False
    output.tell([[(f"{plan} asks for:", "warn")], *([f"  {line}"] for line in grants.lines())])
    print("Accept these for this project? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def run(
    plan: flags.PlanFile,
    project: flags.Project = ".",
    jobs: flags.Jobs = None,
    sandbox: flags.Sandbox = "auto",
    snapshots: flags.Snapshots = None,
    image: flags.Image = None,
    ray: flags.Ray = None,
    no_apply: flags.NoApply = False,
    atomic: flags.Atomic = False,
    limit: flags.Limit = None,
    accept_grants: flags.AcceptGrants = False,
    as_json: flags.Json = False,
) -> int:
    """Run a plan, and apply the work that passes its checks."""
    from ..api import as_options
    from .driving import conclude, start

    where = {"jobs": jobs, "sandbox": sandbox, "snapshots": snapshots, "image": image, "ray": ray}
    options = as_options({**where, "apply": not no_apply, "atomic": atomic, "limit": limit})
    return conclude(*start(granted_plan(plan, project, accept_grants), project, options, limit), as_json=as_json)


def map_files(
    globs: Annotated[
        list[str], Argument(metavar="GLOB", help="The files, from the project's root. Quote it: 'src/**/*.py'.")
    ],
    command: Annotated[str, Option("--run", metavar="CMD", help="The command to run for each file.")],
    checks: Annotated[list[str], Option("--check", metavar="CMD", help="Must pass on each result. Repeatable.")],
    guards: Annotated[
        list[str] | None, Option("--guard", metavar="CMD", help="Must pass on every tree that lands. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option("--exclude", metavar="GLOB", help="Files to leave out. Repeatable.")
    ] = None,
    writes: Annotated[
        list[str] | None, Option("--writes", metavar="GLOB", help="What each may change. Repeatable. Default: {item}.")
    ] = None,
    reads: Annotated[
        list[str] | None, Option("--reads", metavar="GLOB", help="What each depends on. Repeatable.")
    ] = None,
    network: Annotated[
        list[str] | None, Option("--network", metavar="HOST", help="A host that each command may reach. Repeatable.")
    ] = None,
    timeout: Annotated[float | None, Option("--timeout", metavar="SECONDS", help="For each command.")] = None,
    project: flags.Project = ".",
    jobs: flags.Jobs = None,
    sandbox: flags.Sandbox = "auto",
    snapshots: flags.Snapshots = None,
    image: flags.Image = None,
    ray: flags.Ray = None,
    no_apply: flags.NoApply = False,
    atomic: flags.Atomic = False,
    limit: flags.Limit = None,
    as_json: flags.Json = False,
) -> int:
    """Run one command on each matching file, with no plan file.

    {item}, {stem} and {dir} stand for the file, and are quoted for the shell:

    \b
      mea map 'src/**/*.py' --run 'ruff format {item}' --check 'ruff format --check {item}'
    """
    from ..api import as_options
    from ..planfile import parse_plan
    from .driving import conclude, start

    contract = {
        "id": "map",
        "each": globs[0] if len(globs) == 1 else globs,
        "exclude": exclude or None,
        "run": command,
        "checks": checks,
        "writes": writes or ["{item}"],
        "reads": reads,
        "network": network,
        "timeout": timeout,
    }
    loaded = parse_plan({"guards": guards, "contract": [contract]}, "mea map")
    where = {"jobs": jobs, "sandbox": sandbox, "snapshots": snapshots, "image": image, "ray": ray}
    options = as_options({**where, "apply": not no_apply, "atomic": atomic, "limit": limit})
    return conclude(*start(loaded, project, options, limit), as_json=as_json)
