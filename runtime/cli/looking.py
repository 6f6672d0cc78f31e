"""The commands that look at one run."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import MeaError
from . import flags, output

if TYPE_CHECKING:
    from ..home import RunFolder

_Contract = Annotated[
    str | None, Argument(metavar="[CONTRACT]", help="A contract, an `each` or one of its items. RUN may be left out.")
]


def report(
    run: flags.RunId = None,
    project: flags.Project = ".",
    everything: flags.Everything = False,
    as_json: flags.Json = False,
    html: Annotated[bool, Option("--html", help="Print the dashboard's view of it, as one page to share.")] = False,
    junit: Annotated[bool, Option("--junit", help="Print JUnit XML, for a CI system.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")] = False,
) -> None:
    """Show what landed in a run, what didn't, and why."""
    from ..home import find_run, project_root
    from ..ledger import read_state
    from ..reports.report import load_report
    from .summary import summarise

    if as_json + html + junit + markdown > 1:
        raise MeaError("Choose one of --json, --html, --junit and --markdown.")
    folder = find_run(run, project_root(project))
    if html or junit or markdown:
        output.show_bytes(_exported(folder, html=html, junit=junit).encode())
        return
    if as_json:
        output.show_report(folder)
        return
    state = read_state(folder.ledger)
    # An open run may end at any moment, which `load_report` allows for when it reads the ledger itself.
    loaded = load_report(folder, None if state.status == "running" else state, evidence=False)
    output.show(summarise(folder, state, loaded, everything=everything))


def _exported(folder: "RunFolder", *, html: bool, junit: bool) -> str:
    from ..reports.report import load_report

    if html:
        from ..reports.page import page
        from ..session import plain_errors

        with plain_errors():
            return page(folder)
    from ..reports.junit import junit as as_junit
    from ..reports.markdown import markdown

    return (as_junit if junit else markdown)(load_report(folder))


def logs(
    run: flags.RunId = None,
    contract: _Contract = None,
    attempt: Annotated[int | None, Option("--attempt", metavar="N", min=1, help="Only this attempt.")] = None,
    failed: Annotated[bool, Option("--failed", help="Only what did not land.")] = False,
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> None:
    """Show the output of a run's commands and checks."""
    from .logs import show_logs
    from .subject import find_subject, require_attempt

    subject = find_subject(run, contract, project)
    require_attempt(subject, attempt)
    show_logs(subject, attempt, failed=failed, as_json=as_json)


def diff(
    run: flags.RunId = None,
    contract: _Contract = None,
    attempt: Annotated[
        int | None, Option("--attempt", metavar="N", min=1, help="Default: the last that left a change.")
    ] = None,
    project: flags.Project = ".",
    as_json: flags.Json = False,
) -> None:
    """Show what a run changed, or what one contract did or tried.

    Piped, it is a patch for `git apply`.
    """
    from .diffs import show_diff
    from .subject import find_subject, require_attempt

    subject = find_subject(run, contract, project)
    require_attempt(subject, attempt)
    show_diff(subject, attempt, as_json=as_json)
