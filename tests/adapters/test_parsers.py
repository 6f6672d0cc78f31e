"""The parsers take any input. The samples have the rare records too; test_agents.py damages live streams."""

import collections
import itertools
import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scripted
from fuzzing import converse, damaged, lines, survives
from mea.adapters.protocol import TEXT_LIMIT, TOO_LONG, Event
from mea.adapters.registry import OWN, find
from mea.adapters.values import record
from mea.adapters.wires import Response, retry_after
from mea.runtime.agents import channel
from mea.runtime.agents.text import TRAJECTORY_LIMIT, Trajectory, json_in

BLOCKS = [
    {"type": "text", "text": "t"},
    {"type": "thinking", "thinking": "t"},
    {"type": "tool_use", "id": "1", "name": "Bash", "input": {}},
    {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "t"}]},
]
ITEM = {"id": "1", "text": "t", "command": "c", "tool": "t", "status": "failed", "result": {"content": BLOCKS[:1]}}
STATE = {"status": "error", "input": {}, "output": "o", "metadata": {"exit": 1}}
UPDATES = [
    {"sessionUpdate": "agent_thought_chunk", "content": BLOCKS[0]},
    {"sessionUpdate": "tool_call", "toolCallId": "1", "kind": "execute", "title": "t", "status": "pending"},
    {"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "pending", "rawInput": {}},
    {"sessionUpdate": "tool_call_update", "status": "failed", "content": [{"content": BLOCKS[0]}]},
    {"sessionUpdate": "usage_update", "cost": {"currency": "USD", "amount": 1}},
    {"sessionUpdate": "agent_message_chunk", "content": BLOCKS[0]},
]
SAMPLES = {
    "claude_code": [
        {"type": "system", "subtype": "init", "mcp_servers": [{"name": "a", "status": "connected"}]},
        {"type": "assistant", "message": {"content": BLOCKS}},
        {"type": "result", "subtype": "success", "result": "t", "total_cost_usd": 1, "stop_reason": "end_turn"},
    ],
    "codex": [
        {"type": stage, "item": ITEM | {"type": kind}}
        for kind in ("command_execution", "mcp_tool_call", "file_change", "agent_message")
        for stage in ("item.started", "item.completed")
    ]
    + [{"type": "turn.failed", "error": {"message": "m"}}, {"type": "turn.completed"}],
    "opencode": [
        {"type": "error", "error": {"data": {"message": "m"}}},
        {"type": "tool_use", "part": {"tool": "bash", "callID": "1", "state": STATE}},
        {"type": "text", "part": {"text": "t"}},
        {"type": "step_finish", "part": {"reason": "stop"}},
    ],
    "openclaw": [{"ok": True, "final": "t", "costUsd": 1, "toolSummary": {"calls": 1}, "error": {"message": "m"}}],
    "acp": [
        {"id": "initialize", "result": {}},
        {"id": "session/new", "result": {"sessionId": "s"}},
        {"id": 1, "method": "session/request_permission", "params": {"options": [{"kind": "allow_once"}]}},
        {"id": 2, "method": "fs/read_text_file"},
        *[{"method": "session/update", "params": {"update": update}} for update in UPDATES],
        {"id": "session/prompt", "result": {"stopReason": "end_turn"}},
    ],
}


def response(wire, step, stream=False):
    return scripted.answer(scripted.Talk(wire, {"stream": stream, "stream_options": {"include_usage": 1}}, {}), step)[1]


@pytest.mark.parametrize(("agent", "wire"), [*[(agent, "chat") for agent in OWN], ("builtin", "anthropic")])
def test_an_adapter_takes_any_output(agent, wire):
    answers = [json.loads(response(wire, step)) for step in (scripted.Run("ls"), scripted.Say("t"))]
    survives(agent, SAMPLES.get(agent.replace("hermes", "acp"), answers), wire, seeds=500)


def swollen(value, text):
    """With `text` for each id and word of the samples, and under a key of its own in each object."""
    if isinstance(value, dict):
        return {name: swollen(inner, text) for name, inner in value.items()} | {text: 1}
    return [swollen(one, text) for one in value] if isinstance(value, list) else text if value in ("t", 2) else value


@pytest.mark.parametrize("agent", [*SAMPLES, "command"])
def test_a_record_that_is_repeated_without_end_takes_bounded_memory(agent, monkeypatch):
    limit, sample = 100_000, SAMPLES.get(agent, [{"text": "t"}])
    for module in (channel, find(agent)):
        monkeypatch.setattr(module, "TEXT_LIMIT", limit, raising=False)
    for at, value in enumerate(sample):
        flood = (swollen(value, f"{number:5000}") for number in range(300))
        tracemalloc.start()
        try:
            collections.deque(converse(agent, lines(itertools.chain(sample[:at], flood))), maxlen=1)
            assert tracemalloc.get_traced_memory()[1] < 5 * limit, value
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("agent", ["opencode", "openclaw", "acp", "command"])
def test_a_reply_past_the_limit_is_no_reply(agent):
    text, last = SAMPLES[agent][-2:] if agent in ("opencode", "acp") else ({"final": "t"}, {"ok": True})
    before = SAMPLES["acp"][:2] if agent == "acp" else []
    *_, end = converse(agent, lines([*before, *[swollen(text, "x" * (TEXT_LIMIT // 8))] * 9, last]))
    assert (end.ending, end.text.startswith(TOO_LONG)) == ("crashed", True)


def test_an_answer_that_can_just_be_read_and_not_be_sent_back():
    whole = response("anthropic", scripted.Call("other", {"deep": "here"}))
    for depth in range(800, 1000):
        *_, end = converse("builtin", [whole.replace(b'"here"', b"[" * depth + b"]" * depth)], "anthropic")
        assert end.ending == "crashed"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("wire", ["anthropic", "chat", "responses"])
def test_a_response_is_read_however_it_is_split_and_damage_does_no_harm(wire, stream):
    for seed in range(200):
        chance = random.Random(seed)
        step = chance.choice([scripted.Say("é"), scripted.Say("a", True), scripted.Refuse(), scripted.Run("ls")])
        body, seen, size = response(wire, step, stream), Response(), chance.randint(1, 300)
        for start in range(0, len(body), size):
            seen.feed(body[start : start + size])
        seen.end()
        assert (seen.input, seen.cached, seen.output, seen.error) == (60, 40, 10, None) and seen.is_whole
        assert (seen.refused, seen.cut_short) == (step == scripted.Refuse(), step == scripted.Say("a", True))
        for line in body.splitlines():
            seen.feed(b"data: " * stream + json.dumps(damaged(record(line.removeprefix(b"data:")), chance)).encode())
            seen.end()
        assert min(seen.input, seen.cached, seen.output) >= 0


@given(st.binary() | st.sampled_from([b"[" * 100_000, b'{"a":' * 100_000, b"[" + b"9" * 9000 + b"]", b'["\\ud800"]']))
def test_any_bytes(data):
    text = data.decode(errors="replace")
    json.dumps([json_in(text), retry_after(text)], allow_nan=False, ensure_ascii=False).encode()
    assert isinstance(record(data), dict)


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (' {"a": "}"} ', {"a": "}"}),
        (
            'It claimed {"ok": true} [sic], but:\n```json\n{"ok": false, "x": [{}]}\n```\nThanks.',
            {"ok": False, "x": [{}]},
        ),
        ('It claimed {"ok": true}. I say {"ok": false,}', None),
        ('It claimed {"ok": true}. I say {"ok": false, "why": "cut', None),
        ('{"ok": false, "parts": [{"ok": true}', None),
        ("no JSON", None),
    ],
)
def test_the_json_in_a_reply(reply, value):
    assert json_in(reply) == value


def test_a_trajectory_keeps_its_first_and_last_events():
    trajectory = Trajectory()
    for number in range(1000):
        trajectory.add(Event("message", f"{number} " + "é" * 50_000), number)
    events = [json.loads(line) for line in bytes(trajectory).splitlines()]
    assert len(bytes(trajectory)) <= TRAJECTORY_LIMIT and (events[0]["at"], events[-1]["at"]) == (0, 999)
    assert [event["text"] for event in events if "at" not in event] == [f"[mea: {1001 - len(events)} events left out]"]
