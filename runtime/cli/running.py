"""The commands that start a run."""

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import MeaError
from ..quantities import seconds
from . import flags, output

if TYPE_CHECKING:
    from pathlib import Path

    from ..grants import Grants
    from ..plans.models import Plan

_FOREIGN_PLACEHOLDER = re.compile(r"(?<!\$)\{(?:f|file|filename|name|path)?\}")


def plan_path(plan: str, project: str) -> str:
    """With `-C`, a plan that is not in the current folder may be in the project's."""
    inside = os.path.join(project, plan)
    return inside if not os.path.exists(plan) and os.path.exists(inside) else plan


def _accept(plan: "Plan", source: str, project: str, accept_grants: bool) -> None:
    """Returns once the user has accepted the grants of a plan that came from a file."""
    from ..grants import require
    from ..home import project_root

    def ask(grants: "Grants") -> bool:
        return accept_grants or output.confirm("Accept these for this project?", f"{source} asks for:", grants.lines())

    require(
        plan, project_root(project), source, ask, "Nothing was run. If you trust it with them, add `--accept-grants`."
    )


def _checks(commands: list[str] | None, scratch: bool) -> list[dict[str, object]]:
    return [{"run": command, "scratch": scratch or None} for command in commands or ()]


def run(
    plan: Annotated[
        str | None, Argument(metavar="[PLAN]", help="A TOML or JSON file. With --task: mea.toml, if there.")
    ] = None,
    *,
    project: flags.Project = ".",
    running: flags.Running,
    no_reuse: flags.NoReuse = False,
    limit: flags.Limit = None,
    guards: flags.Guards = None,
    scratch: flags.Scratch = False,
    accept_grants: flags.AcceptGrants = False,
    dashboard: Annotated[
        bool, Option("--dashboard/--no-dashboard", show_default=False, help="Watch the run in a browser.")
    ] = False,
    as_json: flags.Json = False,
    task: Annotated[
        str | None, Option("--task", metavar="TEXT|@FILE", help="Have a Manager write the contracts.")
    ] = None,
    agent: Annotated[
        str | None,
        Option(
            "--agent", metavar="NAME", help="claude_code, codex, opencode, openclaw, hermes, acp, command or builtin."
        ),
    ] = None,
    model: Annotated[str | None, Option("--model", metavar="NAME", help="Default: the agent's own.")] = None,
    effort: Annotated[
        str | None, Option("--reasoning-effort", "--effort", metavar="LEVEL", help="Passed to the agent.")
    ] = None,
    agent_command: Annotated[
        str | None, Option("--agent-command", metavar="CMD", help="For `acp` and `command`.")
    ] = None,
    base_url: Annotated[str | None, Option("--base-url", metavar="URL", help="Where the model is.")] = None,
    key_env: Annotated[str | None, Option("--key-env", metavar="NAME", help="The variable that holds its key.")] = None,
    api_key: Annotated[str | None, Option("--api-key", hidden=True)] = None,
    mcp_config: Annotated[
        list[str] | None,
        Option(
            "--mcp-config",
            "--claude-mcp-config",
            "--codex-mcp-config",
            metavar="FILE",
            help="MCP servers for the Executor and the Auditor.",
        ),
    ] = None,
    mounts: Annotated[
        list[str] | None, Option("--mount", "--mcp-add-dir", metavar="PATH", help="Show a host path, read-only.")
    ] = None,
    manager_agent: Annotated[str | None, Option("--manager-agent", hidden=True)] = None,
    manager_model: Annotated[str | None, Option("--manager-model", hidden=True)] = None,
    manager_effort: Annotated[str | None, Option("--manager-reasoning-effort", hidden=True)] = None,
    manager_timeout: Annotated[float | None, Option("--manager-timeout", hidden=True)] = None,
    executor_agent: Annotated[str | None, Option("--executor-agent", "--cli-executor-agent", hidden=True)] = None,
    executor_model: Annotated[str | None, Option("--executor-model", "--cli-executor-model", hidden=True)] = None,
    executor_effort: Annotated[
        str | None, Option("--executor-reasoning-effort", "--cli-executor-reasoning-effort", hidden=True)
    ] = None,
    executor_timeout: Annotated[
        float | None, Option("--executor-timeout", "--cli-executor-timeout", hidden=True)
    ] = None,
    auditor_agent: Annotated[str | None, Option("--auditor-agent", "--cli-auditor-agent", hidden=True)] = None,
    auditor_model: Annotated[str | None, Option("--auditor-model", "--cli-auditor-model", hidden=True)] = None,
    auditor_effort: Annotated[
        str | None, Option("--auditor-reasoning-effort", "--cli-auditor-reasoning-effort", hidden=True)
    ] = None,
    auditor_timeout: Annotated[float | None, Option("--auditor-timeout", "--cli-auditor-timeout", hidden=True)] = None,
    max_rounds: flags.MaxRounds = None,
    max_tokens: flags.MaxTokens = None,
    max_cost: flags.MaxCost = None,
    max_time: flags.MaxTime = None,
    workspace: Annotated[str | None, Option("--workspace", hidden=True)] = None,
    runs_root: Annotated[str | None, Option("--runs-root", hidden=True)] = None,
) -> int:
    """Run a plan or a task, and apply the work that passes its checks.

    For one role alone: --manager-agent, --executor-model, --auditor-reasoning-effort, --executor-timeout and so on.
    """
    from ..home import project_root
    from . import tasking
    from .driving import conclude, start

    project = workspace or project
    if runs_root:
        os.environ["MEA_HOME"] = runs_root
    roles = {
        "manager": tasking.role(manager_agent, manager_model, manager_effort, manager_timeout),
        "executor": tasking.role(executor_agent, executor_model, executor_effort, executor_timeout, mcp_config),
        "auditor": tasking.role(auditor_agent, auditor_model, auditor_effort, auditor_timeout, mcp_config),
    }
    access = {"command": agent_command, "base_url": base_url, "key_env": tasking.key_variable(key_env, api_key)}
    given = {
        "task": {"text": task and tasking.text_or_file(task), "max_rounds": max_rounds},
        "agents": tasking.role(agent, model, effort, None) | access | roles,
        "budget": {"tokens": max_tokens, "cost": max_cost, "seconds": max_time and seconds(max_time)},
        "defaults": {"mounts": mounts and [os.path.abspath(path) for path in mounts]},
        "guards": _checks(guards, scratch),
    }
    source = plan_path(plan, project) if plan else tasking.config_of(project, task)
    loaded = tasking.assemble(
        source, given, lambda written: _accept(written, plan or tasking.CONFIG, project, accept_grants)
    )
    options = running.options(loaded, reuse=not no_reuse)
    with contextlib.ExitStack() as watching:
        if dashboard:
            from ..service import dashboard_for

            output.tell([["Dashboard: ", watching.enter_context(dashboard_for(project_root(project)))]])
        status = conclude(*start(loaded, project, options, limit), as_json=as_json)
        if dashboard and os.isatty(0):
            output.tell([["The dashboard stays open until you press Enter."]])
            sys.stdin.readline()
    return status


