"""What does not depend on the agent, and what only some agents do."""

import base64
import contextlib
import json
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mea.adapters.protocol import TEXT_LIMIT, McpServer, Prices, Settings
from mea.runtime.agents.access import require_installed, resolve
from mea.runtime.agents.run import AgentRequest
from mea.runtime.errors import MeaError
from mea.sandbox.gateway import Handle
from mea.sandbox.protocol import Limits, Stop
from scripted import ENVIRON, KEY, BreakOff, Model, Run, Say, Status, steps
from webserver import serving

ONE_OF_EACH = ["claude_code", "codex", "builtin"]


def command(text):
    return Settings("command", command=text)


def test_a_command_gets_its_prompt_twice_and_its_role_and_schema(bench):
    prompt = "/x $(id) 'é'\n" * 50_000
    assert bench.run(command('cat - "$MEA_PROMPT_FILE"'), prompt=prompt).reply == prompt * 2
    result = bench.run(command('echo log >&2; echo "$MEA_ROLE $MEA_SCHEMA"'), "auditor", schema={"type": "object"})
    assert (result.reply, result.data) == ('auditor {"type": "object"}\n', {"type": "object"})
    assert (result.outcome.output, result.usage.cost) == (b"log\n", None)


def test_a_manager_sees_no_workspace(bench):
    (bench.project / "code").touch()
    result = bench.run(command('ls -A . "$MEA_PROJECT" | grep -c code; true'), "manager")
    assert result.reply == "0\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [("echo fine; echo broke >&2; exit 3", "exited with status 3\nbroke"), ("yes", f"longer than {TEXT_LIMIT:,}")],
)
def test_a_command_that_fails_has_no_reply(bench, text, reason):
    result = bench.run(command(text))
    assert (result.ending, result.reply) == ("crashed", "") and reason in result.reason


def test_an_acp_agent_that_prints_one_endless_line_has_crashed(bench):
    result = bench.run(Settings("acp", command="head -c 100000000 /dev/zero"))
    assert result.ending == "crashed" and "did not answer initialize" in result.reason


def test_an_agent_that_prints_events_without_end_is_ended_at_its_limit_on_output(bench):
    asks = json.dumps({"id": "x" * 10_000, "method": "ask"})
    result = bench.run(Settings("acp", command=f"yes '{asks}'"), limits=Limits(output=3 * TEXT_LIMIT))
    assert (result.ending, result.reason) == ("crashed", "it passed its limit on output")


def test_an_mcp_server_whose_list_never_ends_is_a_tool_error(bench):
    answer = """sed -un 's/.*"id": \\([0-9]*\\).*/{"id": \\1, "result": {"nextCursor": "more"}}/p'"""
    with Model(steps(Say("ok"))) as model:
        result = bench.run(model.settings("builtin", mcp=(McpServer("endless", "sh", ("-c", answer)),)))
    assert result.ending == "tool_error" and "100 pages" in result.reason


def test_other_hosts_and_keys(bench):
    script = """python3 -c "
import os, urllib.request as r
r.urlopen(r.Request(os.environ['OTHER_URL'] + '/responses', b'{}', {'Authorization': os.environ['OTHER']}))
r.urlopen('http://127.0.0.2:9/')" """
    with Model(steps(Say("hi"))) as model:
        handle = Handle("OTHER", "another-made-up-key", model.url)
        result = bench.run(command(script), hosts=(f"127.0.0.1:{model.server_port}",), handles=(handle,))
    assert model.keys == {"another-made-up-key"} and result.refused_hosts == ("127.0.0.2:9",)


@pytest.mark.needs("curl")
def test_an_agent_without_hosts_is_refused_at_once_and_told_why(bench):
    with serving() as server, Model(steps(Run(f"curl -s --noproxy '' {server.url}"), Say("ok"))) as model:
        result = bench.run(model.settings("builtin"))
    assert "it is not in `network`" in model.talks[-1].results[0]
    assert (result.refused_hosts, server.seen) == ((server.host,), [])


def test_many_sessions_at_once_leave_nothing_open(bench):
    def script(talk):
        return Say(talk.results[0]) if talk.results else Run("echo " + talk.prompt.split()[-1])

    with Model(script) as model:
        bench.run(model.settings("builtin"))
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda n: bench.run(model.settings("builtin"), prompt=f"n{n}"), range(16)))
    assert [result.reply.split()[0] for result in results] == [f"n{n}" for n in range(16)]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mea-agent")]


