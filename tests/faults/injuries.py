"""The kinds of fault. `arm` runs in the driver's process, and calls `say` when the fault strikes."""

import contextlib
import itertools
import os
import signal
import threading
from dataclasses import replace

import psutil
from trial import AUDIT_MARK

from clusters import running
from histories import read_lines
from mea.runtime import events
from mea.runtime.fold import IllegalMoveError
from mea.runtime.folder import transaction
from mea.runtime.ledger import Ledger
from mea.runtime.worker import Worker
from waiting import until

_TRANSACTION_STEPS = 14


def after_each_event(action):
    record = Ledger.record

    def watched(ledger, event):
        record(ledger, event)
        action(ledger, event, record)

    Ledger.record = watched


def at_event(number, action):
    counter = itertools.count(1)
    after_each_event(lambda ledger, *_: next(counter) == number and action(ledger))


def at_transaction_step(number, action):
    counter = itertools.count(1)

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            if next(counter) == number:
                action()
            return original(*arguments)

        setattr(owner, name, watched)

    for name in ("stage", "_change_places"):
        watch(transaction, name)
    for name in ("_mark", "clear"):
        watch(transaction._Transaction, name)


class Injury:
    weight = 1
    undoes = small_disk = False

    def __init__(self, chance, norm, turn):
        """`turn` counts the trials of this kind, for those that go through their points in order."""
        self.chance, self.norm, self.turn = chance, norm, turn

    def heal(self, trial):
        """Take the cause away. Returns what the user has put in the folder, as `on_disk` shows it."""
        return {}


class Kill(Injury):
    """It says nothing, since the driver could finish between the word and the signal. Its exit status tells."""

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def was_detected(self, trial, ending):
        """It is never shown as running. A driver that dies after its last event, or before its first, leaves no gap."""
        return ending == "killed" and (
            not trial.report() or trial.report().status in ("interrupted", "failed", "cancelled")
        )


class KillAtTransition(Kill):
    name, weight = "SIGKILL at a state transition", 4

    def arm(self, trial, say):
        def strike(ledger):
            # With the event on disk in one sweep through the run, and perhaps not in the next.
            if self.turn // self.norm.events % 2 == 0:
                threading.Thread(target=lambda: (ledger.synced().result(), self.die())).start()
                with ledger.together():
                    ledger.together().wait(0.2)
            self.die()

        at_event(self.turn * 37 % self.norm.events + 1, strike)


class KillAtRandom(Kill):
    name, weight = "SIGKILL at a random time", 3

    def arm(self, trial, say):
        threading.Timer(self.chance.uniform(0, self.norm.seconds), self.die).start()


class KillInApply(Kill):
    name = "SIGKILL during apply"

    def arm(self, trial, say):
        at_transaction_step(self.turn * 5 % _TRANSACTION_STEPS + 1, self.die)


class KillInUndo(KillInApply):
    name, undoes = "SIGKILL during undo", True


class FullDisk(Injury):
    name, small_disk = "a full disk", True

    def arm(self, trial, say):
        def fill(*_):
            with contextlib.suppress(OSError), (trial.folder / "filler").open("wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(65536))
            say()

        if self.turn % 2:
            at_transaction_step(self.chance.randint(1, 3), fill)
        else:
            at_event(self.chance.randint(1, self.norm.events - 4), fill)

    def was_detected(self, trial, ending):
        (trial.folder / "filler").unlink()
        return ending == "refused" or trial.report().status == "blocked" or trial.is_finished()


class KilledAuditor(Injury):
    name = "a killed Auditor"

    def arm(self, trial, say):
        program, work, hunted = "bwrap" if self.turn % 2 else "/bin/sh", Worker.work, []

        def held(worker, job):
            """The first run of the marked check lasts until it is killed."""
            if AUDIT_MARK in job.argv[-1] and not hunted:
                hunted.append(job := replace(job, argv=("/bin/sh", "-c", f"sleep 99; {job.argv[-1]}")))
                threading.Thread(target=hunt, daemon=True).start()
            return work(worker, job)

        def hunt():
            (sleeper,) = until(lambda: running(psutil.Process().children(recursive=True), "sleep 99"))
            victim = running(sleeper.parents(), program)[-1 if program == "bwrap" else 0]
            say()
            victim.kill()

        Worker.work = held

    def was_detected(self, trial, ending):
        found = (line.event for line in read_lines(trial.run_folder().ledger))
        return any(isinstance(event, events.Evidence) and event.verdict == "inconclusive" for event in found)


class Redelivery(Injury):
    name = "a result delivered twice or late"

    def arm(self, trial, say):
        results = []

        def redeliver(ledger, event, record):
            if isinstance(event, events.Executed | events.Observed | events.Landed | events.Failed):
                record(ledger, event)
                results.append(event)
            if isinstance(event, events.Gated):
                for result in self.chance.sample(results, len(results)):
                    with contextlib.suppress(IllegalMoveError):
                        record(ledger, result)
                        # What a cut-off worker would send: the same attempt, with another tree.
                        record(ledger, type(result)(**{**_fields(result), "tree": "0" * 40}))
                        say("accepted")
                say()

        after_each_event(redeliver)

    def was_detected(self, trial, ending):
        ids = [line.id for line in read_lines(trial.run_folder().ledger)]
        return "accepted" not in trial.notes and len(ids) == len(set(ids))


class FolderChanged(Injury):
    name = "the folder changed between audit and apply"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.path = ("notes", "count", "big", "added")[self.turn % 4]
        self.text = f"typed meanwhile {self.chance.random()}\n"

    def arm(self, trial, say):
        def edit():
            trial.project.write({self.path: self.text})
            say()

        if self.turn // 4 % 2:
            at_transaction_step(self.chance.randint(1, 4), edit)
        else:
            after_each_event(lambda _ledger, event, _record: isinstance(event, events.Gated) and edit())

    def was_detected(self, trial, ending):
        report = trial.report()
        self.survived = trial.project.read(self.path) == self.text
        return self.path in report.reason and not report.applied if self.path in ("count", "big") else report.applied

    def heal(self, trial):
        if self.path in ("notes", "added") or not self.survived:
            return {self.path: (self.text.encode(), 0o644)}
        # The user gives way to the result.
        trial.project.write({"count": ""})
        (trial.project / "big").unlink(missing_ok=True)
        return {}


def _fields(struct):
    return {name: getattr(struct, name) for name in struct.__struct_fields__}


KINDS = [KillAtTransition, KillAtRandom, KillInApply, KillInUndo, FullDisk, KilledAuditor, Redelivery, FolderChanged]
