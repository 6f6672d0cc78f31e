"""Network and secrets, through whole runs."""

import base64
import os

import pytest

from commandline import mea
from engine import IMAGE
from mea.runtime import MeaError
from mea.runtime.secrets import Key
from projects import contract, statuses
from webserver import serving

VALUE = "made-Up-5f1c9a7e3b2d8c4f6a0e"
PLAIN = {"secret": {"TOKEN": {"plain": True}}}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)


def assert_nowhere(report, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    everything = (report.model_dump_json().encode() + b"".join(path.read_bytes() for path in files)).lower()
    for form in (VALUE[:12].encode(), VALUE[-12:].encode(), base64.b64encode(VALUE.encode())[:16]):
        assert form.lower() not in everything


@pytest.mark.needs("curl")
def test_network_reaches_listed_hosts_alone_and_refusals_are_reported(project):
    with serving(lambda request: request.reply(b"hello")) as server, serving() as other:
        fetch, listed = f"curl -fsS {server.url}", {"network": [server.host]}
        report = project.run(
            contract("listed", f"{fetch} > a", "a", [f"! {fetch}", {"run": fetch, **listed}], **listed),
            contract("none", fetch),
            contract("direct", f"curl -fsS {other.url}", **listed),
            contract("proxied", f"curl -fsS --noproxy '' {other.url}", **listed),
        )
    assert statuses(report) == {"listed": "verified", "none": "failed", "direct": "failed", "proxied": "failed"}
    assert project.read("a") == "hello" and not other.seen
    assert report.contracts[3].attempts[0].refused == [other.host] and other.host in report.contracts[3].reason


@pytest.mark.needs("curl")
def test_an_api_key_is_usable_and_never_inside(project, mea_home, monkeypatch):
    with serving(lambda request: request.reply(str(request.headers).encode())) as server:
        monkeypatch.setenv("ANTHROPIC_API_KEY", VALUE)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        run = 'env > a; curl -fsS -H "x-api-key: $ANTHROPIC_API_KEY" "$ANTHROPIC_BASE_URL/v1" "$API/x" >> a'
        report = project.run(
            contract("ask", run, "a", 'test -z "$TOKEN$API"', secrets=["ANTHROPIC_API_KEY", "TOKEN"]),
            plan={"secret": {"TOKEN": {"upstream": f"{server.url}/own", "base_url": "API"}}},
        )
    assert report.status == "completed" and "Bearer [masked]" in project.read("a")
    sent = [(request.path, request.headers["x-api-key"], request.headers["Authorization"]) for request in server.seen]
    assert sent == [("/v1", VALUE, None), ("/own/x", "mea-placeholder-ANTHROPIC_API_KEY", f"Bearer {VALUE}")]
    assert_nowhere(report, mea_home, project.path)


@pytest.mark.needs("curl")
def test_a_plain_secret_is_masked_wherever_it_is_printed(project, mea_home):
    project.write({".gitignore": "*.log\n"})
    run = """test ${#TOKEN} = 28 || exit 9; echo $TOKEN > $TOKEN.log
        echo $TOKEN | base64; echo $TOKEN | cut -c-14 | tr -d '\\n'; sleep 0.1; echo $TOKEN | cut -c15-
        curl -s http://$TOKEN.test/; yes $TOKEN | head -n 50000"""
    report = project.run(
        contract("loud", run, checks='test -z "$TOKEN"', secrets="TOKEN", network="a.test"), plan=PLAIN
    )
    attempt = report.contracts[0].attempts[0]
    assert (report.status, attempt.dropped, attempt.refused) == ("completed", ["[masked].log"], ["[masked].test:80"])
    logs = mea(project, "logs", "loud").out
    assert "[masked]" in logs and "bytes left out" in logs and VALUE[:8] not in logs and VALUE[-8:] not in logs
    assert_nowhere(report, mea_home)
    assert VALUE not in repr(Key("TOKEN", VALUE, None))


def test_a_diff_that_holds_a_secret_fails_and_is_not_stored(project, mea_home, snapshots):
    project.write({"old": "text\n"})
    leaks = {
        "old": "echo $TOKEN >> old",
        "name": "mkdir name; touch name/$TOKEN",
        "link": "ln -s $TOKEN link",
        "encoded": "(seq 20; echo $TOKEN) | base64 > encoded",
        "large": "(head -c 1048570 /dev/zero; echo $TOKEN) > large; chmod 0 large",
        "failing": "echo $TOKEN > elsewhere; false",
    }
    contracts = [contract(name, run, name, secrets="TOKEN") for name, run in leaks.items()]
    report = project.run(*contracts, contract("clean", "echo ${#TOKEN} > clean", "clean", secrets="TOKEN"), plan=PLAIN)
    assert statuses(report) == {**dict.fromkeys(leaks, "failed"), "clean": "verified"}
    assert all("wrote the secret TOKEN" in each.reason for each in report.contracts[:-1])
    assert_nowhere(report, mea_home, project.path)


@pytest.mark.parametrize(
    ("keys", "table", "message"),
    [
        ({"secrets": "ABSENT"}, {"ABSENT": {"plain": True}}, "ABSENT, which is not set"),
        ({"secrets": "TOKEN"}, {}, r"add a table \[secret.TOKEN\]"),
        ({}, {"TOKEN": {}}, "add 'upstream'"),
        ({}, {"TOKEN": {"upstream": "https://me:word@a.test"}}, "with no user, password"),
        ({}, {"TOKEN": {"upstream": "https://a.test", "plain": True}}, "sent nowhere"),
        ({"network": "https://a.test/"}, {}, "expected a host such as"),
    ],
)
def test_mistakes_are_refused_before_the_start(project, keys, table, message):
    with pytest.raises(MeaError, match=message):
        project.run(contract("first", "touch a", "a"), contract("b", "true", **keys), plan={"secret": table})
    assert os.listdir(project) == []


def test_setup_network_and_secrets_work_in_an_image(project, engine, mea_home):
    with serving(lambda request: request.reply(b"hello\n")) as server:
        fetch = f"mkdir lib && wget -Y off -qO lib/a {server.url}"
        run = "cat lib/a > a && test -x /bin/busybox && test ! -e /usr/bin/git && echo $TOKEN"
        plan = {**PLAIN, "setup": {"run": fetch, "outputs": "lib", "network": server.host}}
        leak = contract("leak", "echo $TOKEN > b", "b", secrets="TOKEN")
        report = project.run(contract("a", run, "a", secrets="TOKEN"), leak, plan=plan, image=IMAGE)
    assert (report.sandbox, statuses(report)) == ("docker", {"a": "verified", "leak": "failed"})
    assert project.read("a") == "hello\n" and "wrote the secret" in report.contracts[1].reason
    assert_nowhere(report, mea_home)
