"""The commands that look after a machine: its sandboxes, and the room that mea takes."""

from typing import Annotated

from typer import Argument, Option

from . import flags, output


def doctor(
    sandbox: Annotated[
        str, Option("--sandbox", metavar="bwrap|docker[:RUNTIME]", show_default=False, help="Examine only this one.")
    ] = "auto",
    image: flags.Image = None,
    ray: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="Examine each node of a Ray cluster instead.")
    ] = None,
    as_json: flags.Json = False,
) -> int:
    """Test the sandboxes on this machine. Each failure comes with its remedy."""
    from ...sandbox.backends import check_choice
    from ..session import plain_errors
    from .doctor import doctor_here

    with plain_errors():
        check_choice(sandbox)
    if ray:
        from .doctornodes import doctor_nodes

        return doctor_nodes(ray, sandbox, image, as_json)
    return doctor_here(sandbox, image, as_json)


def gc(
    named: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Only these runs, whatever their age.")
    ] = None,
    older_than: Annotated[
        str, Option("--older-than", metavar="TIME", help="Remove runs and caches unused this long.")
    ] = "14d",
    max_size: Annotated[
        str | None, Option("--max-size", metavar="SIZE", help="Then remove the oldest, down to this size.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Remove runs with unapplied work too.")] = False,
    erase_logs: Annotated[
        bool, Option("--erase-logs", help="Keep the runs, and erase their logs and prompts.")
    ] = False,
    everywhere: Annotated[bool, Option("--all", help="Every project.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say which runs are old enough to go.")] = False,
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> int:
    """Remove leftovers, old runs and caches. Unapplied work stays."""
    from dataclasses import asdict

    from pydantic import ByteSize

    from ..cleanup import Policy, collect
    from ..home import find_run, home, project_root, project_state
    from ..quantities import seconds, size
    from ..session import plain_errors
    from ..wording import count, some

    root = project_root(project)
    folders = list(dict.fromkeys(find_run(run, root) for run in named or ()))
    projects = {folder.project_state for folder in folders} or {project_state(root)}
    projects = home().glob("projects/*/") if everywhere else filter(lambda path: path.exists(), projects)
    policy = Policy(
        seconds(older_than), None if max_size is None else size(max_size), folders, force, erase_logs, dry_run
    )
    with plain_errors():
        done = collect(sorted(projects), policy)
    if as_json:
        output.show_json(asdict(done))
    else:
        verbs = ("Erased the logs of", "Would erase the logs of") if erase_logs else ("Removed", "Would remove")
        verb, runs = verbs[dry_run], done.erased or done.removed
        rows = [[f"Kept {run}: {why}."] for run, why in done.kept.items()]
        rows.append([f"{verb} {count(len(runs), 'run')}" + (f": {some(runs)}." if runs else ".")])
        freed, left = (
            ByteSize(number).human_readable(decimal=True, separator=" ") for number in (done.freed, done.size)
        )
        output.show([*rows, [f"{left} in use." if dry_run else f"Freed {freed}; {left} in use."]])
    return 1 if folders and done.kept else 0
