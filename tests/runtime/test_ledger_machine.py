"""A state machine over a real ledger: drivers make any move at any time, repeat themselves, and die."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from histories import RAN, evidence, opening
from mea.runtime import events as e
from mea.runtime.fold import IllegalMoveError, work
from mea.runtime.ledger import Ledger, read_state

NEEDS = {"a": [], "b": [], "c": ["a"]}
names = st.sampled_from(list(NEEDS))


class Drivers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.sent, self.passes = [], set()
        self.ledger = self.open(self.folder / "0.db")
        for event in opening(NEEDS):
            self.ledger.record(event)
        self.ledger.synced().result()

    def open(self, path):
        return Ledger(path, lambda: None, lambda _lines: None)

    @property
    def state(self):
        return self.ledger.state

    def send(self, event):
        self.sent.append(event)
        try:
            self.ledger.record(event)
        except IllegalMoveError:
            return
        if isinstance(event, e.Evidence) and event.verdict == "pass":
            self.passes.add((event.check, event.tree))

    def moves(self, name, verdict="pass"):
        """The steps of an attempt, of which the fold takes those that are due."""
        record, head = self.state.contracts[name], self.state.head
        number = len(record.attempts) + (record.status in ("pending", "stale"))
        about, branch, tree = {"contract": name, "attempt": number}, f"{name}{number}", f"{head}+{name}{number}"
        return [
            e.Started(tree=head, **about),
            e.Executed(tree=head, execution=RAN, **about),
            e.Observed(tree=branch, diff="", **about),
            evidence(f"check-{name}", branch, verdict),
            evidence("guard", tree, verdict),
            e.Landed(tree=tree, onto=head, landings=[e.Landing(tree=tree, **about)]),
        ]

    @rule(
        name=names,
        left_out=st.sets(st.integers(0, 5), max_size=2),
        verdict=st.sampled_from(["pass", "fail", "inconclusive"]),
    )
    def attempt(self, name, left_out, verdict):
        for step, event in enumerate(self.moves(name, verdict)):
            if step not in left_out:
                self.send(event)

    @rule(name=names)
    def lose(self, name):
        number = len(self.state.contracts[name].attempts)
        self.send(
            e.Failed(
                tree="", contract=name, attempt=number, failure=e.Failure(cause="lost", reason=""), status="pending"
            )
        )

    @precondition(lambda self: self.state.landings)
    @rule()
    def evict_the_last(self):
        *kept, last = self.state.landings
        eviction = e.Eviction(
            contract=last.contract, attempt=last.attempt, failure=e.Failure(cause="conflict", reason=""), status="stale"
        )
        self.send(e.Evicted(tree=kept[-1].tree if kept else "start", evictions=[eviction], kept=kept))

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def deliver_again(self, data):
        """Idempotence: a second delivery changes nothing."""
        self.send(event := data.draw(st.sampled_from(self.sent)))
        before = repr(self.state)
        self.send(event)
        assert repr(self.state) == before

    @rule(synced=st.booleans())
    def die_and_resume(self, synced):
        """Recovery: the files as a kill leaves them hold all that was acknowledged."""
        if synced:
            self.ledger.synced().result()
        acknowledged = repr(self.state)
        copy = self.folder / f"{self.state.session}-{len(self.sent)}-{len(list(self.folder.iterdir()))}.db"
        with self.ledger.together():
            for suffix in ("-wal", ""):
                if (source := Path(f"{self.ledger.path}{suffix}")).exists():
                    shutil.copy(source, f"{copy}{suffix}")
        self.ledger.close()
        self.ledger = self.open(copy)
        assert not synced or repr(self.state) == acknowledged
        verified = list(self.state.landings)
        state = self.state
        self.ledger.record(
            e.Resumed(
                tree=state.head, session=state.session + 1, options=state.options, environment="here", guards=["guard"]
            )
        )
        self.ledger.synced().result()
        assert self.state.landings == verified and not self.state.with_status("running")

    @invariant()
    def safety(self):
        landed = [landing.contract for landing in self.state.landings]
        assert sorted(landed) == [record.terms.id for record in self.state.with_status("verified")]
        for landing in self.state.landings:
            assert {
                (f"check-{landing.contract}", f"{landing.contract}{landing.attempt}"),
                ("guard", landing.tree),
            } <= self.passes, "no evidence"
            assert set(NEEDS[landing.contract]) <= set(landed[: landed.index(landing.contract)])

    def teardown(self):
        """Liveness: from any state, an honest driver completes the run."""
        try:
            for name in NEEDS:
                if self.state.contracts[name].status != "verified":
                    self.lose(name)
                    self.attempt(name, (), "pass")
            head = self.state.head
            for event in (
                *(evidence(f"check-{name}", head) for name in NEEDS),
                e.Gated(tree=head),
                e.Ended(tree=head, status="completed"),
            ):
                self.ledger.record(event)
        finally:
            self.ledger.close()
        assert read_state(self.ledger.path) == self.state
        shutil.rmtree(self.folder)


def test_the_ledger_is_safe_live_idempotent_and_recoverable():
    run_state_machine_as_test(Drivers, settings=settings(max_examples=60, stateful_step_count=25))


def test_the_machine_catches_a_fold_without_the_evidence_rule(monkeypatch):
    monkeypatch.setattr(work, "require_evidence", lambda *_: None)
    with pytest.raises(AssertionError, match="no evidence"):
        run_state_machine_as_test(
            Drivers, settings=settings(max_examples=60, phases=[Phase.generate], report_multiple_bugs=False)
        )
