"""The report of a run: its ledger's state, as the CLI, the Python API and the service give it out."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import asdict
from pydantic import BaseModel, ConfigDict

from .events import Cause, Evidence, Execution, RunStatus, Stage, Status, Verdict
from .home import RunFolder
from .ledger import read_logs, read_state
from .state import OPEN, Attempt, Question, Record, State
from .wording import tail


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _Ran(_Model):
    """One command in one sandbox. Times are Unix seconds."""

    node: str | None = None
    started: float
    finished: float | None = None
    ending: str | None = None
    exit_code: int | None = None
    log: str | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    refused: list[str] = []
    """Hosts that it was not allowed to reach."""


class EvidenceReport(_Ran):
    command: str
    verdict: Verdict
    detail: str
    stage: Stage
    tree: str
    environment: str
    expires: float | None


class AttemptReport(_Ran):
    """What it has of `_Ran` is about the Executor."""

    number: int
    inquiry: bool
    """Nothing ran: its checks were asked whether an earlier attempt took effect."""
    reused: str | None
    """Nothing ran: it has the result of this earlier run."""
    landed: float | None
    base: str
    branch: str | None
    changed: list[str]
    dropped: list[str]
    """Ignored paths that it wrote, which never land."""
    cause: Cause | None
    reason: str | None
    evidence: list[EvidenceReport]
    """Its audit, and the check that turned it away later, if one did."""


class ContractReport(_Model):
    id: str
    group: str | None
    status: Status
    reason: str | None
    output: str | None
    """The last lines from the command at fault."""
    needs: list[str]
    changed: list[str]
    """What landed."""
    evidence: list[EvidenceReport]
    """Its checks on the final tree."""
    attempts: list[AttemptReport]


class EffectReport(_Model):
    """A contract that may have acted outside the project."""

    contract: str
    kind: str
    executions: int
    outcome: Literal["stands", "unknown", "absent", "compensated", "compensation failed", "compensation unknown"]
    compensations: list[_Ran]


class QuestionReport(_Model):
    id: str
    text: str
    choices: list[str]
    contract: str | None
    asked: float
    open: bool
    answer: str | None
    expires: float | None


class RecoveryReport(_Model):
    """A resume, and the work that was lost before it."""

    at: float
    contracts: list[str]
    seconds: float


class Report(_Model):
    run_id: str
    status: RunStatus
    reason: str | None
    applied: bool
    sandbox: str
    project: str
    started: float
    finished: float | None
    start_tree: str
    tree: str
    """The head: the starting tree with all that has landed."""
    guards: list[EvidenceReport]
    flaky: list[str]
    """Checks that both passed and failed on one tree."""
    progress: list[tuple[float, int]]
    """Times, and how many contracts were verified from then on. It falls when a landing is taken out."""
    reruns: dict[Cause, int]
    effects: list[EffectReport]
    questions: list[QuestionReport]
    recoveries: list[RecoveryReport]
    branch: str | None
    """The git branch that holds the result, if one was asked for."""
    contracts: list[ContractReport]

    def contract(self, contract_id: str) -> ContractReport:
        return {contract.id: contract for contract in self.contracts}[contract_id]


def run_status(state: State, folder: RunFolder) -> RunStatus:
    return "interrupted" if state.status == "running" and not folder.has_driver() else state.status


def load_report(folder: RunFolder, state: State | None = None) -> Report:
    # Asked first, so that a driver which ends in between is not taken for a dead one.
    driven = folder.has_driver()
    state = state or read_state(folder.ledger)
    status = "running" if driven and state.status == "running" else run_status(state, folder)
    at_fault = {
        name: state.execution_at_fault(record.attempts[-1])
        for name, record in state.contracts.items()
        if record.attempts and record.status != "verified"
    }
    logs = {name: execution.log for name, execution in at_fault.items() if execution and execution.log}
    outputs = {log: tail(output) for log, output in read_logs(folder.ledger, set(logs.values()))}
    opened, records = state.opened, state.contracts.values()
    lapsed = set() if state.applied else {one.check for one in state.lapsed(time.time()) if one.tree == state.head}
    flaky = (runs[0].command for runs in state.evidence.values() if {"pass", "fail"} <= {e.verdict for e in runs})
    return Report.model_validate(
        {
            "run_id": opened.run_id,
            "status": status,
            "reason": state.reason,
            "applied": state.applied,
            "sandbox": opened.sandbox,
            "project": opened.project,
            "started": state.began,
            "finished": state.ended,
            "start_tree": state.start,
            "tree": state.head,
            "guards": _evidence(state, [*state.guards, *state.end_guards], state.head),
            "flaky": sorted(set(flaky)),
            "progress": [(state.began, 0), *state.progress],
            "reruns": Counter(one.failure.cause for record in records for one in record.attempts[:-1] if one.failure),
            "effects": [_effect(record) for record in records if record.terms.effect and record.attempts],
            "questions": [
                _question(state, question) for question in state.questions.values() if not question.withdrawn
            ],
            "recoveries": list(map(asdict, state.recoveries)),
            "branch": state.branched.name if state.branched and state.branched.tree == state.head else None,
            "contracts": [
                _contract(state, record, status, outputs.get(logs.get(name, "")), lapsed)
                for name, record in state.contracts.items()
            ],
        }
    )


def contract_status(record: Record, run: RunStatus) -> Status:
    """Open contracts stay open in the ledger, so that the run can be resumed; nothing runs without a driver."""
    if record.status in OPEN and run == "cancelled":
        return "cancelled"
    return "pending" if record.status == "running" and run != "running" else record.status


def _contract(state: State, record: Record, run: RunStatus, output: str | None, lapsed: set[str]) -> dict:
    verified = record.status == "verified"
    stale = verified and bool(lapsed) and not lapsed.isdisjoint(record.lasting)
    return {
        "id": record.terms.id,
        "group": record.terms.group,
        "status": "stale" if stale else contract_status(record, run),
        "reason": "its evidence has expired; `mea apply` checks it again" if stale else record.reason,
        "output": output,
        "needs": record.terms.needs,
        "changed": record.attempts[-1].changed if verified else [],
        "evidence": _evidence(state, record.terms.checks, state.head) if verified else [],
        "attempts": [_attempt(state, record, attempt) for attempt in record.attempts],
    }


def _effect(record: Record) -> dict:
    executed = [attempt for attempt in record.attempts if not attempt.inquiry]
    compensations = executed[-1].compensations
    if compensations:
        last = compensations[-1]
        outcome = "compensated" if last.succeeded else f"compensation {'failed' if last.execution else 'unknown'}"
    elif effect := record.standing_effect():
        outcome = "stands" if effect.known else "unknown"
    else:
        outcome = "absent"
    return {
        "contract": record.terms.id,
        "kind": record.terms.effect,
        "executions": len(executed),
        "outcome": outcome,
        "compensations": [
            _execution(one.execution) if one.execution else {"started": one.began}
            for attempt in executed
            for one in attempt.compensations
        ],
    }


def _question(state: State, question: Question) -> dict:
    asked, answer = question.asked, question.answer
    return {
        "id": asked.question,
        "text": asked.text,
        "choices": asked.choices,
        "contract": asked.contract,
        "asked": question.at,
        "open": asked in state.open_questions(),
        "answer": answer and answer.text,
        "expires": answer and answer.expires,
    }


def attempt_evidence(state: State, record: Record, attempt: Attempt) -> list[Evidence]:
    places = [(check, attempt.branch) for check in record.terms.checks]
    if attempt.failure and attempt.failure.check:
        places.append((attempt.failure.check, attempt.failure.tree))
    return [evidence for check, tree in dict.fromkeys(places) for evidence in state.evidence_for(check, tree)]


def _attempt(state: State, record: Record, attempt: Attempt) -> dict:
    return {
        **(_execution(attempt.execution) if attempt.execution else {"started": attempt.began}),
        "number": attempt.number,
        "reused": attempt.reused,
        "inquiry": attempt.inquiry,
        "landed": attempt.landed,
        "base": attempt.base,
        "branch": attempt.branch,
        "changed": attempt.changed,
        "dropped": attempt.dropped,
        "cause": attempt.failure and attempt.failure.cause,
        "reason": attempt.failure and attempt.failure.reason,
        "evidence": list(map(_one_evidence, attempt_evidence(state, record, attempt))),
    }


def _evidence(state: State, checks: Iterable[str], tree: str) -> list[dict]:
    return [_one_evidence(evidence) for check in checks for evidence in state.evidence_for(check, tree)]


def _one_evidence(evidence: Evidence) -> dict:
    return {
        "command": evidence.command,
        "verdict": evidence.verdict,
        "detail": evidence.detail,
        "stage": evidence.stage,
        "tree": evidence.tree,
        "environment": evidence.environment,
        "expires": evidence.expires,
        **_execution(evidence.execution),
    }


def _execution(execution: Execution) -> dict:
    return asdict(execution)
