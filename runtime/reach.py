"""Runs a launch with the network and the secrets that it may use, and keeps those secrets out of what comes back."""

from collections.abc import Sequence
from dataclasses import replace

from ..sandbox.gateway import Gateway, Handle, Passage
from ..sandbox.gateway.mask import Mask, Masking
from ..sandbox.output import Output
from ..sandbox.protocol import Launch, Outcome, Sandbox, Stop
from .secrets import Key


def run_with(
    sandbox: Sandbox, gateway: Gateway, launch: Launch, stop: Stop, hosts: Sequence[str], keys: Sequence[Key]
) -> tuple[Outcome, tuple[str, ...]]:
    """With the outcome come the hosts that were refused."""
    if not hosts and not keys:
        return sandbox.run(launch, stop), ()
    handles = [Handle(key.name, key.value, api.upstream, api.header, api.prefix) for key in keys if (api := key.api)]
    with gateway.open(hosts, handles) as passage:
        launch = replace(launch, ports=passage.ports, env={**passage.env, **launch.env, **_variables(keys, passage)})
        outcome = _run_masked(sandbox, launch, stop, mask_for(keys)) if keys else sandbox.run(launch, stop)
    # A host's name has lost its case.
    lower = Mask(form.decode(errors="replace").lower() for form in mask_for(keys).forms)
    return outcome, tuple(map(lower.text, passage.refused))


def mask_for(keys: Sequence[Key]) -> Mask:
    return Mask(key.value for key in keys)


def _variables(keys: Sequence[Key], passage: Passage) -> dict[str, str]:
    values = {key.name: passage.placeholder(key.name) if key.api else key.value for key in keys}
    return values | {key.api.base_url: passage.base_url(key.name) for key in keys if key.api}


def _run_masked(sandbox: Sandbox, launch: Launch, stop: Stop, mask: Mask) -> Outcome:
    """Masked before long output is cut, since the cut could leave most of a secret."""
    masking, kept = Masking(mask), Output()
    outcome = sandbox.run(replace(launch, on_output=lambda piece: kept.add(masking.feed(piece))), stop)
    kept.add(masking.end())
    return replace(outcome, output=bytes(kept) or mask(outcome.output))
