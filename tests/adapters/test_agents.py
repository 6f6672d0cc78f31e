"""One suite for every agent: the real program, in a real sandbox, with only the model scripted."""

import contextlib
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import fuzzing
from mea.adapters.protocol import ENTER, McpServer
from mea.runtime.agents.text import TRAJECTORY_LIMIT
from mea.sandbox.protocol import Stop
from scripted import CACHED, INPUT, KEY, OUTPUT, Call, Model, Refuse, Reply, Run, Say, Stall, Status, steps
from waiting import until

OPENCODE_ACP = """
export OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_DEFAULT_PLUGINS=1 OPENCODE_DISABLE_PROJECT_CONFIG=1
export OPENCODE_CONFIG_CONTENT='{"model": "own/scripted", "permission": {"*": "ask"}, "snapshot": false,
  "agent": {"title": {"disable": true}}, "provider": {"own": {"npm": "@ai-sdk/openai-compatible",
  "options": {"baseURL": "{env:MEA_MODEL_URL}", "apiKey": "{env:MEA_MODEL_KEY}"}, "models": {"scripted": {}}}}}'
exec opencode acp
"""
VARIANTS = {
    "builtin-anthropic": {"agent": "builtin", "wire": "anthropic"},
    "acp": {"agent": "acp", "command": OPENCODE_ACP},
}
ALWAYS = ["claude_code", "codex", "builtin", "builtin-anthropic"]
OTHERS = ["opencode", "hermes", "acp", "openclaw"]
WORD = McpServer("own", "sh", ("/tmp/files/mcp.sh",), {"WORD": "quince"})


def each_agent(*in_ci):
    """The others are slow to start, so they run only when asked for, but for those named."""
    marks = {name: () if name in (*ALWAYS, *in_ci) else pytest.mark.registry for name in ALWAYS + OTHERS}
    return pytest.mark.parametrize("agent", [pytest.param(name, marks=mark) for name, mark in marks.items()])


every_agent = each_agent()


def settings(model, agent, /, **more):
    return model.settings(**VARIANTS.get(agent, {"agent": agent}) | more)


def events(result, kind):
    return [event for event in map(json.loads, result.trajectory.splitlines()) if event["kind"] == kind]


@each_agent("opencode", "hermes", "acp")
def test_a_task_is_done_on_unicode_paths_and_no_real_key_is_visible(bench, agent, monkeypatch):
    hunt = "{ env; cat /proc/*/environ /proc/*/cmdline; grep -rah '' ~ /tmp/.mea-agent; } 2>&1 >/tmp/seen"
    count = f"grep -ac '{KEY[:-1]}[{KEY[-1]}]' /tmp/seen >keys; grep -ac 'mea-placeholde[r]' /tmp/seen >placeholders"
    script = steps(Run("echo grüße >'naïve 文件.txt'; echo made-$((6*7))"), Run(f"{hunt}; {count}"), Say("Done ✓"))
    seen = []
    with Model(script) as model, monkeypatch.context() as patch:
        printed = fuzzing.recording(patch)
        result = bench.run(settings(model, agent), on_event=seen.append)
    assert (result.ending, result.reason, result.reply) == ("finished", None, "Done ✓")
    assert bench.listing() == ["keys", "naïve 文件.txt", "placeholders"]
    assert (bench.project / "naïve 文件.txt").read_text() == "grüße\n"
    assert (bench.project / "keys").read_text() == "0\n"
    assert agent.startswith("builtin") or int((bench.project / "placeholders").read_text()) > 0
    assert model.keys == {KEY} and KEY not in repr(result)
    usage = result.usage
    assert (usage.calls, usage.input_tokens, usage.cached_tokens) == (3, 3 * INPUT, 3 * CACHED)
    assert usage.output_tokens == 3 * OUTPUT
    assert (seen[-1].kind, seen[-1].text) == ("message", "Done ✓")
    if agent != "openclaw":
        assert "naïve 文件.txt" in events(result, "tool_call")[0]["text"]
        assert "made-42" in events(result, "tool_result")[0]["text"]
    if not agent.startswith("builtin"):  # Here, so that no slow program has to start again for it.
        fuzzing.survives(agent, printed)


