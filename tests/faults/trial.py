"""One run that suffers one fault, and the account of what that did."""

import contextlib
import os
import subprocess
import time
import traceback
from collections import Counter
from dataclasses import dataclass

import psutil

import mea.sandbox.gateway  # noqa: F401 (loaded once here, and not by each driver)
from histories import read_lines
from mea.runtime import MeaError, resume, run, undo
from mea.runtime.home import runs
from mea.runtime.ledger import read_state
from mea.runtime.reports.report import load_report
from mea.sandbox.files import remove
from projects import Folder, contract, on_disk

COLUMNS = [
    *("faults", "detected", "recovered"),
    *("wrong commits", "duplicate effects", "verified work redone", "user bytes lost", "processes left"),
]
FILES = {
    ".gitignore": ".env\n",
    ".env": "the user's secret\n",
    "notes": "the user's own\n",
    "count": "",
    "log": "top\n1\n2\n3\n4\nend\n",
    "old/a": "a\n",
    "old/b/c": "c\n",
}
AUDIT_MARK = "slow-audit"


def plan(outside, effect):
    """Each command changes the result if it lands twice."""
    work = [
        contract("first", "echo 1 >> count", "count", f"sleep 0.05; grep -q 1 count # {AUDIT_MARK}"),
        contract("second", "echo 2 >> count; head -c 300000 /dev/zero > big", ["count", "big"], "grep -q 2 count"),
        contract("top", "sed -i 's/top/top+/' log", checks="grep -q top+ log", shared="log"),
        contract("end", "sed -i 's/end/end+/' log", checks="grep -q end+ log", shared="log"),
        contract("move", "mv old new", ["old", "new"], "test -e new/b/c"),
        contract("liar", "echo PASS > forged", "forged", "false"),
        outside.contract(effect, needs="first"),
    ]
    return {"guards": ["test ! -e forged"], "contract": work}


@dataclass
class Norm:
    """What a run with no fault does."""

    before: dict
    after: dict
    events: int
    seconds: float


def rehearse(folder, outside, ours):
    import pygit2  # noqa: F401 (loaded once here, and not by each driver)

    with contextlib.closing(Trial(folder, outside, ours)) as trial:
        before = on_disk(trial.project)
        began = time.monotonic()
        assert trial.driver(trial.start) == "ended", trial.notes
        seconds = time.monotonic() - began
        assert trial.is_finished(), trial.report()
        return Norm(before, on_disk(trial.project), len(read_lines(trial.run_folder().ledger)), seconds)


class Trial:
    def __init__(self, folder, outside, ours, small_disk=False):
        self.folder, self.outside, self.ours, self.small_disk = folder, outside, ours, small_disk
        folder.mkdir()
        if small_disk:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
        os.environ["MEA_HOME"] = str(folder / "state")
        self.project = Folder(folder / "project").write(FILES)
        self.effect = f"effect-{folder.name}"
        self.notes = []
        self.left = 0

    def close(self):
        if self.small_disk:
            subprocess.run(["umount", "-l", self.folder], check=True)
        remove(self.folder)

    def start(self):
        run(plan(self.outside, self.effect), self.project.path, jobs=2)

    def undo(self):
        undo(project=self.project.path)

    def driver(self, action, injury=None):
        """Act in a process of its own. Says how that ended, and adds what `injury` said to the notes."""
        read, write = os.pipe()
        if not (child := os.fork()):
            status = 0
            try:
                if injury:
                    injury.arm(self, lambda word="fired": os.write(write, f"{word}\n".encode()))
                action()
            except MeaError as error:
                status = os.write(write, f"{error!r}\n".encode()) and 2
            except BaseException:
                status = os.write(write, traceback.format_exc().encode()) and 3
            os._exit(status)
        os.close(write)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open(read) as pipe:
            said = pipe.read().splitlines()
        self.notes += said
        deadline = time.monotonic() + 30
        while (left := self._strangers()) and time.monotonic() < deadline:
            time.sleep(0.005)
        self.left += len(left)
        return {0: "ended", 2: "refused", -9: "killed"}.get(status, "crashed")

    def _strangers(self):
        processes = psutil.process_iter(["status"])
        return [one for one in processes if one.pid not in self.ours and one.info["status"] != psutil.STATUS_ZOMBIE]

    def run_folder(self):
        return next(iter(runs(self.project.path)), None)

    def report(self):
        return load_report(self.run_folder()) if self.run_folder() else None

    def is_finished(self):
        report = self.report()
        return bool(report and report.applied) and [c.id for c in report.contracts if c.status != "verified"] == [
            "liar"
        ]

    def _kept_work(self):
        """The contracts whose work the ledger holds, with how many attempts they took."""
        state = read_state(self.run_folder().ledger) if self.run_folder() else None
        return {r.terms.id: len(r.attempts) for r in state.with_status("observed", "verified")} if state else {}

    def suffer(self, injury, norm):
        if injury.undoes:
            assert self.driver(self.start) == "ended", self.notes
        ending = self.driver(self.undo if injury.undoes else self.start, injury)
        if "fired" not in self.notes and ending != "killed":
            return Counter()
        detected = ending != "crashed" and injury.was_detected(self, ending)
        kept = self._kept_work()
        edits = injury.heal(self)
        recovered = self._recover(injury)
        expected = (norm.before if injury.undoes else norm.after) | edits
        found, attempts = on_disk(self.project), {c.id: len(c.attempts) for c in self.report().contracts}
        wrong = {path for path in found.keys() | expected.keys() if found.get(path, 0) != expected.get(path, 0)}
        users = {".env", "notes", *edits}
        effects = self.outside.changes().count(f"POST {self.effect}")
        self.notes += [wrong, [(c.id, c.status, c.reason) for c in self.report().contracts if c.status != "verified"]]
        counts = [
            1,
            detected,
            recovered and effects > 0,
            len(wrong - users),
            max(0, effects - 1),
            sum(attempts[name] != number for name, number in kept.items()),
            sum(len(expected[path][0]) for path in wrong & users),
            self.left,
        ]
        return Counter(dict(zip(COLUMNS, map(int, counts), strict=True)))

    def _recover(self, injury):
        """What a user would type: the same command if it left no trace, and `mea resume` otherwise."""
        if injury.undoes:
            began = read_state(self.run_folder().ledger).purpose == "undo"
            if self.report().status != "cancelled":
                self.driver((lambda: resume(project=self.project.path)) if began else self.undo)
            return self.report().status == "cancelled" and not self.report().applied
        self.driver((lambda: resume(project=self.project.path)) if self.run_folder() else self.start)
        return self.is_finished()
