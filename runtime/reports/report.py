"""The report of a run: its ledger's state, as the CLI, the Python API and the service give it out."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import asdict

from ..events import Evidence, Execution, RunStatus, Status
from ..home import RunFolder
from ..ledger import read_logs, read_state
from ..state import OPEN, Attempt, Question, Record, State
from ..wording import tail
from .models import ContractReport, Report


def run_status(state: State, folder: RunFolder) -> RunStatus:
    return "interrupted" if state.status == "running" and not folder.has_driver() else state.status


def load_report(folder: RunFolder, state: State | None = None, *, evidence: bool = True) -> Report:
    """Without its `evidence`, which is most of it, it is still enough for a summary."""
    report, contracts = report_in_parts(folder, state, evidence=evidence)
    return report.model_copy(update={"contracts": [build() for build in contracts]})


def report_in_parts(
    folder: RunFolder, state: State | None = None, *, evidence: bool = True
) -> tuple[Report, Iterator[Callable[[], ContractReport]]]:
    """The report less its contracts, and a way to build each, so that a large one need not be in memory whole."""
    # Asked first, so that a driver which ends in between is not taken for a dead one.
    driven = folder.has_driver()
    state = state or read_state(folder.ledger)
    status = "running" if driven and state.status == "running" else run_status(state, folder)
    return _of_the_run(state, status), _of_contracts(folder, state, status, evidence)


def _of_contracts(
    folder: RunFolder, state: State, status: RunStatus, evidence: bool
) -> Iterator[Callable[[], ContractReport]]:
    logs = {name: log for name, record in state.contracts.items() if (log := log_at_fault(state, record))}
    outputs = {log: tail(output) for log, output in read_logs(folder.ledger, set(logs.values()))}
    lapsed = lapsed_checks(state)

    def build(record: Record) -> ContractReport:
        output = outputs.get(logs.get(record.terms.id, ""))
        return ContractReport.model_validate(contract_report(state, record, status, output, lapsed, evidence=evidence))

    yield from (functools.partial(build, record) for record in state.contracts.values())


def log_at_fault(state: State, record: Record) -> str | None:
    """The log that shows why a contract is not verified."""
    if not record.attempts or record.status == "verified":
        return None
    execution = state.execution_at_fault(record.attempts[-1])
    return execution.log if execution else None


def _of_the_run(state: State, status: RunStatus) -> Report:
    opened, records = state.opened, state.contracts.values()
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
            "cost": {role: asdict(spending) for role, spending in state.spending.items()},
            **_task(state),
            "contracts": [],
        }
    )


def lapsed_checks(state: State) -> set[str]:
    """Those whose evidence on an unapplied head has expired."""
    return set() if state.applied else {one.check for one in state.lapsed(time.time()) if one.tree == state.head}


def _task(state: State) -> dict:
    if not (task := state.task):
        return {}
    from ..roles import standing

    status, audit, requirements = standing.standings(state), standing.last_audit(state), []
    for name, requirement in task.requirements.items():
        records = standing.servers(state, requirement)
        evidence = [
            one for record in records if record.status == "verified" for one in standing.evidence_of(state, record)
        ]
        found = {"status": status[name], "contracts": [record.terms.id for record in records]}
        requirements.append(
            asdict(requirement) | found | {"evidence": list(map(_one_evidence, [*evidence, *filter(None, [audit])]))}
        )
    return {
        "task": state.opened.plan["task"]["text"],
        "amendments": task.amendments,
        "rounds": len(task.rounds),
        "reply": standing.reply(state),
        "requirements": requirements,
        "facts": [fact._asdict() for fact in standing.facts(state)],
        "artifacts": [artifact._asdict() for artifact in standing.artifacts(state)],
    }


def contract_status(record: Record, run: RunStatus) -> Status:
    """Open contracts stay open in the ledger, so that the run can be resumed; nothing runs without a driver."""
    if (
        record.status == "cancelled"
        and record.attempts
        and (last := record.attempts[-1]).landed
        and last.failure
        and last.failure.cause == "amended"
    ):
        return "stale"
    if record.status in OPEN and run == "cancelled":
        return "cancelled"
    return "pending" if record.status == "running" and run != "running" else record.status


def contract_report(
    state: State, record: Record, run: RunStatus, output: str | None, lapsed: set[str], *, evidence: bool = True
) -> dict:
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
        "evidence": _evidence(state, record.terms.checks, state.head) if verified and evidence else [],
        "attempts": [
            _attempt(attempt, attempt_evidence(state, record, attempt) if evidence else [])
            for attempt in record.attempts
        ],
    }


def _effect(record: Record) -> dict:
    executed = [attempt for attempt in record.attempts if attempt.may_have_run]
    compensations = executed[-1].compensations if executed else []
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


def _attempt(attempt: Attempt, evidence: list[Evidence]) -> dict:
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
        "evidence": list(map(_one_evidence, evidence)),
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
        **(
            {"integrity": found.integrity, "rulings": list(map(asdict, found.rulings))}
            if (found := evidence.judgement)
            else {}
        ),
        **_execution(evidence.execution),
    }


def _execution(execution: Execution) -> dict:
    return asdict(execution)
