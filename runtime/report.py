"""The report of a run: its ledger's state, as the CLI, the Python API and the service give it out."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from .events import Cause, Evidence, Execution, RunStatus, Stage, Status, Verdict
from .home import RunFolder
from .ledger import read_logs, read_state
from .state import OPEN, Attempt, Record, State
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


class AttemptReport(_Ran):
    """What it has of `_Ran` is about the Executor."""

    number: int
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
    opened = state.opened
    flaky = (runs[0].command for runs in state.evidence.values() if {"pass", "fail"} <= {e.verdict for e in runs})
    return Report.model_validate(
        {
            "run_id": opened.run_id,
            "status": status,
            "reason": state.reason,
            "applied": state.applied is not None,
            "sandbox": opened.sandbox,
            "project": opened.project,
            "started": state.began,
            "finished": state.ended,
            "start_tree": opened.tree,
            "tree": state.head,
            "guards": _evidence(state, [*opened.guards, *opened.end_guards], state.head),
            "flaky": sorted(set(flaky)),
            "contracts": [
                _contract(state, record, status, outputs.get(logs.get(name, "")))
                for name, record in state.contracts.items()
            ],
        }
    )


def contract_status(record: Record, run: RunStatus) -> Status:
    """Open contracts stay open in the ledger, so that the run can be resumed; nothing runs without a driver."""
    if record.status in OPEN and run == "cancelled":
        return "cancelled"
    return "pending" if record.status == "running" and run != "running" else record.status


def _contract(state: State, record: Record, run: RunStatus, output: str | None) -> dict:
    verified = record.status == "verified"
    return {
        "id": record.terms.id,
        "group": record.terms.group,
        "status": contract_status(record, run),
        "reason": record.reason,
        "output": output,
        "needs": record.terms.needs,
        "changed": record.attempts[-1].changed if verified else [],
        "evidence": _evidence(state, record.terms.checks, state.head) if verified else [],
        "attempts": [_attempt(state, record, attempt) for attempt in record.attempts],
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
        **_execution(evidence.execution),
    }


def _execution(execution: Execution) -> dict:
    return {name: getattr(execution, name) for name in execution.__struct_fields__}
