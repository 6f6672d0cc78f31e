"""Where a task stands: its requirements, facts and artifacts. All of it follows from audits in the ledger."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ...scheduler.paths import PathIndex
from ..events import Evidence, Judgement, Requirement
from ..state import OPEN, Attempt, Record, State

Standing = Literal["pending", "completed", "blocked", "stale", "untrusted"]


class Known(NamedTuple):
    """A fact or an artifact. `source` is the contract whose evidence it rests on, or `user-asserted`."""

    id: str
    text: str
    status: Standing
    source: str


def servers(state: State, requirement: Requirement) -> list[Record]:
    """The contracts planned for it since it was last stated or refuted."""
    mandates = ((record, record.terms.mandate) for record in state.contracts.values())
    return [r for r, m in mandates if m and requirement.id in m.serves and m.round >= requirement.since]


def unresolved(state: State) -> list[Record]:
    """Contracts that did not land, and that the Manager has neither dropped nor had done another way."""
    assert state.task
    landed = [record.terms.mandate for record in state.with_status("verified") if record.terms.mandate]

    def is_replaced(record: Record) -> bool:
        if not (own := record.terms.mandate):
            return any(mandate.repairs == record.terms.id for mandate in landed)
        later = [mandate for mandate in landed if mandate.round > own.round]
        served = {name for mandate in later for name in mandate.serves}
        return any(mandate.repairs == record.terms.id for mandate in later) or bool(
            own.serves and served >= set(own.serves)
        )

    ended = (record for record in state.contracts.values() if record.status not in (*OPEN, "verified"))
    return [record for record in ended if record.terms.id not in state.task.dropped and not is_replaced(record)]


def last_audit(state: State) -> Evidence | None:
    """The last audit of the whole request, if it is about the head."""
    return state.proof(state.task.audit, state.head) if state.task and state.task.audit else None


def judgement_against(state: State, attempt: Attempt) -> Judgement | None:
    """What an agent Auditor found, if that is why the attempt failed."""
    failure = attempt.failure
    runs = state.evidence_for(failure.check, failure.tree) if failure and failure.check else []
    return runs[-1].judgement if runs else None


def is_suspect(state: State, attempt: Attempt) -> bool:
    judgement = judgement_against(state, attempt)
    return judgement is not None and judgement.integrity != "clean"


def standings(state: State) -> dict[str, Standing]:
    assert state.task
    stuck = {record.terms.id for record in unresolved(state)}
    audit = last_audit(state)
    rulings = (
        dict(zip(state.task.requirements, audit.judgement.rulings, strict=False)) if audit and audit.judgement else {}
    )

    def standing(requirement: Requirement) -> Standing:
        assert state.task
        if requirement.id in rulings:
            return "completed" if rulings[requirement.id].verdict == "pass" else "blocked"
        records = servers(state, requirement)
        if failed := [record for record in records if record.terms.id in stuck]:
            latest = (attempt for record in failed for attempt in record.attempts[-1:])
            return "untrusted" if any(is_suspect(state, attempt) for attempt in latest) else "blocked"
        if (state.task.amendments and state.task.planned_for != state.goal) or any(
            record.status == "stale" for record in records
        ):
            return "stale"
        if any(record.status in OPEN for record in records):
            return "pending"
        if any(record.status == "verified" for record in records):
            return "completed"
        return "stale" if requirement.refutation else "pending"

    return {name: standing(requirement) for name, requirement in state.task.requirements.items()}


def evidence_of(state: State, record: Record) -> list[Evidence]:
    """The latest pass of each check of a verified contract."""

    def passes(key: str) -> list[Evidence]:
        trees = [record.attempts[-1].branch, *([] if key in record.terms.once else [state.head])]
        return [one for tree in trees for one in state.evidence_for(key, tree) if one.verdict == "pass"]

    return [found[-1] for found in map(passes, record.terms.checks) if found]


def facts(state: State) -> Iterator[Known]:
    """What an Auditor confirmed, stale once a path that it rests on has changed; and what the user said."""
    records = [state.contracts[landing.contract] for landing in state.landings]
    findings = {
        record.terms.id: texts
        for record in records
        if (texts := [text for one in evidence_of(state, record) if one.judgement for text in one.judgement.findings])
    }
    stale = _overtaken(state, findings)
    for name, texts in findings.items():
        for number, text in enumerate(dict.fromkeys(texts), 1):
            yield Known(f"{name}#{number}", text, "stale" if name in stale else "completed", name)
    yield from answers(state)


def answers(state: State) -> Iterator[Known]:
    for name, question in state.questions.items():
        if question.answer and not question.asked.binding:
            yield Known(name, f"{question.asked.text} Answer: {question.answer.text}", "completed", "user-asserted")


def _overtaken(state: State, names: Iterable[str]) -> set[str]:
    """Those of the contracts whose paths have changed since their snapshot. With none declared, any path counts."""
    index: PathIndex[str] = PathIndex()
    for name in names:
        spec = state.contracts[name].terms.spec
        for pattern in [one for key in ("reads", "writes", "shared") for one in spec.get(key, ())] or ["**"]:
            index.add(pattern, name)
    # A landing that was taken out changed its paths once more.
    changes = [
        (name, attempt.ended or attempt.landed, attempt.changed)
        for name, record in state.contracts.items()
        for attempt in record.attempts
        if attempt.landed
    ]
    return {
        name
        for author, when, paths in (*changes, (None, state.edited_at, state.edited))
        for path in paths
        for name in index.covering(path)
        if name != author and when > state.contracts[name].attempts[-1].began
    }


def artifacts(state: State) -> list[Known]:
    sources = {
        path: landing.contract
        for landing in state.landings
        for path in state.contracts[landing.contract].attempts[-1].changed
    }
    return [
        Known(path, path, "stale" if path in state.edited else "completed", source) for path, source in sources.items()
    ]


def reply(state: State) -> str:
    """For the user. No word of an Executor's or the Manager's account is in it."""
    assert state.task
    status, audit = standings(state), last_audit(state)
    rulings = audit.judgement.rulings if audit and audit.judgement else []
    lines = []
    for number, (name, requirement) in enumerate(state.task.requirements.items()):
        seen = f" ({rulings[number].evidence})" if number < len(rulings) else ""
        lines.append(f"{status[name]}: {requirement.text}{seen}")
    found = [fact.text for fact in facts(state) if fact.status == "completed" and fact.source != "user-asserted"]
    found += audit.judgement.findings if audit and audit.judgement else []
    return "\n".join([*lines, *(f"found: {text}" for text in dict.fromkeys(found))])
