"""The commands that act on a run that exists."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..wording import UNDONE
from . import flags, output

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..home import RunFolder
    from ..inbox import Message
    from ..state import State


def _find(run: str | None, project: str) -> "RunFolder":
    from ..home import find_run, project_root

    return find_run(run, project_root(project))


def resume(
    run: flags.RunId = None,
    failed: Annotated[
        bool, Option("--failed", help="Try again what did not land, on the folder as it is now.")
    ] = False,
    repeat: Annotated[
        list[str] | None, Option("--repeat", metavar="CONTRACT", help="Run it again even if it may have acted outside.")
    ] = None,
    jobs: Annotated[
        int | None, Option("-j", "--jobs", metavar="N", min=1, max=4096, help="Default: the run's own.")
    ] = None,
    ray: Annotated[str | None, Option("--ray", metavar="local|ADDRESS|none", help="Default: the run's own.")] = None,
    max_rounds: flags.MaxRounds = None,
    max_tokens: flags.MaxTokens = None,
    max_cost: flags.MaxCost = None,
    max_time: flags.MaxTime = None,
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> int:
    """Go on with a run that was interrupted or cancelled. It keeps its own settings."""
    from ..quantities import seconds
    from ..resumption import Resumption
    from .driving import conclude, go_on

    budget = {
        "max_rounds": max_rounds,
        "max_tokens": max_tokens,
        "max_cost": max_cost,
        "max_seconds": max_time and seconds(max_time),
    }
    how = Resumption(
        failed=failed,
        repeat=tuple(repeat or ()),
        jobs=jobs,
        ray=ray,
        budget={name: value for name, value in budget.items() if value},
    )
    folder, state = go_on(_find(run, project), how)
    status = conclude(folder, state, as_json=as_json)
    return 0 if state.purpose == "undo" and state.reason == UNDONE else status


def apply(
    run: flags.RunId = None,
    branch: Annotated[
        str | None, Option("--branch", metavar="NAME", help="Make a git branch, and leave the folder alone.")
    ] = None,
    partial: Annotated[bool, Option("--partial", help="Apply what is verified of a run that was --atomic.")] = False,
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> int:
    """Write a run's verified work to the project. Your edits since are kept."""
    from ..resumption import Resumption
    from .driving import conclude, go_on

    folder, state = go_on(_find(run, project), Resumption("apply", branch=branch, partial=partial))
    status = conclude(folder, state, as_json=as_json)
    return 1 if status and (state.applied or state.branched) else status


def undo(run: flags.RunId = None, project: flags.Project = ".", as_json: flags.Json = False) -> int:
    """Take a run's changes out of the project. Your edits since are kept."""
    from ..resumption import Resumption
    from .driving import conclude, go_on

    folder, state = go_on(_find(run, project), Resumption("undo"))
    status = conclude(folder, state, as_json=as_json)
    return 0 if state.reason == UNDONE else status


def cancel(run: flags.RunId = None, project: flags.Project = ".", as_json: flags.Json = False) -> None:
    """Stop a run and its sandboxes. It can be resumed."""
    from ..control import cancel_run
    from ..reports.report import load_report

    cancel_run(folder := _find(run, project))
    if as_json:
        output.show_report(folder)
    elif (report := load_report(folder, evidence=False)).status == "cancelled" and report.reason != UNDONE:
        output.show([[f"Run {folder.id} is cancelled. `mea resume {folder.id}` goes on from here."]])
    else:
        output.show([[f"Run {folder.id} had already ended: {UNDONE if report.reason == UNDONE else report.status}."]])


def answer(
    words: Annotated[list[str], Argument(metavar="[RUN] TEXT", help="The answer; for an approval, yes or no.")],
    question: Annotated[
        str | None, Option("--to", metavar="ID", help="The question or its contract, if several are open.")
    ] = None,
    lasts: Annotated[str, Option("--for", metavar="TIME", help="How long an approval holds.")] = "1h",
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> int:
    """Answer a run's question, and go on with the run."""
    from ..control import reply
    from ..quantities import seconds

    return _send(words, project, lambda state, text: reply(state, question, text, seconds(lasts)), as_json=as_json)


def amend(
    words: Annotated[list[str], Argument(metavar="[RUN] TEXT|@FILE", help="What is to change in the task.")],
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> int:
    """Change a run's task, during the run or after it."""
    from ..control import amendment
    from .tasking import text_or_file

    return _send(words, project, lambda state, text: amendment(state, text_or_file(text)), as_json=as_json)


def _send(words: list[str], project: str, message: "Callable[[State, str], Message]", *, as_json: bool) -> int:
    """Give a message to the run's driver, or else become its driver."""
    from ..control import deliver
    from ..home import runs
    from ..ledger import read_state
    from ..resumption import Resumption
    from .driving import conclude, go_on

    # A short word could be the end of some run's id by chance.
    names_run = len(words) > 1 and len(words[0]) >= 5 and any(folder.id.endswith(words[0]) for folder in runs())
    folder = _find(words[0] if names_run else None, project)
    if not deliver(folder, message(read_state(folder.ledger), " ".join(words[names_run:]))):
        return conclude(*go_on(folder, Resumption()), as_json=as_json)
    output.tell([[f"Run {folder.id} has it, and goes on."]])
    if as_json:
        output.show_report(folder)
    return 0
