import base64
import contextlib
import gzip
import http.client
import socket
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mea.sandbox.backends import open_sandbox
from mea.sandbox.gateway import Gateway, Handle, hosts
from mea.sandbox.gateway.mask import Mask, Masking
from mea.sandbox.protocol import Bind, Launch
from registry import publish
from webserver import certificate_in, serving

KEY = "sk-made-up-0123456789/abcdef"


@pytest.fixture
def gateway(mea_home, monkeypatch):
    """Its resolver knows only `names`, and gives 127.0.0.1 for the rest."""

    async def resolve(host):
        made.asked.append(host)
        return made.names.get(host, ["127.0.0.1"])

    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with contextlib.closing(Gateway(mea_home / ("long" * 40), resolve)) as made:
        made.asked, made.names = [], {}
        yield made


def ask(passage, method, target, body=None, headers=()):
    connection = http.client.HTTPConnection("inside")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(30)
    folder, _, name = passage.ports[next(iter(passage.handles), passage.proxy)].rpartition("/")
    with contextlib.chdir(folder):
        connection.sock.connect(name)
    connection.request(method, target, body, dict(headers))
    return connection.getresponse()


@pytest.mark.needs("curl", "npm")
@pytest.mark.parametrize("tls", [False, True])
def test_curl_git_pip_and_npm_work_through_the_proxy(gateway, mea_home, tmp_path, tls):
    certificate, work = certificate_in(tmp_path), tmp_path / "work"
    work.mkdir()
    (work / "ca").write_bytes(certificate.read_bytes())
    with serving(folder=tmp_path / "served", certificate=tls and certificate) as server:
        url = server.url.replace("127.0.0.1", "packages.test")
        publish(tmp_path / "served", url)
        insecure = "" if tls else "--trusted-host packages.test"
        script = f"""set -e
            curl -fsS {url}/repository/answer -o named; curl -fsS {server.url}/repository/answer -o listed
            git clone -q {url}/repository/.git cloned
            python -m pip download -q --disable-pip-version-check -i {url}/simple {insecure} tiny
            npm install --no-audit --no-update-notifier --prefix . --registry {url}/npm tiny"""
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"), f"{work}/ca")
        with (
            contextlib.closing(open_sandbox("bwrap", mea_home, str(work))) as sandbox,
            gateway.open([f"packages.test:{server.port}", server.host]) as passage,
        ):
            mounts, env = (Bind(str(work), str(work), True),), passage.env | trust
            outcome = sandbox.run(Launch(("sh", "-c", script), str(work), mounts, 120, env, ports=passage.ports))
    assert (outcome.exit_code, passage.refused) == (0, []), outcome.output.decode()
    for name in ("named", "listed", "cloned/answer", "node_modules/tiny/index.js"):
        assert (work / name).read_text().endswith("42")
    assert list(work.glob("tiny-*.whl"))


def test_a_host_or_port_that_is_not_listed_is_refused_and_never_looked_up(gateway):
    with serving(lambda request: request.reply(b"in")) as server, serving() as other:
        with gateway.open([f"*.a.test:{server.port}", server.host]) as passage:
            assert ask(passage, "GET", f"http://x.a.test:{server.port}/", headers={"Host": "b.test"}).read() == b"in"
            targets = [f"xa.test:{server.port}", f"x.a.test:{other.port}", other.host]
            for target in targets:
                assert ask(passage, "GET", f"http://{target}/").status == ask(passage, "CONNECT", target).status == 403
            assert ask(passage, "GET", "/").status == ask(passage, "CONNECT", "a.test").status == 400
        assert (passage.refused, gateway.asked, other.seen) == (targets, ["x.a.test"], [])
        assert [request.headers["Host"] for request in server.seen] == [f"x.a.test:{server.port}"]


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_name_for_a_private_address_is_refused_unless_the_address_is_listed(gateway, address):
    gateway.names["a.test"] = [address]
    with serving(lambda request: request.reply(b"in")) as server:
        name = f"a.test:{server.port}"
        with gateway.open([name, f"*:{server.port}"]) as passage:
            for target in (name, server.host):
                assert ask(passage, "GET", f"http://{target}/").status == ask(passage, "CONNECT", target).status == 403
        with gateway.open([], [Handle("K", KEY, f"http://{name}")]) as keyed:
            assert ask(keyed, "GET", "/").status == 403
        assert (passage.refused, server.seen) == ([name, server.host], [])
        with gateway.open([name, server.host]) as passage:
            assert ask(passage, "GET", f"http://{name}/").read() == b"in"


