"""The audited results of hermetic commands, kept for later runs of the project. It is only a cache."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Callable, Iterator

import msgspec

from ..sandbox.snapshots import View
from ..sandbox.trees import Trees
from ..scheduler.paths import PathSet
from .events import Data, Evidence
from .folder.ignore import IgnoreRules
from .ledger import digest
from .plans.models import Contract, Plan
from .state import Record, State
from .views import Scope

FILE = "reuse.db"
_BATCH = 200


class Reused(Data, kw_only=True):
    run: str
    tree: str
    """What the command left of the tree that it saw."""
    evidence: list[Evidence]


class Reuse:
    def __init__(self, trees: Trees, plan: Plan, rules: IgnoreRules, image_id: Callable[[str], str]) -> None:
        """`rules` decide which of the files that a command makes are kept."""
        self._trees, self._plan, self._image_id = trees, plan, image_id
        self._ignore_digest = digest(ascii(sorted(rules.texts.items())).encode())
        self._db: sqlite3.Connection | None = None
        self._new: dict[str, bytes] = {}
        self._mount_digest = functools.cache(_mount_digest)
        self._asked: set[str] = set()
        """Contracts that began in this session. Another ran with a toolchain and mounts that may be gone."""

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db = sqlite3.connect(self._trees.store.folder / FILE, timeout=5, check_same_thread=False)
            self._db.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, result BLOB NOT NULL)")
        return self._db

    def _key(self, state: State, contract: Contract, scope: Scope, seen: str) -> str:
        image = contract.image and (contract.image, self._image_id(contract.image))
        command = (contract.run, sorted(contract.env.items()), sorted(scope.writable.patterns), image)
        setting = (
            state.environment,
            state.surroundings,
            state.options.image,
            state.options.ray,
            repr(self._plan.setup),
            self._ignore_digest,
        )
        return digest(
            ascii((seen, command, setting, [(path, self._mount_digest(path)) for path in scope.mounts])).encode()
        )

    def find(self, state: State, contract: Contract, scope: Scope, view: View) -> Reused | None:
        """Only for a first attempt: a later one is there because the earlier result would not do."""
        if not _is_sealed(contract):
            return None
        self._asked.add(contract.id)
        # Even without reuse, to know the mounts as they are before it runs.
        key = self._key(state, contract, scope, view.tree)
        if not state.options.reuse or len(state.contracts[contract.id].attempts) > 1:
            return None
        with contextlib.suppress(sqlite3.Error, msgspec.DecodeError):
            row = self._connection().execute("SELECT result FROM results WHERE key = ?", (key,)).fetchone()
            if row and (found := msgspec.json.decode(row[0], type=Reused)).tree in self._trees.store:
                return found
        return None

    def keep(self, state: State, contract: Contract, scope: Scope, record: Record) -> None:
        """Remember a landed attempt by what it saw, and by what it left, which is what the next run will see."""
        attempt = record.attempts[-1]
        if not (contract.id in self._asked and attempt.captured):
            return
        before, after = attempt.captured
        proofs = filter(None, (state.proof(key, attempt.branch) for key in record.terms.checks))
        # Their output stays with this run's logs.
        evidence = [_without_log(proof) for proof in proofs if not proof.expires and not proof.execution.refused]
        with contextlib.suppress(UnicodeEncodeError):
            result = msgspec.json.encode(
                Reused(run=attempt.reused or state.opened.run_id, tree=after, evidence=evidence)
            )
            for seen in (before, after) if self._left_only_outputs(contract, before, after) else (before,):
                self._new[self._key(state, contract, scope, seen)] = result
        if len(self._new) >= _BATCH:
            self._save()

    def _left_only_outputs(self, contract: Contract, before: str, after: str) -> bool:
        """A file that it changed in place was an input too, unless its declared reads say otherwise."""
        changes = [change for change in self._trees.diff(before, after) if not change.is_folder]
        if not contract.reads:
            return all(change.old is None for change in changes)
        reads = PathSet(contract.reads)
        return not any(reads.covers(change.path) for change in changes)

    def _save(self) -> None:
        new, self._new = self._new, {}
        with contextlib.suppress(sqlite3.Error), self._connection() as db:
            db.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", new.items())

    def close(self) -> None:
        if self._new:
            self._save()
        if self._db:
            self._db.close()


def _is_sealed(contract: Contract) -> bool:
    """Whether all that the command and its checks can see is in the key."""
    reaches_out = contract.network or contract.secrets or any(check.network for check in contract.checks)
    return bool(contract.hermetic and contract.run and not reaches_out and not contract.acts_outside)


def _without_log(evidence: Evidence) -> Evidence:
    return msgspec.structs.replace(evidence, execution=msgspec.structs.replace(evidence.execution, log=None))


def _mount_digest(path: str) -> str:
    """Mounts are too large to read, so they are known by the sizes and times of all that they hold."""
    return digest(ascii(sorted(_stamps(os.path.realpath(path)))).encode())


def _stamps(top: str) -> Iterator[tuple[str, int, int]]:
    below = (os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in (*folders, *files))
    for path in (top, *below):
        with contextlib.suppress(OSError):
            st = os.lstat(path)
            yield path, st.st_size, st.st_ctime_ns
