import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from histories import RAN, evidence, fold_legal, life, line, opening
from mea.runtime import events as e
from mea.runtime.fold import IllegalMoveError, fold

OPENING = opening({"a": [], "b": ["a"]})
SOUND = [*life("a", "start", "one"), *life("b", "one", "two")]
ENDING = [
    evidence("check-a", "two"),
    evidence("check-b", "two"),
    e.Gated(tree="two"),
    e.Ended(tree="two", status="completed"),
]


def test_a_sound_history_completes():
    state = fold_legal([*OPENING, *SOUND, *ENDING])
    assert (state.status, state.head, [r.status for r in state.contracts.values()]) == (
        "completed",
        "two",
        ["verified"] * 2,
    )


@pytest.mark.parametrize("missing", range(len(SOUND) + len(ENDING)))
def test_no_step_of_it_can_be_left_out(missing):
    events = [*SOUND, *ENDING]
    del events[missing]
    assert fold_legal([*OPENING, *events]).status != "completed"


@st.composite
def scrambled(draw):
    """A history with some evidence spoilt, and events dropped, repeated and moved."""
    events = []
    for event in [*SOUND, *ENDING]:
        if isinstance(event, e.Evidence) and not draw(st.integers(0, 3)):
            spoilt = draw(
                st.sampled_from([{"verdict": "fail"}, {"verdict": "inconclusive"}, {"tree": "x"}, {"check": "x"}])
            )
            event = msgspec.structs.replace(event, **spoilt)
        events.append(event)
    failed = e.Failed(tree="", contract="a", attempt=1, failure=e.Failure(cause="lost", reason=""), status="pending")
    for event in draw(st.lists(st.sampled_from([*events, *OPENING, failed, *life("a", "start", "one", "fail", 2)]))):
        events.insert(draw(st.integers(0, len(events))), event)
    return draw(st.one_of(st.just(events), st.just(events), st.permutations(events)))


@settings(max_examples=500)
@given(scrambled())
def test_no_order_or_repetition_verifies_without_evidence(events):
    state, passes = fold_legal(OPENING), set()
    for event in events:
        before = copy.deepcopy(state)
        try:
            fold(state, line(event))
        except IllegalMoveError:
            assert state == before
            continue
        if isinstance(event, e.Evidence) and event.verdict == "pass":
            passes.add((event.check, event.tree))
        for name, record in state.contracts.items():
            if record.status == "verified":
                assert (f"check-{name}", f"branch-{name}-{len(record.attempts)}") in passes
                assert ("guard", state.head) in passes
                assert before.contracts[name].status in ("observed", "verified")
        if state.status == "completed":
            assert {("check-a", state.head), ("check-b", state.head)} <= passes
    assert len({landing.contract for landing in state.landings}) == len(state.landings)


@pytest.mark.parametrize("late", [{"attempt": 1}, {"attempt": 2, "goal": 0}])
def test_a_late_result_is_refused(late):
    lost = e.Failed(tree="", contract="a", attempt=1, failure=e.Failure(cause="lost", reason=""), status="pending")
    state = fold_legal([*OPENING, SOUND[0], lost, e.Started(tree="start", contract="a", attempt=2)])
    with pytest.raises(IllegalMoveError, match=r"is over|goal has changed"):
        fold(state, line(e.Executed(tree="start", contract="a", execution=RAN, **late)))


def test_an_executor_cannot_give_evidence():
    with pytest.raises(IllegalMoveError, match="executor can't record Evidence"):
        fold(fold_legal(OPENING), msgspec.structs.replace(line(evidence("check-a", "start")), role="executor"))
