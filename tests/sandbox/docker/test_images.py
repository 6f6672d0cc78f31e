import gzip
import hashlib
import json
import platform
import shutil
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from commandline import MEA, document, mea, plan_file
from engine import IMAGE, busybox
from mea.sandbox.protocol import SandboxError
from projects import contract

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@pytest.fixture
def registry():
    """Serves the image `tools` on loopback, taking two seconds over its layer."""
    files = busybox(pulled=uuid.uuid4().hex)
    layer = gzip.compress(files, 1)
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    rootfs = {"type": "layers", "diff_ids": [digest(files)]}
    config = json.dumps({"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}).encode()

    def named(kind, data):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest(data)}

    parts = {"config": named("container.image.v1+json", config), "layers": [named("image.rootfs.diff.tar.gzip", layer)]}
    manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
    served = {"/v2/": b"{}", **{f"/v2/tools/blobs/{digest(blob)}": blob for blob in (config, layer)}}
    served |= {f"/v2/tools/manifests/{name}": manifest for name in ("latest", digest(manifest))}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = served.get(self.path, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}')
            self.send_response(200 if self.path in served else 404)
            self.send_header("Content-Type", MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:-100])
                time.sleep(2 if body is layer else 0)
                self.wfile.write(body[-100:])

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_missing_image_is_pulled_outside_the_timeout_or_refused(rig, registry, capsys):
    assert rig.launch("test -s /pulled", image=f"{registry}/tools", timeout=1.9).exit_code == 0
    said = capsys.readouterr().err
    assert f"pulling the image {registry}/tools" in said and " MB\n" in said
    with pytest.raises(SandboxError, match=r"(?s)could not pull the image .*/absent.*docker login"):
        rig.launch("true", image=f"{registry}/absent")
    with pytest.raises(SandboxError, match="`mea image build agents`"):
        rig.launch("true", image="mea-agents:absent")


def test_a_name_keeps_the_version_that_was_seen_first(engine, rig):
    name = f"mea-test-{uuid.uuid4().hex}"
    assert rig.sandbox.image_id(name) == rig.sandbox.image_id("no name") == ""
    engine.api.import_image_from_data(busybox(version="1"), name)
    first = engine.api.inspect_image(name)["Id"]
    assert rig.sandbox.image_id(name) == first
    engine.api.import_image_from_data(busybox(version="2"), name)
    assert rig.launch("cat /version", image=name).output == b"1" and rig.sandbox.image_id(name) == first


def test_the_fingerprint_follows_the_toolchain_beside_images(engine, open_rig, tmp_path, monkeypatch):
    def fingerprint():
        return open_rig(image=None, needs={"image"}).sandbox.fingerprint

    (tmp_path / "tools/bin").mkdir(parents=True)
    before = fingerprint()
    assert fingerprint() == before
    monkeypatch.setenv("PATH", f"{tmp_path}/tools/bin", prepend=":")
    assert fingerprint() != before


def test_nothing_made_in_an_earlier_version_of_an_image_is_used_again(engine, project):
    name = f"mea-test-{uuid.uuid4().hex}"
    setup = {"run": "mkdir built; cp /version built || true", "outputs": ["built"]}
    copy = contract("copy", "cat /version built/version > seen", ["seen"], image=name, hermetic=True)
    plan = plan_file(project, copy, setup=setup)
    for version in "12":
        engine.api.import_image_from_data(busybox(version=version), name)
        mea(project, "run", plan)
        assert project.read("seen") == version * 2
        (project / "seen").unlink()
    assert document(project, "run", plan)["contracts"][0]["attempts"][0]["reused"]


def test_a_build_that_fails_says_why(engine, project):
    done = mea(project, "image", "build", "--base", IMAGE, "--network", "none", status=2)
    assert b"apt-get: not found" in done.stderr and b"Debian family" in done.stderr
    assert b"agents, base, ray" in mea(project, "image", "build", "other", status=2).stderr


@pytest.mark.registry
def test_the_images_build_on_an_imported_base(engine, project, tmp_path):
    root = tmp_path / "debian"
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True, capture_output=True)
    shutil.copytree("/usr/local/share/ca-certificates", root / "usr/local/share/ca-certificates")
    subprocess.run(["tar", "-C", root, "-cf", tmp_path / "root.tar", "."], check=True)
    trust = [f"ENV {name}=/etc/ssl/certs/ca-certificates.crt" for name in ("PIP_CERT", "NODE_EXTRA_CA_CERTS")]
    engine.api.import_image_from_file(str(tmp_path / "root.tar"), "mea-test-debian", changes=trust)
    for name in ("base", "ray", "agents"):
        subprocess.run([*MEA, "image", "build", name, "--base", "mea-test-debian", "--network", "host"], check=True)
        assert engine.api.images(f"mea-{name}")
    assert document(project, "doctor", "--image", "mea-base")["healthy"]
