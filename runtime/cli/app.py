"""Finds the command, runs it, and turns errors into messages and exit statuses."""

import importlib
from itertools import takewhile
from typing import Annotated

import typer

from ..errors import MeaError
from . import output
from .flags import Project

COMMANDS = {
    "demo": "demo:demo",
    "run": "running:run",
    "map": "running:map_files",
    "plan": "planning:plan",
    "batch": "batch:batch",
    "list": "listing:list_runs",
    "report": "looking:report",
    "logs": "looking:logs",
    "diff": "looking:diff",
    "shell": "shell:shell",
    "resume": "recovering:resume",
    "apply": "recovering:apply",
    "undo": "recovering:undo",
    "cancel": "recovering:cancel",
    "answer": "recovering:answer",
    "serve": "serve:serve",
    "image": "image:image",
    "node": "node:node",
    "doctor": "doctor:doctor",
    "amend": "recovering:amend",
    "init": "tasking:init",
    "gc": "cleaning:gc",
}
"""Each command's module and function, in the order of the help. A function returns its exit status, or None for 0."""


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.show([[f"mea {version('mea-runtime')}"]])
        raise typer.Exit


def _top(
    context: typer.Context,
    project: Project = ".",
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Run many commands or agents on one project at once, in sandboxes. Only audited work lands.

    New here? `mea demo` shows why in a few seconds.
    """
    context.default_map = {name: {"project": project} for name in COMMANDS}


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=arguments[0] not in COMMANDS,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_top)
    # Building a command takes a millisecond or two, so the others are built only for the help.
    for name in arguments[:1] if arguments[0] in COMMANDS else COMMANDS:
        module, _, function = COMMANDS[name].partition(":")
        app.command(name)(getattr(importlib.import_module(f".{module}", __package__), function))
    return app


def invoke(arguments: list[str]) -> int:
    output.prepare_streams()
    arguments = arguments or ["--help"]
    try:
        return _app(arguments)(arguments, prog_name="mea", standalone_mode=False) or 0
    except MeaError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.strerror or error}" + (f": {error.filename}" if error.filename else "")
    except typer.TyperException as error:
        command = f"mea {arguments[0]}" if arguments[0] in COMMANDS else "mea"
        message = f"{error.format_message()}\nSee `{command} --help`."
    first, *rest = message.rstrip().split("\n")
    output.tell([[("mea: ", "bad"), first], *([line] for line in rest)])
    if "--json" in takewhile("--".__ne__, arguments):
        output.show_json({"error": message})
    return 2
