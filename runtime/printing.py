"""What a worker's running jobs have printed so far."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from ..sandbox.output import Output


class Printing:
    def __init__(self) -> None:
        self._unseen: dict[str, Output] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def under(self, name: str | None) -> Iterator[Callable[[bytes], None] | None]:
        """Gives the function that takes a job's output, if the job has a name."""
        if name is None:
            yield None
            return
        output = Output()

        def show(piece: bytes) -> None:
            with self._lock:
                output.add(piece)
                self._unseen[name] = output

        try:
            yield show
        finally:
            with self._lock:
                self._unseen.pop(name, None)

    def fresh(self) -> dict[str, bytes]:
        """All the output of each job that has printed something since the last call."""
        with self._lock:
            unseen, self._unseen = self._unseen, {}
            return {name: bytes(output) for name, output in unseen.items()}
