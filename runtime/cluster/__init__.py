"""Runs the worker function on Ray's nodes. They share no files with the driver, so trees travel with the jobs."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...sandbox.trees import Trees
    from ...scheduler.placement import Placement
    from ..worker import Job, Result, Site


@contextlib.contextmanager
def connect(address: str, site: "Site", trees: "Trees") -> "Iterator[Placement[Job, Result]]":
    """Enter it in any thread; use it and leave it in the event loop's. Leaving kills the sandboxes that still run."""
    from .connection import LOCAL, connected

    with connected(address) as own_node:
        from .placement import Cluster  # Ray takes a second to import, and has done so while its head started.

        with contextlib.closing(Cluster(site, trees, own_node if address == LOCAL else None)) as cluster:
            yield cluster
