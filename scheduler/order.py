"""Plan order: a stable topological sort over needs."""

from collections.abc import Sequence
from heapq import heappop, heappush

_IDS_SHOWN = 12


class CycleError(ValueError):
    """Some jobs need each other. Each of `ids` needs the next, and the last needs the first."""

    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = tuple(ids)
        names = [repr(id) for id in ids[:_IDS_SHOWN]] + ["..."] * (len(ids) > _IDS_SHOWN)
        super().__init__(f"a cycle: {' needs '.join([*names, names[0]])}")


def stable_order(ids: Sequence[str], needs: Sequence[Sequence[str]]) -> list[int]:
    """Positions in plan order: the next is always the first written whose needs have all been placed.

    A need that is not among `ids` counts as met. Jobs that share one `needs` object cost as much as one of them.
    """
    position = {name: at for at, name in enumerate(ids)}
    sharing: dict[int, list[int]] = {}
    for at, names in enumerate(needs):
        sharing.setdefault(id(names), []).append(at)
    unmet: dict[int, int] = {}
    needed_by: dict[int, list[int]] = {}
    ready: list[int] = []
    for key, members in sharing.items():
        inside = [position[name] for name in needs[members[0]] if name in position]
        unmet[key] = len(inside)
        for at in inside:
            needed_by.setdefault(at, []).append(key)
        if not inside:
            ready += members
    ready.sort()
    order: list[int] = []
    while ready:
        order.append(heappop(ready))
        for key in needed_by.get(order[-1], ()):
            unmet[key] -= 1
            if not unmet[key]:
                for at in sharing[key]:
                    heappush(ready, at)
    if len(order) < len(ids):
        placed = set(order)
        raise CycleError(_cycle({ids[at]: needs[at] for at in range(len(ids)) if at not in placed}))
    return order


def _cycle(stuck: dict[str, Sequence[str]]) -> list[str]:
    trail: dict[str, int] = {}
    name = next(iter(stuck))
    while name not in trail:
        trail[name] = len(trail)
        name = next(need for need in stuck[name] if need in stuck)
    return list(trail)[trail[name] :]