def map_files(
    globs: Annotated[
        list[str], Argument(metavar="GLOB...", help="The files, from the project's root. Quote it: 'src/**/*.py'.")
    ],
    command: Annotated[str, Option("--run", metavar="CMD", help="The command to run for each file.")],
    checks: Annotated[list[str], Option("--check", metavar="CMD", help="Must pass on each result. Repeatable.")],
    guards: flags.Guards = None,
    scratch: flags.Scratch = False,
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
    timeout: Annotated[str | None, Option("--timeout", metavar="TIME", help="For each command. Default: 30m.")] = None,
    *,
    project: flags.Project = ".",
    running: flags.Running,
    limit: flags.Limit = None,
    as_json: flags.Json = False,
) -> int:
    """Run one command on each matching file, with no plan file.

    {item}, {stem} and {dir} stand for the file, and are quoted for the shell:

    \b
      mea map 'src/**/*.py' --run 'ruff format {item}' --check 'ruff format --check {item}'
    """
    from ..home import project_root
    from ..plans.file import parse_plan
    from ..plans.placeholders import PLACEHOLDER
    from .driving import conclude, start

    if not PLACEHOLDER.search(command) and (found := _FOREIGN_PLACEHOLDER.search(command)):
        raise MeaError(f"--run has {found[0]}, which is not filled in. Write {{item}} for the file.")
    root = project_root(project)
    globs = [glob.removeprefix(f"{root}/") for glob in globs]
    contract = {
        "id": "map",
        "each": globs[0] if len(globs) == 1 else globs,
        "exclude": exclude or None,
        "run": command,
        "checks": _checks(checks, scratch),
        "writes": writes or ["{item}"],
        "reads": reads,
        "network": network,
        "timeout": timeout,
    }
    loaded = parse_plan({"guards": _checks(guards, scratch), "contract": [contract]})
    if len(globs) > 1:
        each = tuple(_as_entry(glob, root) for glob in globs)
        loaded = loaded.model_copy(update={"contracts": (loaded.contracts[0].model_copy(update={"each": each}),)})
    return conclude(*start(loaded, root, running.options(), limit), as_json=as_json)


def _as_entry(word: str, root: "Path") -> str:
    """Among several words, one with a wildcard is a pattern, unless it is the name of something in the project."""
    from ...scheduler.paths import escape
    from ..plans.expand import Glob
    from ..plans.values import pattern

    if "*" not in word and "?" not in word:
        return word
    try:
        return Glob(pattern(escape(word) if os.path.lexists(root / word) else word))
    except ValueError as error:
        raise MeaError(str(error)) from None