def test_a_session_that_is_cancelled_or_has_no_budget_calls_no_model(bench):
    with contextlib.closing(Stop()) as stop, Model(steps(Run("touch x"))) as model:
        stop.set()
        assert bench.run(model.settings("builtin"), stop=stop).ending == "cancelled"
        assert bench.run(model.settings("claude_code"), max_cost=0).ending == "over_budget"
    assert model.talks == []


def test_the_builtin_shell_survives_what_a_command_does(bench):
    script = steps(Run("cat; exit 4"), Run("sleep 99 & printf 'no newline'"), Run("echo 'open"), Say("ok"))
    with Model(script) as model:
        assert bench.run(model.settings("builtin")).reply == "ok"
    assert model.talks[-1].results[:2] == ["\n[exit status 4]", "no newline\n[exit status 0]"]


def test_cost_comes_from_the_prices_and_is_limited(bench):
    with Model(steps(Run("true"))) as model:
        result = bench.run(model.settings("builtin", prices=Prices(1000, 10_000, cached=500)), max_cost=0.3)
    assert (result.ending, result.usage.calls) == ("over_budget", 2)
    assert result.usage.cost == pytest.approx(2 * (60 * 1000 + 10 * 10_000 + 40 * 500) / 1e6)


def test_claude_code_knows_its_own_cost_and_reads_the_projects_instructions_but_no_hooks(bench):
    (bench.project / "CLAUDE.md").write_text("HOUSE-RULES")
    (bench.project / ".claude").mkdir()
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    (bench.project / ".claude/settings.json").write_text(json.dumps({"hooks": hooks}))
    with Model(steps(Run("true"))) as model:
        result = bench.run(model.settings("claude_code"), max_cost=0.0005)
    assert result.ending == "over_budget" and result.usage.cost > 0.0005
    assert "HOUSE-RULES" in model.talks[0].text and "hooked" not in bench.listing()


def test_codex_with_its_own_default_model(bench):
    with Model(steps(Run("echo hi >made"), Say("ok"))) as model:
        assert bench.run(model.settings("codex", model=None)).reply == "ok"
        bench.run(model.settings("codex", model=None), "manager")
    assert bench.listing() == ["made"]
    assert "exec_command(args" in model.talks[0].text and "exec_command(args" not in model.talks[-1].text


@pytest.mark.parametrize("agent", ONE_OF_EACH)
def test_an_mcp_server_that_does_not_start_is_a_tool_error(bench, agent):
    with Model(steps(Say("ok"))) as model:
        result = bench.run(model.settings(agent, mcp=(McpServer("broken", "false"),)))
    assert result.ending == "tool_error" and "broken" in result.reason, result.reason


def test_a_reply_that_the_model_cut_short_is_no_reply(bench):
    with Model(steps(Say("All is well, except", cut_short=True))) as model:
        result = bench.run(model.settings("builtin"))
    assert (result.ending, result.reply) == ("crashed", "") and "cut off" in result.reason


def test_an_answer_that_breaks_off_is_the_providers_fault(bench):
    with Model(steps(BreakOff())) as model:
        result = bench.run(model.settings("builtin"))
    assert (result.ending, result.error.retryable, result.reply) == ("provider_error", True, "")


def test_retries_are_bounded(bench):
    with Model(steps(Status(500, retry_after=0))) as model:
        result = bench.run(model.settings("builtin"))
    assert (result.ending, result.error.status, result.error.retryable) == ("provider_error", 500, True)
    assert len(model.talks) == 6


