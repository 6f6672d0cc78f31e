"""The command that opens a run's tree in a sandbox."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import MeaError
from . import flags, output

if TYPE_CHECKING:
    from ..plans.models import Contract
    from ..state import State
    from ..worker import Result
    from .subject import Subject

_INTERACTIVE = "if command -v bash >/dev/null; then exec bash --norc; else exec sh; fi"


def shell(
    words: Annotated[list[str] | None, Argument(metavar="[RUN] [CONTRACT] [-- COMMAND]", show_default=False)] = None,
    attempt: Annotated[int | None, Option("--attempt", metavar="N", min=1, help="Default: the last.")] = None,
    project: flags.Project = ".",
) -> int:
    """Open what an attempt left, or a run's head, in its sandbox.

    Changes are thrown away, and there are no secrets. The exit status is the command's.
    """
    from .. import checks
    from ..wording import tail
    from .subject import find_subject, require_attempt

    names, command = _split(words or [])
    first, second, *_ = *names, None, None
    subject = find_subject(first, second, project)
    require_attempt(subject, attempt)
    tree, contract, what = _choose(subject, attempt)
    if not command:
        output.tell([[(f"This is {what}. Changes are thrown away when you leave.", "faint")]])
    result = _open(subject.state, tree, contract, command or _INTERACTIVE)
    if not (outcome := result.outcome):
        raise MeaError(result.fault)
    if result.in_setup or outcome.exit_code is None:
        ending = checks.ending(outcome, result.finished - result.started)
        raise MeaError(f"The {'setup' if result.in_setup else 'shell'} {ending}.\n{tail(outcome.output)}")
    return outcome.exit_code


def _split(words: list[str]) -> tuple[list[str], str]:
    """The parser drops `--`, so its place is taken from the command line. One word after it is a line for the shell."""
    import shlex

    cut = len(words) - (len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0)
    names, command = words[:cut], words[cut:]
    if len(names) > 2:
        raise MeaError("`mea shell` takes a run and a contract. Put `--` before a command.")
    return names, command[0] if len(command) == 1 else shlex.join(command)


def _choose(subject: "Subject", number: int | None) -> "tuple[str, Contract | None, str]":
    from ..plans.models import Contract
    from ..wording import some
    from .subject import attempts_of

    if not subject.records:
        return subject.state.head, None, f"the head of run {subject.folder.id}"
    if len(subject.records) > 1:
        raise MeaError(f"Name one of these contracts: {some([record.terms.id for record in subject.records])}.")
    terms, attempts = subject.records[0].terms, attempts_of(subject.records[0], number)
    if not attempts:
        raise MeaError(f"{terms.id} never ran. Leave its name out to open the run's head.")
    contract, last = Contract.model_validate({**terms.spec, "id": terms.id}), attempts[-1]
    if tree := last.branch or (last.captured and last.captured[1]):
        return tree, contract, f"what attempt {last.number} of {terms.id} left"
    return last.base, contract, f"what attempt {last.number} of {terms.id} started from, since its change was not kept"


def _open(state: "State", tree: str, contract: "Contract | None", command: str) -> "Result":
    import contextlib

    from ...sandbox.backends import open_sandbox
    from ...sandbox.store import Store
    from ...sandbox.trees import Trees
    from ..home import home, make_project_state
    from ..jobs import Jobs
    from ..session import plain_errors
    from ..terms import restored_plan
    from ..views import Scope, Views
    from ..worker import Worker

    opened = state.opened
    plan, folder = restored_plan(state)[0], make_project_state(opened.project)
    with plain_errors(), contextlib.ExitStack() as stack:
        trees = Trees(stack.enter_context(contextlib.closing(Store(folder))))
        views = Views(trees, opened.project, opened.tree, opened.survey, plan)
        jobs = Jobs(plan, opened.options, opened.project, opened.tree, opened.survey)
        sandbox = open_sandbox(opened.sandbox, home(), opened.project, image=opened.options.image)
        stack.callback(sandbox.close)
        worker = stack.enter_context(contextlib.closing(Worker(jobs.site, trees, sandbox, folder, "local")))
        scope = views.scope(contract) if contract else Scope()
        return worker.work(jobs.for_shell(command, contract, scope, views.for_executor(scope, tree)))
