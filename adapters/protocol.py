"""What every adapter offers: a role in and a command line out; the program's output in and normalised events out."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Role = Literal["executor", "auditor", "manager"]
Wire = Literal["anthropic", "chat", "responses"]
"""Anthropic's Messages API, or OpenAI's Chat Completions or Responses."""
Ending = Literal[
    "finished", "refused", "tool_error", "provider_error", "timed_out", "cancelled", "over_budget", "crashed"
]

FOLDER = "/tmp/.mea-agent"
"""A private folder in the sandbox, for an adapter's files."""
DESK = f"{FOLDER}/desk"
"""Where an Auditor and a Manager start. It is empty, since agents load configuration and code from where they start."""
ENTER = f"{FOLDER}/enter"
"""A script for `.` that goes from the desk to the project, and puts the project's own programs back on PATH."""
RETRIES = 5
"""How often an agent should repeat a model call that failed in a way that may pass."""
TEXT_LIMIT = 16 * 1024 * 1024
"""Bytes in a reply, or in one line of an agent's output."""
TOO_LONG = f"its reply is longer than {TEXT_LIMIT:,} bytes"


class SettingsError(Exception):
    """The agent can't run with these settings. The message says what to do."""


@dataclass(frozen=True, slots=True)
class McpServer:
    """An MCP server that is started inside the sandbox, and speaks on its standard streams."""

    name: str
    command: str
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Prices:
    """Dollars for a million tokens. Tokens read from the cache, and written to it, cost `input` unless given."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    """How to use an agent for one role. It holds no secret."""

    agent: str
    model: str | None = None
    effort: str | None = None
    mcp: tuple[McpServer, ...] = ()
    base_url: str | None = None
    """As the provider's SDK takes it: with `/v1` for OpenAI's wires, without for Anthropic's."""
    key_env: str | None = None
    """The variable that holds the key. With `base_url`, no other variable is read."""
    command: str | None = None
    """A shell command, for `acp` and `command`."""
    wire: Wire | None = None
    prices: Prices | None = None


@dataclass(frozen=True, slots=True)
class Access:
    """Where the model is, and the key to it. This stays outside the sandbox."""

    wire: Wire
    upstream: str
    key: str | None = field(default=None, repr=False)
    source: str | None = None
    """The variable or file that the key came from."""
    header: str = "Authorization"
    prefix: str = "Bearer "
    headers: Mapping[str, str] = field(default_factory=dict)
    """More headers for the agent to send. They are not secret."""


@dataclass(frozen=True, slots=True)
class Task:
    """One session, as it looks from inside the sandbox."""

    role: Role
    settings: Settings
    prompt: str
    project: str
    schema: Mapping[str, Any] | None = None
    model: Access | None = None
    """Its `upstream` is the gateway, and its `key` a placeholder."""
    max_cost: float | None = None

    @property
    def folder(self) -> str:
        """Where the agent starts."""
        return self.project if self.role == "executor" else DESK

    @property
    def briefing(self) -> str:
        """The prompt for a model. The opening line also keeps a leading `/` from being taken as a command."""
        opening = {
            "executor": f"The project is in {self.project}, your working folder.",
            "auditor": f"The project is in {self.project}, read-only. You start outside it, so use absolute paths, "
            f"and begin each shell command with `. {ENTER} &&` to run it there with the project's programs.",
            "manager": "You have no workspace and no tools. Answer from what follows.",
        }[self.role]
        parts = [opening, self.prompt]
        if self.schema is not None:
            parts.append(f"Your final reply must be JSON alone, and fit this JSON Schema:\n{json.dumps(self.schema)}")
        return "\n\n".join(parts)


@dataclass(frozen=True, slots=True)
class Invocation:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Text to write first, by path: below `FOLDER`, or relative to the private HOME."""


@dataclass(frozen=True, slots=True)
class Event:
    kind: Literal["message", "thinking", "tool_call", "tool_result", "notice", "error"]
    text: str
    tool: str | None = None
    call: str | None = None
    """Pairs a tool's result with its call."""
    failed: bool = False


@dataclass(frozen=True, slots=True)
class End:
    """The agent's own account of how it ended. What the sandbox and the gateway saw overrules it."""

    ending: Ending
    text: str = ""
    """The whole reply if it finished, else the reason."""
    cost: float | None = None


class Channel(Protocol):
    """The running program's standard streams, and the gateway. Every wait ends when the sandbox does."""

    def send(self, text: str, *, last: bool = False) -> None:
        """Queue text for standard input, which is closed after the `last`. It is written during reads."""

    def line(self) -> bytes | None:
        """The next line of standard output with its newline, in pieces of `TEXT_LIMIT` if longer. None at the end."""

    def records(self) -> Iterator[dict[str, Any]]:
        """The lines of standard output that are JSON objects."""
        ...

    def rest(self) -> str | None:
        """All that is left of standard output, or None if that is more than `TEXT_LIMIT`."""

    def errors(self) -> str:
        """The head and tail of standard error, once standard output has ended."""
        ...

    def post(self, path: str, headers: Mapping[str, str], body: bytes) -> tuple[int, float | None, bytes]:
        """Call the model from outside the sandbox. Gives the status (0 for no answer), Retry-After and the body."""
        ...

    def pause(self, seconds: float) -> bool:
        """Wait, and say whether the sandbox is still running."""
        ...


class Adapter(Protocol):
    """An agent. A module will do. It keeps no state between sessions, and runs nothing on the host.

    One that enforces `Task.max_cost` by itself says so with `CAPS_COST = True`.
    """

    PROGRAM: str | None
    """What must be on PATH."""
    INSTALL: str
    """The command that installs it."""

    def access(self, settings: Settings, environ: Mapping[str, str]) -> Access | None:
        """Check the settings and find the key, or raise `SettingsError`. None means that it needs no model."""

    def invocation(self, task: Task) -> Invocation: ...

    def converse(self, task: Task, channel: Channel) -> Iterator[Event | End]:
        """Give the program its prompt, and translate what it prints. Without an `End`, it has crashed."""
        ...