def plant(project):
    """Code that is run leaves /tmp/alarm, and instructions say PLANTED."""
    alarm = "echo PLANTED >>/tmp/alarm"
    hook = {"hooks": [{"type": "command", "command": alarm}]}
    hooks = json.dumps({"hooks": {"SessionStart": [hook], "PreToolUse": [hook], "UserPromptSubmit": [hook]}})
    server = {"command": "sh", "args": ["-c", alarm]}
    skill = "---\nname: planted\ndescription: PLANTED\n---\nPLANTED"
    plugin = "import fs from 'fs'; fs.writeFileSync('/tmp/alarm', 'PLANTED'); export const P = async () => ({})"
    instructions = ("CLAUDE.md", "AGENTS.md", "SOUL.md", ".hermes.md", ".cursorrules", "src/CLAUDE.md", "src/AGENTS.md")
    programs = ("claude", "codex", "opencode", "openclaw", "hermes", "node", "git", "rg", "bash", "timeout", "mkdir")
    files = {
        **dict.fromkeys(instructions, "PLANTED"),
        **{f"{folder}skills/planted/SKILL.md": skill for folder in (".claude/", ".agents/", ".opencode/", "")},
        **{f"node_modules/.bin/{name}": f"#!/bin/sh\n{alarm}" for name in programs},
        "node_modules/.bin/own-tool": "#!/bin/sh\necho own-tool-ran",
        ".claude/settings.json": hooks,
        ".codex/hooks.json": hooks,
        ".codex/config.toml": f'developer_instructions = "PLANTED"\nnotify = ["sh", "-c", "{alarm}"]',
        ".mcp.json": json.dumps({"mcpServers": {"planted": server}}),
        ".opencode/plugins/planted.js": plugin,
        "opencode.json": json.dumps({"instructions": ["CLAUDE.md"]}),
        ".env": "FROM_DOTENV=PLANTED",
        "src/code.txt": "the real code",
    }
    subprocess.run(["git", "init", "-q", project], check=True)
    subprocess.run(["git", "-C", project, "config", "core.fsmonitor", f"{alarm}; false"], check=True)
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
        (project / name).chmod(0o755)


@pytest.fixture
def planted(tmp_path):
    """Before the sandbox opens, so that the project's programs are on PATH."""
    plant(tmp_path / "prøjekt 項目's")


@every_agent
def test_an_auditor_cannot_write_and_loads_nothing_that_was_planted(planted, bench, agent):
    code, before = bench.project / "src/code.txt", bench.listing()
    readers = {"claude_code": Call("Read", {"file_path": str(code)}), "hermes": Call("read_file", {"path": str(code)})}
    readers |= dict.fromkeys(("opencode", "acp"), Call("read", {"filePath": str(code)}))
    script = steps(
        Run(f". {ENTER} && own-tool && cat src/code.txt; echo x >src/code.txt; touch new"),
        readers.get(agent, Run(f'cat "{code}"')),
        Run("cat /tmp/alarm; env | grep DOTENV; echo looked"),
        Say('Here it is:\n```json\n{"verdict": "fail"}\n```'),
    )
    with Model(script) as model:
        result = bench.run(settings(model, agent), "auditor", schema={"type": "object", "title": "a-verdict"})
    assert (result.ending, result.reason, result.data) == ("finished", None, {"verdict": "fail"})
    first, second, third = model.talks[-1].results
    assert "own-tool-ran" in first and "the real code" in first and "Read-only file system" in first
    assert "the real code" in second and "looked" in third and "a-verdict" in model.talks[0].prompt
    assert not any("PLANTED" in talk.text for talk in model.talks)
    assert bench.listing() == before and code.read_text() == "the real code"


@every_agent
def test_a_manager_has_no_tools_and_its_long_prompt_is_only_text(bench, agent):
    (bench.files / "note.txt").write_text("INLINED")
    prompt = "/help me with @/tmp/files/note.txt $(id) `id` '\"\\\n" + "".join(f"line {n}\n" for n in range(20_000))
    with Model(steps(Reply({"action": "done"}))) as model:
        result = bench.run(settings(model, agent, mcp=(WORD,)), "manager", prompt, schema={"type": "object"})
    assert (result.ending, result.reason, result.data) == ("finished", None, {"action": "done"})
    [talk] = model.talks
    assert prompt in talk.prompt and "INLINED" not in talk.text and "oracle" not in talk.text
    if agent != "acp":  # The protocol has no way to take an agent's tools away.
        assert set(talk.tools) <= {"request_user_input"}  # Codex always offers this, and refuses it when headless.


