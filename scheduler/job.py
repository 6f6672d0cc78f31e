"""What the scheduler knows of a piece of work."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Job:
    """Paths are normalised patterns. Give jobs with the same long `needs` the same tuple, and it is read once."""

    id: str
    needs: Sequence[str] = ()
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    shared: Sequence[str] = ()
    locks: Sequence[str] = ()
    cost: float = 1.0
