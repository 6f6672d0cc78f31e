"""`mea doctor --ray`: the same examination, on every node that takes work."""

from dataclasses import asdict

from ..cluster.doctor import examine_nodes
from ..errors import MeaError
from . import output
from .doctor import Examination, rows


def doctor_nodes(address: str, sandbox: str, image: str | None, as_json: bool) -> int:
    found = [
        (machine, one if isinstance(one, Examination) else Examination(sandbox, one))
        for machine, one in examine_nodes(address, sandbox, image)
    ]
    if not found:
        raise MeaError(f"No node at {address} offers a CPU. `mea node --join {address}` adds one.")
    sound = sum(not (one.error or one.failures) for _, one in found)
    if as_json:
        nodes = [{"node": m.id, "address": m.address, "resources": m.resources, **asdict(one)} for m, one in found]
        output.show_json({"healthy": sound == len(found), "nodes": nodes})
    else:
        for machine, one in found:
            output.show([[(str(machine), "strong")], *(["  ", *row] for row in rows(one))])
        output.show([[f"{sound} of {len(found)} nodes are healthy."]])
    return 0 if sound == len(found) else 1
