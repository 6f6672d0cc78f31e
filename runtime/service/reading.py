"""One run as the dashboard and the shared page show it."""

import contextlib
import functools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ...sandbox.store import Store
from ...sandbox.trees import Trees
from ..events import Evidence, RunStatus
from ..home import RunFolder
from ..ledger import read_encoded, read_log, replay
from ..patch import patch
from ..reports.report import contract_report, contract_status, lapsed_checks, log_at_fault, report_in_parts
from ..state import Attempt, Record, State
from ..wording import tail
from .shapes import Detail, Diff, Graph, Log, Overview, Row, Run, Span

MAX_PATCH = 4 * 2**20

_KEPT = 8


def events_after(folder: RunFolder, seq: int, most: int) -> list[tuple[int, bytes]]:
    """As the ledger holds them, which is JSON."""
    return read_encoded(folder.ledger, seq, most) if folder.ledger.exists() else []


class Reading:
    """A run as of one event. It never changes, so threads share it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.state, self.seq, _ = replay(folder.ledger)
        self.records = list(self.state.contracts.values())

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.state.contracts)}

    def overview(self, run: Run, actions: list[str]) -> Overview:
        state, live = self.state, run["status"] == "running" and not run["queued"]
        status = run["status"] if live or not run["queued"] else state.status
        lapsed = lapsed_checks(self.state)
        return {
            "run": run,
            "seq": self.seq,
            "now": time.time(),
            "actions": actions,
            "report": report_in_parts(self.folder, state)[0].model_dump(exclude={"contracts"}),
            "rows": [_row(record, status, lapsed) for record in self.records],
            "spans": list(_spans(state, live and state.status == "running")),
        }

    def detail(self, position: int, status: RunStatus) -> Detail:
        record = self.records[position]
        output = tail(read_log(self.folder.ledger, log)) if (log := log_at_fault(self.state, record)) else None
        report = contract_report(self.state, record, status, output, lapsed_checks(self.state))
        # The page does not show `env`, so one that is shared must not carry it unseen.
        spec = {key: value for key, value in record.terms.spec.items() if key != "env"}
        return {"position": position, "spec": spec, "report": report}

    @functools.cached_property
    def graph(self) -> Graph:
        from ..plans.outline import outline
        from ..terms import restored_plan

        plan, items = restored_plan(self.state)
        found, at = outline(items, plan.setup), self.positions
        waits = {step.id: step.waits for step in found.contracts}
        return {
            "waits": [[{"on": at[w.on], "kind": w.kind, "reason": w.reason} for w in waits[name]] for name in at],
            "critical_path": [at[name] for name in found.critical_path],
        }

    def diff(self, position: int | None = None, attempt: int | None = None) -> Diff:
        with contextlib.closing(Store(self.folder.project_state)) as store:
            return self.diff_in(Trees(store), position, attempt)

    def diff_in(self, trees: Trees, position: int | None, attempt: int | None) -> Diff:
        """Of the whole run, or of what one contract did or tried. It is cut between files."""
        span = (self.state.start, self.state.head) if position is None else self.records[position].span(attempt)
        if span is None:
            return {"changed": [], "patch": "", "cut": False}
        text, cut = bytearray(), False
        for piece in patch(trees, *span):
            if cut := len(text) + len(piece) > MAX_PATCH:
                break
            text += piece
        changed = [change.path for change in trees.diff(*span) if not change.is_folder]
        return {"changed": changed, "patch": text.decode(errors="surrogateescape"), "cut": cut}


def log_of(folder: RunFolder, digest: str) -> Log:
    return {"text": read_log(folder.ledger, digest).decode(errors="replace")}


class Readings:
    """The runs that were looked at last, each folded again only if its ledger has grown."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Reading] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, folder: RunFolder) -> Reading:
        name = os.fspath(folder.path)
        reading = self._kept.get(name)
        if reading is None or events_after(folder, reading.seq, 1):
            reading = Reading(folder)
        with self._lock:
            self._kept[name] = reading
            self._kept.move_to_end(name)
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return reading


def _row(record: Record, run: RunStatus, lapsed: set[str]) -> Row:
    execution = record.attempts[-1].execution if record.attempts else None
    stale = lapsed and record.status == "verified" and not lapsed.isdisjoint(record.lasting)
    return {
        "id": record.terms.id,
        "group": record.terms.group,
        "status": "stale" if stale else contract_status(record, run),
        "reason": record.reason,
        "attempts": len(record.attempts),
        "seconds": round(execution.finished - execution.started, 3) if execution else None,
    }


def _spans(state: State, live: bool) -> Iterator[Span]:
    for position, record in enumerate(state.contracts.values()):
        for attempt in record.attempts:
            is_open = live and attempt is record.attempts[-1] and record.status in ("running", "observed")
            yield from _attempt_spans(state, record, attempt, position, is_open)
    for decided in state.task.rounds if state.task else ():
        if ran := decided.execution:
            label = f"round {decided.round}: {decided.action}"
            yield _span_of("manage", ran.started, ran.finished, decided.action == "rejected", ran.node, None, label)
    seen: set[float] = set()
    for runs in state.evidence.values():
        for evidence in runs:
            # Evidence that was carried over to a later tree is of a command that ran only once.
            is_new = evidence.execution.started not in seen
            seen.add(evidence.execution.started)
            if is_new and evidence.stage != "audit":
                kind = "gate" if evidence.stage in ("gate", "apply") else "merge"
                yield _checked(evidence, kind, None, f"{evidence.stage}: {evidence.command[:200]}")


def _attempt_spans(state: State, record: Record, attempt: Attempt, position: int, is_open: bool) -> Iterator[Span]:
    ran, cause = attempt.execution, attempt.failure and attempt.failure.cause
    if ran is None:
        end = None if is_open else attempt.ended or attempt.landed or state.updated
        yield _span_of("execute", attempt.began, end, bool(cause), None, position)
        return
    yield _span_of("execute", ran.started, ran.finished, cause in ("executor", "write_set"), ran.node, position)
    audits = [state.evidence_for(check, attempt.branch) for check in record.terms.checks]
    # Evidence is about a tree, so an attempt that made the same tree as another shares it.
    own = [one for runs in audits for one in runs if one.stage == "audit" and one.execution.started >= ran.started]
    over = attempt.ended or attempt.landed or float("inf")
    yield from (_checked(one, "audit", position, None) for one in own if one.execution.started <= over)
    if is_open and attempt.branch and not all(audits):
        start = max((one.execution.finished for one in own), default=ran.finished)
        yield _span_of("audit", start, None, False, ran.node, position)


def _checked(evidence: Evidence, kind: Any, position: int | None, label: str | None) -> Span:
    ran = evidence.execution
    return _span_of(kind, ran.started, ran.finished, evidence.verdict != "pass", ran.node, position, label)


def _span_of(
    kind: Any,
    start: float,
    end: float | None,
    failed: bool,
    node: str | None,
    position: int | None,
    label: str | None = None,
) -> Span:
    return {
        "kind": kind,
        "start": start,
        "end": end,
        "failed": failed,
        "node": node,
        "contract": position,
        "label": label,
    }
