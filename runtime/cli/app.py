"""Finds the command, runs it, and turns errors into messages and exit statuses."""

import importlib
import inspect
from collections.abc import Callable
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from ..errors import MeaError, plainly
from . import output
from .flags import Project, Running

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
    "doctor": "upkeep:doctor",
    "amend": "recovering:amend",
    "init": "tasking:init",
    "gc": "upkeep:gc",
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


class _Command(TyperCommand):
    """Its help shows arguments as a manual does, without Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (one.get_help_record(ctx) for one in self.get_params(ctx) if not isinstance(one, TyperArgument))
        sections = {"Arguments": [row for row in self._arguments() if row[1]], "Options": list(filter(None, options))}
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[tuple[str, str]]:
        return [(one.metavar or "", one.help or "") for one in self.params if isinstance(one, TyperArgument)]


def _with_flags(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """The command with the fields of `Running` in place of a parameter of that type."""
    parameters = inspect.signature(command).parameters
    if not (group := next((name for name, one in parameters.items() if one.annotation is Running), None)):
        return command

    def call(**given: Any) -> int | None:
        running = Running(*map(given.pop, Running._fields))
        return command(**given, **{group: running})

    fields = inspect.signature(Running).parameters.values()
    spread = (one for name, own in parameters.items() for one in (fields if name == group else [own]))
    call.__doc__ = command.__doc__
    call.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in spread])  # type: ignore
    return call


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
        command = getattr(importlib.import_module(f".{module}", __package__), function)
        app.command(name, cls=_Command)(_with_flags(command))
    return app


def invoke(arguments: list[str]) -> int:
    output.prepare_streams()
    if arguments[:1] in ([], ["help"]):
        arguments = [*arguments[1:2], "--help"]
    try:
        return _app(arguments)(arguments, prog_name="mea", standalone_mode=False) or 0
    except MeaError as error:
        message = str(error)
    except OSError as error:
        message = plainly(error)
    except typer.TyperException as error:
        command = f"mea {arguments[0]}" if arguments[0] in COMMANDS else "mea"
        message = f"{error.format_message()}\nSee `{command} --help`."
    first, *rest = message.rstrip().split("\n")
    output.tell([[("mea: ", "bad"), first], *([line] for line in rest)])
    if "--json" in takewhile("--".__ne__, arguments):
        output.show_json({"error": message})
    return 2
