"""The command that runs the demo, and tells its story."""

import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import flags, output
from .output import Row, column, padded

if TYPE_CHECKING:
    from ..demo import Claim

_WIDTH = 76


def demo(
    sandbox: flags.Sandbox = "auto",
    snapshots: flags.Snapshots = None,
    image: flags.Image = None,
    ray: flags.Ray = None,
    as_json: flags.Json = False,
) -> int:
    """See why mea exists, on a small example in a temporary folder.

    It takes a few seconds, and needs no key, daemon or network.
    """
    from .. import demo as example
    from ..api import as_plan
    from ..reports.report import load_report
    from .driving import CANCELLED, start

    options = flags.Running(len(example.TASKS), sandbox, snapshots, image, ray).options()
    say = output.tell if as_json else output.show
    say(_opening(example.OPENING, example.TASKS))
    with example.project() as root:
        folder, state = start(as_plan(example.PLAN), root, options)
        report = load_report(folder, state)
        claims = [] if report.status == "cancelled" else example.claims(report, folder)
    ok = bool(claims) and all(claim.holds for claim in claims)
    if as_json:
        output.show_json({"ok": ok, "claims": [claim._asdict() for claim in claims], **report.model_dump()})
    if not claims:
        return CANCELLED
    if not output.is_terminal(sys.stderr):
        output.tell([[]])
    say(_story(claims))
    say(
        _wrapped(example.CLOSING)
        if ok
        else [[("The demo did not go as it should; --json has the full report.", "bad")]]
    )
    if ok:
        say([[], ["Try it on a project of yours:"], ["  ", (example.NEXT, "note")]])
    return 0 if ok else 1


def _wrapped(text: str, indent: str = "") -> Iterator[Row]:
    return ([indent, line] for line in textwrap.wrap(text, _WIDTH - len(indent), break_on_hyphens=False))


def _opening(text: str, tasks: dict[str, str]) -> Iterator[Row]:
    yield from _wrapped(text)
    yield []
    yield from (["  ", (padded(name, column(tasks)), "strong"), task] for name, task in tasks.items())
    yield []


def _story(claims: "list[Claim]") -> Iterator[Row]:
    for claim in claims:
        yield [("ok  ", "good") if claim.holds else ("NO  ", "bad"), (claim.title, "strong")]
        yield from _wrapped(claim.story, "    ")
        yield from ([("    | ", "faint"), line] for line in claim.shown)
        yield []
