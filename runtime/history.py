"""Laying a run's landings again: without some of them, or on the user's folder as it is now."""

from collections.abc import Mapping

from .context import Context
from .events import Evicted, Eviction, Failed, Failure, Landing
from .merge import Conflict, merge
from .retry import status_after
from .state import Record
from .wording import some

_EDITS_LISTED = 2000


def evict(context: Context, culprits: Mapping[str, Failure]) -> None:
    """Take out the culprits, and whatever stood on their work."""
    take_out(context, relaid(context, culprits, None))


def take_out(context: Context, event: Evicted) -> None:
    """A branch that waits for its audit or its landing may have been built on what goes, and then goes too."""
    state = context.state
    gone: dict[str, str] = {}
    changed: dict[str, str] = {}
    with context.ledger.together():
        context.record(event)
        for record in (state.contracts[eviction.contract] for eviction in event.evictions):
            _note_gone(record, gone, changed, settled=record.attempts[-1].left_behind)
        for record in state.with_status("observed") if gone else ():
            name, last = record.terms.id, record.attempts[-1]
            if failure := _stood_on(context, name, gone, changed):
                status = status_after(context.rules.contracts[name], record, failure)
                about = {"contract": name, "attempt": last.number, "goal": last.goal}
                context.record(Failed(tree=last.branch or last.base, failure=failure, status=status, **about))


def relaid(context: Context, culprits: Mapping[str, Failure], folder: str | None) -> Evicted:
    """With `folder`, that tree becomes the start, and the landings that were applied count as part of it."""
    state = context.state
    head, kept, evictions = folder or state.start, [], []
    applied = {(landing.contract, landing.attempt) for landing in state.delivered_landings}
    gone: dict[str, str] = {}
    changed: dict[str, str] = {}
    for landing in state.landings:
        name, record = landing.contract, state.contracts[landing.contract]
        attempt = record.attempts[-1]
        settled = (name, landing.attempt) in applied if folder else landing.settled
        failure = culprits.get(name) or _stood_on(context, name, gone, {} if settled else changed)
        if folder and state.undone and attempt.inquiry and not context.rules.contracts[name].acts_outside:
            # This landing holds no change: it only found the work of an earlier one in the folder.
            failure = failure or Failure(cause="evicted", reason="was undone, and `mea resume --failed` runs it again")
        if not failure:
            try:
                if not settled:
                    same = not gone and not folder
                    head = landing.tree if same else merge(context.trees, attempt.base, head, attempt.branch or head)
                kept.append(Landing(contract=name, attempt=landing.attempt, tree=head, settled=settled))
                continue
            except Conflict as conflict:
                why = "which you have edited" if folder else "whose change was taken out"
                failure = Failure(cause="evicted", reason=f"built on {some(conflict.paths)}, {why}")
        _note_gone(record, gone, changed, settled=settled)
        # Running applied work again would write over what the user has made of it.
        status = "failed" if settled else status_after(context.rules.contracts[name], record, failure)
        status = "cancelled" if failure.cause == "amended" else "stale" if status == "pending" else status
        evictions.append(Eviction(contract=name, attempt=landing.attempt, failure=failure, status=status))
    edited = [
        change.path for change in context.trees.diff(state.delivered, folder or state.delivered) if not change.is_folder
    ]
    return Evicted(tree=head, evictions=evictions, kept=kept, start=folder, edited=edited[:_EDITS_LISTED])


def _note_gone(record: Record, gone: dict[str, str], changed: dict[str, str], *, settled: bool) -> None:
    name = record.terms.id
    gone[name] = gone[record.terms.group or name] = name
    if not settled:
        changed.update(dict.fromkeys(record.attempts[-1].changed, name))


def _stood_on(context: Context, name: str, gone: dict[str, str], changed: dict[str, str]) -> Failure | None:
    """`gone` maps evicted contracts and their groups, and `changed` their paths, to an evicted contract."""
    for need in context.state.contracts[name].terms.needs:
        if need in gone:
            return Failure(cause="evicted", reason=f"needs {gone[need]}, which was taken out")
    declared = context.rules.scopes[name].declared
    for path, other in changed.items():
        if declared.covers(path):
            return Failure(cause="evicted", reason=f"declared {path}, and the change of {other} to it was taken out")
    return None
