"""Runs a launch with the network and the secrets that it may use, and keeps those secrets out of what comes back."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..sandbox.gateway import Gateway, Handle, Passage
from ..sandbox.gateway.mask import Mask, Masking
from ..sandbox.output import Output
from ..sandbox.protocol import Launch, Outcome, Sandbox, Stop
from .secrets import Key

if TYPE_CHECKING:
    from .agents.run import AgentRequest, AgentResult


def run_with(
    sandbox: Sandbox, gateway: Gateway, launch: Launch, stop: Stop, hosts: Sequence[str], keys: Sequence[Key]
) -> tuple[Outcome, tuple[str, ...]]:
    """With the outcome come the hosts that were refused."""
    if not hosts and not keys:
        return sandbox.run(launch, stop), ()
    launch = _able_to_download(launch, hosts)
    with gateway.open(hosts, _handles(keys)) as passage:
        launch = replace(launch, ports=passage.ports, env={**passage.env, **launch.env, **_variables(keys, passage)})
        outcome = _run_masked(sandbox, launch, stop, mask_for(keys)) if keys else sandbox.run(launch, stop)
    return outcome, _masked_hosts(passage.refused, keys)


def _able_to_download(launch: Launch, hosts: Sequence[str]) -> Launch:
    """The host's Go modules are read-only. With the variable empty, Go keeps its own in the private HOME."""
    return replace(launch, env={"GOMODCACHE": "", **launch.env}) if hosts else launch


def _handles(keys: Sequence[Key]) -> list[Handle]:
    return [Handle(key.name, key.value, api.upstream, api.header, api.prefix) for key in keys if (api := key.api)]


def _masked_hosts(hosts: Iterable[str], keys: Sequence[Key]) -> tuple[str, ...]:
    """A host's name has lost its case."""
    lower = Mask(form.decode(errors="replace").lower() for form in mask_for(keys).forms)
    return tuple(map(lower.text, hosts))


def mask_for(keys: Sequence[Key]) -> Mask:
    return Mask(key.value for key in keys)


def _variables(keys: Sequence[Key], passage: Passage) -> dict[str, str]:
    values = {key.name: passage.placeholder(key.name) if key.api else key.value for key in keys}
    return values | {key.api.base_url: passage.base_url(key.name) for key in keys if key.api}


def _run_masked(sandbox: Sandbox, launch: Launch, stop: Stop | None, mask: Mask) -> Outcome:
    """Masked before long output is cut, since the cut could leave most of a secret."""
    masking, kept = Masking(mask, prompt=True), Output()

    def take(piece: bytes) -> None:
        kept.add(piece := masking.feed(piece))
        if launch.on_output:
            launch.on_output(piece)

    outcome = sandbox.run(replace(launch, on_output=take), stop)
    kept.add(masking.end())
    return replace(outcome, output=bytes(kept) or mask(outcome.output))


def agent_with(
    request: "AgentRequest",
    sandbox: Sandbox,
    gateway: Gateway,
    launch: Launch,
    stop: Stop,
    hosts: Sequence[str],
    keys: Sequence[Key],
) -> "AgentResult":
    """`run_with` for an agent. Its events take the place of its output for `launch.on_output`."""
    from .agents.run import run_agent

    mask, show, launch = mask_for(keys), launch.on_output, _able_to_download(launch, hosts)
    request = replace(
        request,
        hosts=tuple(hosts),
        handles=tuple(_handles(keys)),
        url_variables={key.name: key.api.base_url for key in keys if key.api},
    )
    launch = replace(launch, on_output=None, env={**launch.env, **{key.name: key.value for key in keys if not key.api}})
    on_event = show and (lambda event: show(f"[{event.kind}] {event.text}\n".encode(errors="replace")))
    session = run_agent(sandbox, gateway, launch, request, stop, on_event, mask.text if keys else None)
    if not keys:
        return session
    return replace(
        session,
        outcome=replace(session.outcome, output=mask(session.outcome.output)),
        reply=mask.text(session.reply),
        reason=session.reason and mask.text(session.reason),
        refused_hosts=_masked_hosts(session.refused_hosts, keys),
    )
