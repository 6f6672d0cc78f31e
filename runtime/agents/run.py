"""One session of one agent in one sandbox.

On the driver, `access.resolve` finds the key; on the worker's thread, `run_agent` does the rest.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...adapters.protocol import Access, Adapter, End, Ending, Event, Role, Settings, Task
from ...sandbox.gateway import Gateway, Handle, Passage
from ...sandbox.protocol import Launch, Outcome, Sandbox, Stop
from .access import adapter_for, not_installed
from .channel import Running
from .ending import Account, ending_of, provider_error
from .launch import launch_of
from .meter import Meter, ProviderError, Tally, Usage
from .text import Trajectory, clean, json_in, shortened

NOT_FOUND = 127
"""A shell's exit status for a program that is not there."""

_HANDLE = "mea-model"
_LINGER = 2
"""Seconds for an agent that has given its reply to leave."""


@dataclass(frozen=True, slots=True)
class AgentRequest:
    """Picklable. It holds the real key, which no repr shows."""

    role: Role
    settings: Settings
    prompt: str = field(repr=False)
    access: Access | None = None
    """From `access.resolve(settings)`."""
    schema: Mapping[str, Any] | None = None
    """A JSON Schema for the reply. It is added to the prompt, or for `command` put in a variable."""
    hosts: tuple[str, ...] = ()
    handles: tuple[Handle, ...] = ()
    """More keys to use. Inside, the variable NAME holds a placeholder, and NAME_URL stands for the upstream."""
    url_variables: Mapping[str, str] = field(default_factory=dict)
    """For a handle's name, a variable to use in place of NAME_URL."""
    max_tokens: int | None = None
    max_cost: float | None = None
    """Both limits are checked after each model call, so a session can pass them by the calls that are under way."""
    tally: Tally = field(default_factory=Tally)


@dataclass(frozen=True, slots=True)
class AgentResult:
    outcome: Outcome
    """Its output is the program's standard error. Go by `ending`, not by its exit code."""
    ending: Ending
    reason: str | None
    """Why it did not finish, as a clause such as "it timed out after 300 s"."""
    reply: str
    """Whole if it finished, and otherwise empty."""
    data: Any
    """With a schema, the JSON that the reply ends on, not validated. None if it has none."""
    error: ProviderError | None
    """Set if the ending is `provider_error`."""
    usage: Usage
    seconds: float
    refused_hosts: tuple[str, ...]
    trajectory: bytes = field(repr=False)
    """JSON Lines of `Event`'s fields, and `at` in seconds."""


def run_agent(
    sandbox: Sandbox,
    gateway: Gateway,
    launch: Launch,
    request: AgentRequest,
    stop: Stop | None,
    on_event: Callable[[Event], None] | None = None,
    mask: Callable[[str], str] | None = None,
) -> AgentResult:
    """Blocks until the session's sandbox is dead. Whatever the agent does is a result; `SandboxError` passes through.

    `launch.cwd` is the project, and `launch.argv` is ignored. An Auditor's mount at the project is made read-only.
    A Manager loses the mounts in the project, and its MCP servers. `on_event` is called on this thread.
    `mask` is applied to each event's text before it is cut or kept.
    """
    adapter, began, trajectory = adapter_for(request.settings), time.monotonic(), Trajectory()

    def note(event: Event) -> None:
        kept = trajectory.add(replace(event, text=mask(event.text)) if mask else event, time.monotonic() - began)
        if on_event:
            on_event(kept)

    with contextlib.closing(Stop()) as halt:
        meter = Meter(request.tally, request.settings.prices, request.max_tokens, request.max_cost, halt.set)
        with gateway.open(request.hosts, _handles(request, meter)) as passage:
            task, launch = _inside(request, launch, passage)
            prepared = launch_of(launch, task, adapter.invocation(task))
            channel = Running(sandbox, prepared, stop, halt, task.model.upstream if task.model else "")
            account = Account()
            try:
                _follow(adapter, task, channel, account, note)
            finally:
                outcome = channel.close(_LINGER if account.end and account.end.ending == "finished" else 0)
    end = ending_of(account, outcome, meter, cancelled=bool(stop and stop.is_set), timeout=launch.timeout)
    finished = end.ending == "finished"
    if reason := None if finished else _reason(end, adapter, request, outcome, meter):
        note(Event("error", reason))
    reply = clean(end.text) if finished else ""
    own_cost = account.end and account.end.cost
    return AgentResult(
        outcome,
        end.ending,
        reason,
        reply,
        None if request.schema is None else json_in(reply),
        provider_error(account, outcome, meter) if end.ending == "provider_error" else None,
        request.tally.usage if request.settings.prices else replace(request.tally.usage, cost=own_cost),
        time.monotonic() - began,
        tuple(passage.refused),
        bytes(trajectory),
    )


def _handles(request: AgentRequest, meter: Meter) -> tuple[Handle, ...]:
    if not (access := request.access):
        return request.handles
    model = Handle(
        _HANDLE, access.key or "", access.upstream, access.header, access.prefix, meter.tap, meter.has_halted
    )
    return (model, *request.handles)


def _inside(request: AgentRequest, launch: Launch, passage: Passage) -> tuple[Task, Launch]:
    """The request as the sandbox sees it: the gateway in the place of every address, a placeholder for every key."""
    env = dict(passage.env)
    for handle in request.handles:
        url = request.url_variables.get(handle.name, f"{handle.name}_URL")
        env |= {handle.name: passage.placeholder(handle.name), url: passage.base_url(handle.name)}
    # Most agents pass few of their own variables on to an MCP server.
    servers = [replace(server, env={**env, **server.env}) for server in request.settings.mcp]
    settings = replace(request.settings, mcp=() if request.role == "manager" else tuple(servers))
    model = request.access and replace(
        request.access, upstream=passage.base_url(_HANDLE), key=passage.placeholder(_HANDLE)
    )
    task = Task(request.role, settings, clean(request.prompt), launch.cwd, request.schema, model, request.max_cost)
    return task, replace(launch, env={**launch.env, **env}, ports={**launch.ports, **passage.ports})


def _follow(adapter: Adapter, task: Task, channel: Running, account: Account, note: Callable[[Event], None]) -> None:
    dropped = 0
    for item in adapter.converse(task, channel):
        if isinstance(item, End):
            account.end = item
            continue
        if item.kind in ("message", "tool_call", "tool_result"):
            account.last, dropped = item, channel.dropped
        note(item)
    account.lost_line = channel.dropped > dropped
    account.outlived = not channel.at_end and channel.pause(0)


def _reason(end: End, adapter: Adapter, request: AgentRequest, outcome: Outcome, meter: Meter) -> str:
    if end.ending == "crashed" and outcome.exit_code == NOT_FOUND:
        why = (
            not_installed(adapter) if adapter.PROGRAM else "a sandbox shows your own programs only if they are on PATH"
        )
        return f"it could not start: {why}\n{shortened(end.text, 1000)}"
    reason = shortened(end.text, 4000)
    if end.ending == "provider_error" and meter.error and meter.error.status == 401 and request.access:
        source = request.access.source
        return f"{reason}\n" + (f"Check the key in {source}." if source else "No key was sent: set `key_env`.")
    return reason
