"""Carries orders out in turn, a limited number at once, and one at a time for each run."""

import logging
import sqlite3
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ..control import cancel_run
from ..errors import MeaError
from ..home import RunFolder
from ..ledger import read_state
from . import runner
from .errors import FullError
from .orders import Order, Orders, Receipt
from .policy import Policy

MAX_WAITING = 10_000
MAX_LAUNCHES = 4
"""A run whose driver dies this often is left for a person to resume."""

_POLL_SECONDS = 0.02


class Queue:
    def __init__(self, path: Path | None, policy: Policy, at_once: int, environ: Mapping[str, str]) -> None:
        self.at_once = at_once
        self.lock = threading.Condition()
        self._policy, self._environ = policy, environ
        self._orders = Orders(path)
        self._open: list[Order] = []
        self._failed: dict[str, Order] = {}
        for order in self._orders.all():
            if not order.ended:
                self._open.append(order)
            elif order.folder.path.exists():
                self._failed[order.folder.id] = order
            else:
                self._orders.remove(order)
        self._launched = {order.name: order for order in self._open if order.launches}
        self._children: list[subprocess.Popen] = []
        self._closing = False
        self._publish()
        self._thread = threading.Thread(target=self._work, name="mea-queue", daemon=True)
        self._thread.start()

    def _publish(self) -> None:
        """Readers take no lock, so that a slow disk does not hold them up."""
        self.latest = self._failed | {order.folder.id: order for order in reversed(self._open)}
        """For each run its next order, or else the one that failed last."""
        self.under_way = len(self._launched)
        self.waiting = len(self._open) - self.under_way

    def receipt(self, key: str) -> Receipt | None:
        with self.lock:
            return self._orders.receipt(key)

    def require_room(self, count: int) -> None:
        if self.waiting + count > MAX_WAITING:
            raise FullError(f"The queue holds at most {MAX_WAITING:,} runs. Try again when some have ended.")

    def add(self, orders: list[tuple[Order, dict]], receipt: Receipt | None = None) -> None:
        with self.lock:
            self._orders.add(orders, receipt)
            for order, _ in orders:
                if earlier := self._failed.pop(order.folder.id, None):
                    self._orders.remove(earlier)
                self._open.append(order)
            self._publish()
            self.lock.notify_all()

    def cancel(self, folder: RunFolder) -> None:
        """Returns once nothing of the run is left running."""
        with self.lock:
            orders = [order for order in self._open if order.folder == folder]
            for order in orders:
                order.cancelled = True
                self._orders.save(order)
                if order.name not in self._launched:
                    self._end(order, None)
            self._publish()
        # A driver that is still starting can't be told yet.
        while any(map(Order.is_under_way, orders)) and not folder.has_driver():
            time.sleep(_POLL_SECONDS)
        if folder.has_driver() or folder.ledger.exists():
            cancel_run(folder)
        with self.lock:
            self.lock.wait_for(lambda: self._closing or all(order.ended for order in orders))

    def _work(self) -> None:
        with self.lock:
            while not self._closing:
                pause = _POLL_SECONDS
                try:
                    self._collect()
                    self._fill()
                except (OSError, sqlite3.Error) as error:
                    logging.getLogger("mea").error("mea: the queue is held up, and will try again: %s", error)
                    pause = 5
                self.lock.notify_all()
                self.lock.wait(pause if self._open or self._children else None)

    def _collect(self) -> None:
        self._children = [child for child in self._children if child.poll() is None]
        for order in [order for order in self._launched.values() if not order.is_under_way()]:
            if (outcome := runner.outcome(order)) or order.cancelled:
                self._end(order, outcome["error"] if outcome else None)
            elif order.launches >= MAX_LAUNCHES:
                self._end(order, f"Its driver died {order.launches} times. The service's log may say why.")
            del self._launched[order.name]
            self._publish()

    def _fill(self) -> None:
        for order in list(self._open):
            if len(self._launched) >= self.at_once:
                break
            if order.name in self._launched or self.latest[order.folder.id] is not order or order.folder.has_driver():
                continue
            try:
                self._launch(order)
            except MeaError as error:
                self._end(order, str(error))
            self._publish()

    def _launch(self, order: Order) -> None:
        if not order.folder.path.parent.exists():
            raise MeaError("The project's state was removed while the run waited.")
        if not order.launches and order.folder.ledger.exists():
            order.session = read_state(order.folder.ledger).session
        order.launches += 1
        self._orders.save(order)
        self._launched[order.name] = order
        self._children.append(runner.launch(order, self._orders.work(order), self._policy, self._environ))

    def _end(self, order: Order, error: str | None) -> None:
        order.error, order.ended = error, time.time()
        if error or not order.folder.ledger.exists():
            self._orders.save(order)
            self._failed[order.folder.id] = order
        else:
            self._orders.remove(order)
        self._open.remove(order)
        order.ticket.unlink(missing_ok=True)

    def close(self) -> None:
        """Runs that are under way go on."""
        with self.lock:
            self._closing = True
            self.lock.notify_all()
        self._thread.join()
        with self.lock:
            self._orders.close()