def test_which_addresses_are_private():
    private = "10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.1.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1%eth0 fd00::1"
    private += " fec0::1 ::ffff:10.0.0.1 ::ffff:a9fe:101 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1 nonsense"
    allowlist = hosts.Allowlist(["*", "10.9.9.9:5432"])
    assert [address for address in private.split() if allowlist.admits(address, 443)] == []
    assert all(allowlist.admits(address, 443) for address in ("11.1.1.1", "::ffff:11.1.1.1", "2a00::1"))
    assert allowlist.admits("::ffff:10.9.9.9", 5432) and not allowlist.admits("10.9.9.9", 443)


def test_a_handle_adds_its_key_for_its_upstream_alone_and_masks_an_echo(gateway, tmp_path, monkeypatch):
    def respond(request):
        echo = request.headers["x-api-key"]
        headers = {"Content-Encoding": "gzip", "X-Echo": echo, "Location": other.url}
        request.reply(gzip.compress(f"key {echo}.".encode()), 307, headers)

    def tap(*head):
        tapped.append(head[:3])
        return SimpleNamespace(feed=tapped.append, end=lambda: tapped.append("end"))

    tapped, certificate = [], certificate_in(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with serving(respond, certificate=certificate) as server, serving() as other:
        handle = Handle("K", KEY, f"{server.url}/v1", "x-api-key", "", tap)
        with gateway.open([], [handle]) as passage:
            response = ask(passage, "GET", "/v1/a?b", headers={"X-Api-Key": "mine", "Host": other.host})
            assert (response.status, response.read(), response.headers["X-Echo"]) == (307, b"key [masked].", "[masked]")
            for target in ("/v2", "/v1x", "/v1/../v2", "/v1/%2e%2e/v2", f"{other.url}/v1", f"//{other.host}/v1"):
                assert ask(passage, "GET", target).status == 403
    assert [(seen.headers.get_all("x-api-key"), seen.headers["Host"]) for seen in server.seen] == [([KEY], server.host)]
    assert tapped == [("GET", "/v1/a?b", 307), b"key [masked].", "end"]
    assert not other.seen and KEY not in repr(handle)


def test_a_key_is_not_sent_to_a_server_with_an_unknown_certificate(gateway, tmp_path):
    def tap(*head):
        tapped.append(head[:3])
        return SimpleNamespace(feed=tapped.append, end=lambda: tapped.append("end"))

    tapped = []
    with serving(certificate=certificate_in(tmp_path)) as server:
        with gateway.open([], [Handle("K", KEY, server.url, tap=tap)]) as passage:
            response = ask(passage, "GET", "/")
            assert response.status == 502 and b"CERTIFICATE_VERIFY_FAILED" in response.read()
        assert not server.seen
    head, body, end = tapped
    assert (head, end) == (("GET", "/", 502), "end") and b"CERTIFICATE_VERIFY_FAILED" in body


def test_a_handle_streams_both_ways_and_closing_cuts_it(gateway):
    began, cut = threading.Event(), threading.Event()

    def respond(request):
        request.rfile.read(3)
        began.set()
        request.rfile.read(3)
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\ndata: first\n\n")
        with contextlib.suppress(OSError):
            request.rfile.read()
        cut.set()

    def body():
        yield b"one"
        assert began.wait(30)
        yield b"two"

    with serving(respond) as server:
        with gateway.open([], [Handle("K", KEY, server.url)]) as passage:
            response = ask(passage, "POST", "/", body(), {"Content-Length": "6"})
            assert response.read(13) == b"data: first\n\n" and not cut.is_set()
        assert cut.wait(30)
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_the_way_out_is_the_hosts_own_proxy(gateway, monkeypatch):
    with serving(lambda request: request.reply(b"" if request.command == "CONNECT" else b"proxied")) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://me:word@{proxy.host}")
        name = f"a.test:{proxy.port}"
        with gateway.open([name, proxy.host]) as passage:
            assert ask(passage, "GET", f"http://{name}/x").read() == b"proxied"
            assert ask(passage, "CONNECT", name).status == 200
    assert [request.path for request in proxy.seen] == [f"http://{name}/x", name]
    assert {request.headers["Proxy-Authorization"] for request in proxy.seen} == {"Basic bWU6d29yZA=="}


@given(st.binary(max_size=80), st.lists(st.integers(0, 500)), st.booleans())
def test_masking_does_not_depend_on_where_a_stream_is_cut(around, cuts, prompt):
    mask, key = Mask([KEY]), KEY.encode()
    encoded = (base64.b64encode if prompt else base64.encodebytes)(around + key + around)
    data = around + key + key + around + encoded + key[:-1]
    masking, ends = Masking(mask, prompt=prompt), [0, *sorted(cuts), 9999]
    masked = b"".join(masking.feed(data[ends[at] : end]) for at, end in enumerate(ends[1:])) + masking.end()
    assert masked == mask(data) and masked.count(b"[masked]") == 3 + 2 * around.count(b"[masked]")
