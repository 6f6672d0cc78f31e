"""The fold from events to state. It does no I/O, and refuses an illegal move with the state left as it was."""

from .. import events as e
from ..state import State
from . import outside, sessions, task, work
from .moves import RULES, IllegalMoveError, require

__all__ = ["IllegalMoveError", "fold", "outside", "task", "work"]


def fold(state: State | None, line: e.Line) -> State:
    """The state after one more event. For speed, `state` is updated in place."""
    event = line.event
    if line.role != event.role:
        raise IllegalMoveError(f"the {line.role} can't record {type(event).__name__}")
    if state is None:
        state = sessions.opened(event, line.at)
    else:
        require(state.status == "running" or isinstance(event, e.Resumed | e.Ended), "the run has ended")
        RULES[type(event)](state, event, line.at)
    if isinstance(event, e.AttemptEvent):
        state.contracts[event.contract].last_event = line.id
    elif not isinstance(event, e.Evidence | e.Spent):
        state.last_event = line.id
    state.updated = line.at
    return state