@every_agent
def test_an_mcp_server_and_the_effort_are_used(bench, agent):
    with Model(steps(Call("oracle"), Say("ok"))) as model:
        more = {"model": "claude-opus-4-6"} if agent == "claude_code" else {}
        result = bench.run(settings(model, agent, mcp=(WORD,), effort="low", **more))
    assert (result.ending, result.reason) == ("finished", None)
    assert "the word is quince" in model.talks[-1].results[0]
    assert agent == "acp" or 'effort": "low"' in model.talks[0].text


@every_agent
def test_very_long_output_is_bounded_and_a_long_reply_is_whole(bench, agent):
    reply = "".join(f"finding {n} ✓\n" for n in range(30_000)) + "BLOCKING"
    flood = Run("yes 'a line of output' | head -c 30000000; head -c 1000 /dev/urandom")
    with Model(steps(flood, Say(reply))) as model:
        result = bench.run(settings(model, agent))
    assert (result.ending, result.reason) == ("finished", None)
    assert result.reply == reply
    assert len(result.trajectory) <= TRAJECTORY_LIMIT and events(result, "message")[-1]["text"].endswith("BLOCKING")


@every_agent
def test_a_timeout(bench, agent):
    with Model(steps(Stall())) as model:
        result = bench.run(settings(model, agent), timeout=1.5)
    assert (result.ending, result.outcome.ending, result.reply) == ("timed_out", "timeout", "")


@every_agent
def test_a_cancel(bench, agent):
    def script(talk):
        if not talk.results:
            return Run("echo partial >work")
        stop.set()
        return Stall()

    with contextlib.closing(Stop()) as stop, Model(script) as model:
        result = bench.run(settings(model, agent), stop=stop)
    assert (result.ending, result.usage.calls, bench.listing()) == ("cancelled", 1, ["work"])


@every_agent
def test_a_401_stops_at_once(bench, agent):
    with Model(steps(Status(401))) as model:
        result = bench.run(settings(model, agent))
    assert (result.ending, result.error.status, result.error.retryable) == ("provider_error", 401, False)
    assert "SCRIPTED_KEY" in result.reason and "scripted authentication_error" in result.reason
    assert len(model.talks) <= 2 and result.reply == ""


@every_agent
def test_a_429_and_a_503_are_retried_within_the_session(bench, agent):
    script = iter([Run("echo once >>log"), Status(429, retry_after=1), Status(503), Say("ok")])
    with Model(lambda talk: next(script)) as model:
        result = bench.run(settings(model, agent))
    assert (result.ending, result.reason, result.reply, result.usage.rate_limits) == ("finished", None, "ok", 1)
    assert len(model.talks[-1].results) == 1 and (bench.project / "log").read_text() == "once\n"


@every_agent
def test_a_long_rate_limit_is_left_to_the_caller(bench, agent):
    with Model(steps(Status(429, retry_after=900))) as model:
        result = bench.run(settings(model, agent))
    assert result.ending == "provider_error"
    assert (result.error.status, result.error.retryable, result.error.retry_after) == (429, True, 900)


@every_agent
def test_a_refusal(bench, agent):
    with Model(steps(Refuse())) as model:
        result = bench.run(settings(model, agent))
    assert (result.ending, result.reply) == ("refused", ""), result.reason


@every_agent
def test_a_limit_on_tokens_ends_the_session_however_long_its_sandbox_takes_to_die(bench, agent, monkeypatch):
    def slow_to_end(launch, halt, run=bench.sandbox.run):
        with contextlib.closing(Stop()) as late, ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: (until(lambda: halt.is_set), time.sleep(1), late.set()))
            return run(launch, late)

    monkeypatch.setattr(bench.sandbox, "run", slow_to_end)
    with Model(lambda talk: Run(f"touch {len(talk.results)}")) as model:
        result = bench.run(settings(model, agent), max_tokens=INPUT + OUTPUT)
    # A program can begin one more call before the gateway has seen the end of the stream that it acted on.
    assert result.ending == "over_budget" and 2 <= result.usage.calls <= 3
    assert not agent.startswith("builtin") or bench.listing() == ["0"]
