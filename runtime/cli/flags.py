"""The arguments and flags that several commands take."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

if TYPE_CHECKING:
    from ..events import Options
    from ..plans.models import Plan

PlanFile = Annotated[str, Argument(metavar="PLAN", help="A TOML or JSON file.")]
RunId = Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, or the end of one. Default: the latest run.")]

Project = Annotated[
    str,
    Option("-C", "--project", metavar="DIR", show_default=False, help="The project. Default: the current folder."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Everything = Annotated[bool, Option("--all", help="Don't cut long lists.")]

Jobs = Annotated[
    int | None, Option("-j", "--jobs", metavar="N", help="Contracts at once. Default: the number of cores.")
]
Sandbox = Annotated[
    str,
    Option(
        "--sandbox",
        metavar="auto|bwrap|docker",
        autocompletion=lambda: ["auto", "bwrap", "docker"],
        help="What isolates the commands.",
    ),
]
Snapshots = Annotated[
    Literal["auto", "overlay", "copy"] | None,
    Option("--snapshots", metavar="auto|overlay|copy", help="How a command gets its own files."),
]
Image = Annotated[str | None, Option("--image", metavar="NAME", help="A container image to run in.")]
Ray = Annotated[str | None, Option("--ray", metavar="local|ADDRESS", help="Place the work with Ray.")]
NoApply = Annotated[bool, Option("--no-apply", help="Keep the result, and leave the project's folder as it is.")]
Atomic = Annotated[bool, Option("--atomic", help="Apply nothing unless every contract is verified.")]
AcceptGrants = Annotated[
    bool, Option("--accept-grants", help="Let the plan have the secrets, host mounts and network that it asks for.")
]
NoReuse = Annotated[bool, Option("--no-reuse", help="Run hermetic contracts even if their inputs are unchanged.")]
MaxRounds = Annotated[int | None, Option("--max-rounds", metavar="N", min=1, help="Of the Manager. Default: 25.")]
MaxTokens = Annotated[int | None, Option("--max-tokens", metavar="N", min=1, help="For all agents together.")]
MaxCost = Annotated[float | None, Option("--max-cost", metavar="DOLLARS", min=0.0001, help="For all agents together.")]
MaxTime = Annotated[str | None, Option("--max-time", metavar="TIME", help="For the whole run, such as 90m.")]
Limit = Annotated[int | None, Option("--limit", metavar="N", min=1, help="Take only the first N items of each `each`.")]
Guards = Annotated[
    list[str] | None, Option("--guard", metavar="CMD", help="Must pass on every tree that lands. Repeatable.")
]
Scratch = Annotated[
    bool,
    Option("--scratch", help="`scratch = true` for the checks and guards given as flags, as a build needs."),
]


class Running(NamedTuple):
    """How runs are carried out. A command takes these flags through one parameter of this type."""

    jobs: Jobs = None
    sandbox: Sandbox = "auto"
    snapshots: Snapshots = None
    image: Image = None
    ray: Ray = None
    no_apply: NoApply = False
    atomic: Atomic = False

    def options(self, plan: "Plan | None" = None, **more: Any) -> "Options":
        from ..api import as_options

        settings = self._asdict() | more
        settings["apply"] = not settings.pop("no_apply")
        return as_options(settings, plan)
