import contextlib
import os
import sqlite3

import pytest

from histories import life, opening, read_lines
from mea.runtime import events as e
from mea.runtime.errors import MeaError
from mea.runtime.ledger import Ledger, read_log, read_state

NAME = os.fsdecode(b"caf\xe9")
EVENTS = [*opening({NAME: []}), *life(NAME, "start", "one")]


@pytest.fixture
def path(tmp_path):
    ledger = Ledger(tmp_path / "ledger.db", lambda: None, lambda _lines: None)
    for event in EVENTS:
        ledger.record(event)
        ledger.record(event)
    ledger.close()
    return ledger.path


def alter(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_a_value_of_the_wrong_type_is_never_stored(path):
    ledger = Ledger(path, lambda: None, lambda _lines: None)
    resumed = e.Resumed(tree=ledger.state.head, session=2, options=e.Options(jobs=1, max_cost="x"), environment="")
    with contextlib.closing(ledger), pytest.raises(ValueError, match="max_cost"):
        ledger.record(resumed)
    assert read_state(path).session == 1


def test_an_event_delivered_twice_counts_once(path):
    assert [line.event for line in read_lines(path)] == EVENTS
    assert read_state(path).contracts[NAME].status == "verified"


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM checkpoint",
        "UPDATE checkpoint SET state = CAST(replace(CAST(state AS TEXT), 'verified', 'failed') AS BLOB)",
        "UPDATE checkpoint SET state = 'junk'",
        "UPDATE checkpoint SET seq = 3",
    ],
)
def test_a_damaged_checkpoint_is_rebuilt(path, damage):
    whole = read_state(path)
    alter(path, damage)
    assert read_state(path) == whole


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("DELETE FROM events WHERE seq = 4", "event 4 is missing"),
        ("DELETE FROM events WHERE seq = 8", "event 8 is missing"),
        ("UPDATE events SET line = replace(CAST(line AS TEXT), 'pass', 'fail') WHERE seq = 6", "event 6 was changed"),
        (
            "UPDATE events SET seq = -seq WHERE seq IN (4, 5); UPDATE events SET seq = 9 + seq WHERE seq < 0",
            "event 4 was changed or is out of order",
        ),
        ("PRAGMA user_version = 99", "later mea"),
    ],
)
def test_damage_to_events_is_named(path, damage, named):
    alter(path, damage)
    with pytest.raises(MeaError, match=named):
        read_state(path)


def test_a_file_that_is_no_ledger_is_named(path):
    path.write_bytes(b"junk" * 1000)
    with pytest.raises(MeaError, match="is damaged"):
        read_state(path)


def test_trees_are_durable_before_the_events_that_name_them(tmp_path):
    order = []
    ledger = Ledger(
        tmp_path / "l.db", lambda: order.append(ledger.path.exists()), lambda lines: order.append(len(lines))
    )
    log = ledger.keep(b"output")
    ledger.record(EVENTS[0])
    ledger.synced().result()
    assert order == [False, 1] and read_log(ledger.path, log) == b"output"
    ledger.close()
