"""The output of a run's commands, attempt by attempt."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..events import Evidence, Execution
from ..ledger import read_logs
from ..livelogs import read_live
from ..reports.report import attempt_evidence
from ..state import OPEN, Attempt, Record, State
from ..wording import quoted
from . import output
from .output import Row, duration, style_of
from .subject import Subject, attempts_of
from .summary import evidence_at_fault

_AT_ONCE = 64
"""How many parts are read together. All the logs of a run may not fit in memory."""


class _Command(NamedTuple):
    kind: str
    command: str
    execution: Execution
    evidence: Evidence | None = None


class _Part(NamedTuple):
    """One attempt, a contract that had none, or the checks of the whole run."""

    contract: str | None
    attempt: int | None
    status: str
    reason: str | None
    commands: list[_Command]
    live: str | None = None
    """What the command that is running has printed so far."""


def show_logs(subject: Subject, number: int | None, *, failed: bool, as_json: bool) -> None:
    parts = list(_parts(subject, number, failed))
    documents = []
    for at in range(0, len(parts), _AT_ONCE):
        batch = parts[at : at + _AT_ONCE]
        names = {
            log
            for part in batch
            for one in part.commands
            for log in (one.execution.log, one.execution.trajectory)
            if log
        }
        texts = {log: data.decode(errors="surrogateescape") for log, data in read_logs(subject.folder.ledger, names)}
        if as_json:
            documents += [_document(part, texts) for part in batch]
        else:
            output.show([row for part in batch for row in ([], *_rows(part, texts))][0 if at else 1 :])
    if as_json:
        output.show_json({"run_id": subject.folder.id, "logs": documents})
    elif not parts:
        output.tell([["Nothing failed."]])


def _parts(subject: Subject, number: int | None, failed: bool) -> Iterator[_Part]:
    state = subject.state
    for record in subject.records or state.contracts.values():
        if failed and record.status == "verified":
            continue
        for attempt in attempts_of(record, number):
            live = (
                read_live(subject.folder, record.terms.id)
                if attempt is record.attempts[-1] and record.status in OPEN
                else None
            )
            yield _attempt(state, record, attempt)._replace(
                live=live.decode(errors="surrogateescape") if live else None
            )
        if not record.attempts:
            yield _Part(record.terms.id, None, record.status, record.reason, [])
    if not subject.records:
        for decided in state.task.rounds if state.task and not failed else ():
            commands = [_Command("manager", f"round {decided.round}", decided.execution)] if decided.execution else []
            yield _Part(None, None, decided.action, decided.note or None, commands)
        guards = [*state.guards, *state.end_guards, *filter(None, [state.task and state.task.audit])]
        found = [] if failed else [one for guard in guards for one in state.evidence_for(guard, state.head)]
        if (fault := evidence_at_fault(state)) and fault not in found:
            found.append(fault)
        if found:
            yield _Part(None, None, state.status, state.reason, [_check(state, one) for one in found])


def _attempt(state: State, record: Record, attempt: Attempt) -> _Part:
    spec = record.terms.spec
    commands = (
        [_Command("run", spec.get("run") or spec.get("goal", ""), attempt.execution)] if attempt.execution else []
    )
    commands += [_check(state, evidence) for evidence in attempt_evidence(state, record, attempt)]
    commands += [
        _Command("compensate", spec["compensate"], one.execution) for one in attempt.compensations if one.execution
    ]
    status = record.status if attempt is record.attempts[-1] else "failed"
    return _Part(record.terms.id, attempt.number, status, attempt.failure and attempt.failure.reason, commands)


def _check(state: State, evidence: Evidence) -> _Command:
    is_guard = evidence.check in (*state.guards, *state.end_guards)
    return _Command("guard" if is_guard else "check", evidence.command, evidence.execution, evidence)


def _document(part: _Part, texts: dict[str, str]) -> dict[str, Any]:
    commands = [
        {
            "kind": kind,
            "command": command,
            "stage": evidence and evidence.stage,
            "verdict": evidence and evidence.verdict,
            "exit_code": execution.exit_code,
            "output": _text(execution, texts),
        }
        for kind, command, execution, evidence in part.commands
    ]
    return part._asdict() | {"commands": commands}


def _rows(part: _Part, texts: dict[str, str]) -> Iterator[Row]:
    title = "the run" if part.contract is None else part.contract
    attempt = f", attempt {part.attempt}" if part.attempt else ""
    reason = f": {part.reason}" if part.reason else ""
    yield [(f"== {title}{attempt}: ", "strong"), (part.status, style_of(part.status)), reason]
    for kind, command, execution, evidence in part.commands:
        ending = execution.ending if execution.exit_code is None else f"exit {execution.exit_code}"
        facts = [ending, duration(execution.finished - execution.started)]
        if evidence:
            facts.insert(0, f"{evidence.verdict} at {evidence.stage}")
        yield [(f"-- {kind} {quoted(command)}", "note"), (f" ({', '.join(facts)})", "faint")]
        yield from ([line] for line in _text(execution, texts).splitlines())
    if part.live:
        yield from ([line] for line in part.live.splitlines())


def _text(execution: Execution, texts: dict[str, str]) -> str:
    """An agent's events, then what the program printed."""
    lines = []
    for line in texts.get(execution.trajectory or "", "").split("\n"):
        with contextlib.suppress(ValueError):
            event = json.loads(line)
            lines.append(f"[{event['kind']}] {event['text']}\n")
    return "".join(lines) + texts.get(execution.log or "", "")
