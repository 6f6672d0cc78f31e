"""The live view of a run, for a terminal. It is drawn on the event loop, so it reads the state without a lock."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from ..events import Line, Status
from ..state import OPEN, State
from .output import Row, duration, render
from .progress import Activity, News, Phase, activities, interlude, news

_FAILURES_SHOWN = 4
_ACTIVITIES_SHOWN = 12
_PHASE_STYLES: dict[Phase, str] = {"running": "cyan", "auditing": "magenta", "merging": "blue"}


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """The cursor stays on, since a run that is killed or suspended could not turn it on again."""
        return False


class LiveProgress:
    period = 0.125

    def __init__(self) -> None:
        self._console = _Console(stderr=True, force_terminal=True)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._began = time.monotonic()
        self._failures: deque[News] = deque(maxlen=_FAILURES_SHOWN)
        self._cancelling = False

    def observe(self, state: State, lines: list[Line]) -> None:
        self._failures.extend(item for line in lines for item in news(state, line) if item.status != "verified")

    def tick(self, state: State | None) -> None:
        # The cursor rests on an empty line, where an echoed ^C can't wrap and shift the frame.
        rows = [*self._frame(state), Text()]
        for row in rows:
            row.no_wrap, row.overflow = True, "crop" if self._console.options.ascii_only else "ellipsis"
        # The run outlives its terminal.
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Group(*rows), refresh=True)

    def cancelling(self) -> None:
        self._cancelling = True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _frame(self, state: State | None) -> Iterator[Text]:
        elapsed = time.monotonic() - self._began
        frames = "-\\|/" if self._console.options.ascii_only else "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
        spinner = frames[int(elapsed / self.period) % len(frames)]
        busy = activities(state) if state else []
        if state:
            statuses: Counter[Status] = Counter(record.status for record in state.contracts.values())
            yield self._bar(statuses, elapsed)
            yield _counts(statuses, busy)
            yield Text()
        if self._cancelling or not busy:
            yield Text.assemble((f"{spinner} ", "cyan"), "Cancelling" if self._cancelling else interlude(state))
        else:
            room = max(1, min(_ACTIVITIES_SHOWN, self._console.height - len(self._failures) - 8))
            yield from (self._activity(activity, spinner) for activity in busy[:room])
            if len(busy) > room:
                yield Text(f"  and {len(busy) - room:,} more", "dim")
        if self._failures:
            yield Text()
            yield from (_text(["  ", *failure.row()]) for failure in self._failures)

    def _bar(self, statuses: Counter[Status], elapsed: float) -> Text:
        total = statuses.total()
        ended = total - sum(statuses[status] for status in OPEN)
        width = max(10, min(48, self._console.width - 32))
        done = width * ended // max(total, 1)
        # One failure among thousands still shows.
        bad = max(1, width * (ended - statuses["verified"]) // total) if ended > statuses["verified"] else 0
        good = max(0, done - bad)
        full, empty = "#-" if self._console.options.ascii_only else "━─"
        return Text.assemble(
            (full * good, "green"),
            (full * bad, "red"),
            (empty * (width - good - bad), "dim"),
            (f"  {ended:,}/{total:,}", "bold"),
            (f"  {duration(elapsed)}", "dim"),
        )

    def _activity(self, activity: Activity, spinner: str) -> Text:
        return Text.assemble(
            (f"{spinner} {activity.phase:<9}", _PHASE_STYLES[activity.phase]),
            (f"{duration(time.time() - activity.since):>7}  ", "dim"),
            _text([activity.contract]),
            (f"  attempt {activity.attempt}" if activity.attempt > 1 else "", "yellow"),
        )


def _counts(statuses: Counter[Status], busy: Sequence[Activity]) -> Text:
    phases = Counter(activity.phase for activity in busy)
    parts = [
        (statuses["verified"], "landed", "green"),
        (statuses["failed"], "failed", "red"),
        *((statuses[status], status, "yellow") for status in ("inconclusive", "blocked", "cancelled")),
        *((phases[phase], phase, style) for phase, style in _PHASE_STYLES.items()),
        (statuses["pending"] + statuses["stale"], "to go", "dim"),
    ]
    return Text("  ").join(Text(f"{number:,} {word}", style) for number, word, style in parts if number)


def _text(row: Row) -> Text:
    return Text.from_ansi(render(row, colour=True))