@pytest.mark.parametrize(
    "agent", [pytest.param(name, marks=pytest.mark.registry) for name in (*ONE_OF_EACH, "hermes", "opencode")]
)
def test_a_provider_that_cannot_be_reached(bench, agent):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench.run(Settings(agent, "m", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1"))
    assert result.ending == "provider_error" and result.error.retryable, result.reason
    assert result.error.status == 502 and "the request failed" in result.reason


def test_a_claude_subscription(bench):
    with Model(steps(Run("echo $CLAUDE_CODE_OAUTH_TOKEN; env | grep -c made-u[p]"), Say("ok"))) as model:
        environ = {"CLAUDE_CODE_OAUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": model.url}
        result = bench.run(Settings("claude_code"), access=resolve(Settings("claude_code"), environ))
    headers = model.talks[0].headers
    assert (result.reply, headers["authorization"], headers["x-api-key"]) == ("ok", f"Bearer {KEY}", None)
    assert "oauth-" in headers["anthropic-beta"] and model.talks[-1].results[0].split()[-1] == "0"


def log_in(folder, expiry):
    token = f"head.{base64.urlsafe_b64encode(json.dumps({'exp': expiry}).encode()).decode().rstrip('=')}.signature"
    tokens = {"access_token": token, "refresh_token": "made-up-refresh", "account_id": "account-7"}
    (folder / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": None, "tokens": tokens}))
    return token


def test_a_codex_subscription(bench, tmp_path):
    token = log_in(tmp_path, 2**40)
    access = resolve(Settings("codex"), {"CODEX_HOME": str(tmp_path)})
    assert access.upstream == "https://chatgpt.com/backend-api/codex"
    with Model(steps(Say("ok"))) as model:
        result = bench.run(Settings("codex"), access=replace(access, upstream=model.url))
    assert (result.reply, model.keys, model.talks[0].headers["chatgpt-account-id"]) == ("ok", {token}, "account-7")
    log_in(tmp_path, 1)
    with pytest.raises(MeaError, match="expired"):
        resolve(Settings("codex"), {"CODEX_HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings("claud"), "no agent named 'claud'. Choose one of: claude_code"),
        (Settings("claude_code"), "set ANTHROPIC_API_KEY.*claude setup-token"),
        (Settings("codex"), "OPENAI_API_KEY"),
        (Settings("codex", wire="chat"), "can't use the wire"),
        (Settings("builtin"), "needs a model"),
        (Settings("builtin", "claude-x"), "set ANTHROPIC_API_KEY"),
        (Settings("builtin", "m", key_env="UNSET"), "set UNSET"),
        (Settings("builtin", "m", key_env="sk-123"), "not the key itself"),
        (Settings("builtin", "m", key_env="BROKEN"), "line break"),
        (Settings("builtin", "m", base_url="localhost:8000"), "base URL"),
        (Settings("builtin", "m", base_url="http://me:pw@host/v1"), "base URL"),
        (Settings("builtin", "m", mcp=(McpServer("a b", "x"),)), "MCP server 'a b'"),
        (Settings("acp"), "needs `command`"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(MeaError, match=message):
        resolve(settings, {"HOME": str(tmp_path), "BROKEN": "a\nb"})


def test_a_limit_on_cost_that_cannot_be_enforced_is_refused():
    with pytest.raises(MeaError, match="needs `prices`"):
        resolve(Settings("codex", key_env="SCRIPTED_KEY"), ENVIRON, max_cost=1)


def test_the_usual_key_does_not_go_to_another_address_and_no_repr_shows_a_key():
    settings = Settings("builtin", "m", base_url="http://localhost:8000/v1")
    assert resolve(settings, {"OPENAI_API_KEY": KEY}).key is None
    access = resolve(replace(settings, key_env="SCRIPTED_KEY"), ENVIRON)
    request = pickle.loads(pickle.dumps(AgentRequest("executor", settings, "go", access)))
    assert request.access.key == KEY and KEY not in repr(request)


def test_an_agent_from_an_entry_point_that_is_not_installed(bench, tmp_path, monkeypatch):
    (tmp_path / "other-1.dist-info").mkdir()
    (tmp_path / "other-1.dist-info/METADATA").write_text("Name: other\nVersion: 1\n")
    (tmp_path / "other-1.dist-info/entry_points.txt").write_text("[mea.adapters]\nother = other_agent\n")
    (tmp_path / "other_agent.py").write_text(
        "from mea.adapters.command import converse, Invocation\n"
        "PROGRAM, INSTALL = 'only-on-the-host', 'get it'\n"
        "access = lambda settings, environ: None\n"
        "invocation = lambda task: Invocation((PROGRAM,))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MeaError, match=r"`only-on-the-host` is not on PATH.*get it"):
        require_installed(Settings("other"))
    (tmp_path / "only-on-the-host").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    result = bench.run(Settings("other"))
    assert result.ending == "crashed" and "get it" in result.reason
