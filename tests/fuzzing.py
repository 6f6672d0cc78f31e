"""Feeds an adapter a damaged copy of an agent's output, through the real channel's reader and with no sandbox."""

import copy
import json
import random

from mea.adapters.protocol import Access, End, Settings, Task
from mea.adapters.registry import find
from mea.adapters.values import record
from mea.runtime.agents.channel import Running
from mea.runtime.agents.text import Trajectory

JUNK = [None, True, -1, 1e999, 10**400, "", "\ud800", "text", [], [[]], [None], {}, {"type": []}, [{"type": "text"}]]
NOISE = [b"\n", b"\r\n", b"\0", b"\xff\xfe", b"\x1b[2J", b"warning: text\n", b"null\n", b"[" * 5000, b'{"a":', b"}"]


class Replay(Running):
    """The program prints `pieces`, and reads nothing. For the built-in agent they are the model's answers."""

    def __init__(self, pieces):
        self.at_end, self.dropped, self._result, self._pieces = False, 0, None, iter(pieces)
        self._incoming, self._outgoing = bytearray(), bytearray()

    def _exchange(self, timeout=None):
        piece = next(self._pieces, None)
        self._incoming += piece or b""
        self.at_end = piece is None

    def post(self, path, headers, body):
        self._exchange = self._echo_mark
        return 200, None, next(self._pieces, b"")

    def _echo_mark(self):
        self._incoming += self._outgoing.split(b"\\n")[-2].replace(b"%s", b"0") + b"\n"


def converse(agent, pieces, wire="chat"):
    task = Task("executor", Settings(agent, "m"), "go", "/project", model=Access(wire, "url"))
    return find(agent).converse(task, Replay(pieces))


def lines(values):
    return (json.dumps(value).encode() + b"\n" for value in values)


def damaged(value, chance, rate=0.06):
    if chance.random() < rate:
        return copy.deepcopy(chance.choice(JUNK))
    if isinstance(value, dict):
        return {name: damaged(inner, chance, rate) for name, inner in value.items() if chance.random() > rate / 2}
    return [damaged(inner, chance, rate) for inner in value] if isinstance(value, list) else value


def _mutated(values, chance):
    """Values are replaced and lost, records repeated, lost and moved, and the bytes cut and strewn with noise."""
    rate = chance.choice([0, 0.01, 0.06])
    pieces = list(lines(damaged(value, chance, rate) for value in values))
    for _ in range(chance.randrange(4)):
        piece = pieces[at := chance.randrange(len(pieces))]
        cut, noise = chance.randint(0, len(piece)), chance.choice([*NOISE, chance.randbytes(20)])
        instead = [[b""], [piece, piece], [chance.choice(pieces), piece], [piece[:cut]], [piece[:cut], piece[cut:]]]
        pieces[at : at + 1] = chance.choice([*instead, [noise, piece], [piece[:cut] + noise + piece[cut:]]])
    return pieces


def survives(agent, values, wire="chat", seeds=300):
    """`values` are the records of a session that finished. No mutation of them may raise, or spoil the trajectory."""
    assert list(converse(agent, lines(values), wire))[-1].ending == "finished"
    for seed in range(seeds):
        trajectory = Trajectory()
        for item in converse(agent, _mutated(values, random.Random(seed)), wire):
            assert isinstance(item.text, str), seed
            if isinstance(item, End):
                assert item.cost is None or 0 <= item.cost < 1e15, seed
            else:
                trajectory.add(item, 0)
        assert all(json.loads(line)["kind"] for line in bytes(trajectory).splitlines()), seed


def recording(monkeypatch):
    """A list that gets each JSON object which an adapter reads from its program."""
    values, line, rest = [], Running.line, Running.rest

    def kept(text):
        values.extend(filter(None, [record(text)]))
        return text

    monkeypatch.setattr(Running, "line", lambda self: kept(line(self)))
    monkeypatch.setattr(Running, "rest", lambda self: kept(rest(self)))
    return values
