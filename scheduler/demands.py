"""What jobs ask of a cluster, and whether its nodes can give it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from .placement import UnplaceableError

Demand = Mapping[str, float]
"""Amounts of Ray's resources, such as `CPU`, `memory` and `GPU`."""


@dataclass(frozen=True, slots=True)
class Machine:
    id: str
    address: str
    is_alive: bool
    resources: Demand

    def __str__(self) -> str:
        return f"Ray node {self.id[:12]} ({self.address})"


class ShortageError(UnplaceableError):
    def __init__(self, message: str, avoided: list[Machine], *, may_end: bool) -> None:
        super().__init__(message)
        self.avoided = avoided
        """The nodes that would have been large enough."""
        self.may_end = may_end
        """An autoscaler can add such a node, or one was lost and may come back."""


@dataclass(frozen=True, slots=True)
class Patience:
    """How long a demand that no node can meet waits for one that can."""

    usual: float
    with_hope: float

    def seconds(self, short: ShortageError) -> float:
        return self.with_hope if short.may_end else self.usual


def fits(demand: Demand, resources: Demand) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in demand.items())


def shortage(
    demand: Demand, machines: Collection[Machine], avoided: Collection[str], on_offer: Iterable[Demand]
) -> ShortageError | None:
    """None if some node can meet the demand once it is free."""
    alive = [machine for machine in machines if machine.is_alive]
    large = [machine for machine in alive if fits(demand, machine.resources)]
    if any(machine.id not in avoided for machine in large):
        return None
    lost = any(fits(demand, machine.resources) and machine.id not in avoided for machine in machines)
    # A node that an autoscaler adds would be like those that are avoided.
    coming = not large and any(fits(demand, kind) for kind in on_offer)
    most = {name: max((machine.resources.get(name, 0) for machine in alive), default=0) for name in demand}
    message = f"no node of the cluster has {described(demand)}; the most on any is {described(most)}"
    return ShortageError("no node can run it" if large else message, large, may_end=coming or lost)


def described(demand: Demand) -> str:
    return ", ".join(
        f"{round(amount / 2**30, 3):g}G of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in demand.items()
        if name != "memory" or len(demand) == 1 or amount != 1
    )


def width(machines: Iterable[Machine], least_cpus: float) -> int:
    """How many jobs to offer a cluster: what it can hold, and some more, which wait where an autoscaler sees them."""
    held = sum(int(machine.resources.get("CPU", 0) / least_cpus) for machine in machines if machine.is_alive)
    return held + max(2, math.ceil(held / 4))
