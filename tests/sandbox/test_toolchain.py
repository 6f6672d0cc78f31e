import contextlib
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from mea.sandbox.backends import open_sandbox
from mea.sandbox.protocol import Bind, Launch

SYSTEM = "/usr/bin:/bin"
WHICH_PYTHON = "python -c 'import sys, ssl; print(sys.version, sys.prefix)'"


def write(path, text="secret", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def on_host(script, cwd):
    return subprocess.run(script, shell=True, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def inside(tmp_path, project):
    def run(script, *mounts, project=project, state=tmp_path / "state", mounted=True):
        with contextlib.closing(open_sandbox("auto", state, str(project))) as sandbox:
            (state / "tree").mkdir(exist_ok=True)
            snapshot = [Bind(str(state / "tree"), str(project), True)] if mounted else []
            for mount in mounts:
                (state / "tree" / os.path.relpath(mount.target, project)).mkdir(parents=True, exist_ok=True)
            outcome = sandbox.run(Launch(("sh", "-ec", script), str(project), (*snapshot, *mounts), 120))
        assert outcome.exit_code == 0, outcome.output.decode()
        return outcome.output.decode()

    return run


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT", "XDG_DATA_HOME", "UV_PYTHON_INSTALL_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.needs("pyenv")
def test_pyenv(inside, project, monkeypatch):
    root = on_host("pyenv root", project).strip()
    if not (versions := on_host("pyenv versions --bare", project).split()):
        pytest.skip("pyenv has no Python")
    monkeypatch.setenv("PATH", f"{root}/shims:{os.path.dirname(shutil.which('pyenv'))}:{SYSTEM}")
    monkeypatch.setenv("PYENV_VERSION", versions[-1])
    assert inside(WHICH_PYTHON) == on_host(WHICH_PYTHON, project)


@pytest.mark.parametrize("name", [".venv", "services/api/.venv"])
def test_a_venv_in_the_project_has_its_base_interpreter(inside, project, monkeypatch, name):
    venv = project / name
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    monkeypatch.setenv("PATH", SYSTEM)
    script = WHICH_PYTHON if name == ".venv" else f"{name}/bin/{WHICH_PYTHON}"
    assert inside(script, Bind(str(venv), str(venv))) == f"{sys.version} {venv}\n"


@pytest.mark.needs("uv")
def test_uv_and_a_venv_on_path(inside, tmp_path, project, monkeypatch):
    on_host(f"uv venv --offline -q -p {sys.executable} {tmp_path}/env", project)
    write(tmp_path / "env/pip.conf")
    monkeypatch.setenv("PATH", f"{tmp_path}/env/bin:{os.environ['PATH']}")
    assert inside(f"! grep -s secret {tmp_path}/env/pip.conf && {WHICH_PYTHON}") == f"{sys.version} {tmp_path}/env\n"
    assert inside("uv venv --offline -q; uv run --offline --no-project python -c 'print(6 * 7)'") == "42\n"


@pytest.mark.needs("node")
def test_node_and_the_projects_programs(inside, project):
    write(project / "node_modules/.bin/tool", "#!/usr/bin/env node\nconsole.log(process.version)", 0o755)
    modules = str(project / "node_modules")
    assert inside("tool", Bind(modules, modules)) == on_host("node --version", project)


@pytest.mark.needs("cargo")
def test_cargo_builds_offline(inside):
    assert inside("cargo init -q --vcs none --name x; cargo run -q --offline") == "Hello, world!\n"


def test_programs_in_home_run_and_no_credential_shows(inside, home, monkeypatch):
    nvm, tool, conda = home / ".nvm/versions/node/v1", home / ".local/share/uv/tools/t", home / "miniconda"
    for prefix, name in (nvm, "a"), (tool, "b"), (conda, "c"), (home / ".cargo", "cargo"):
        write(prefix / "bin" / name, f"#!/bin/sh\ncat {prefix}/lib/data", 0o755)
        write(prefix / "lib/data", name)
    write(conda / "conda-meta/history", "")
    write(home / ".cargo/registry/crate", "crate")
    write(home / "bin/d", "#!/bin/sh\nprintf d", 0o755)
    write(home / ".local/bin/README", "")
    (home / ".local/bin/b").symlink_to(tool / "bin/b")
    (home / ".local/bin/key").symlink_to(write(home / ".ssh/key"))
    for path in (".npmrc", ".cargo/credentials.toml", ".local/share/keyrings/k", "miniconda/.condarc", "notes"):
        write(home / path)
    for path in (nvm / "etc/npmrc", tool / "uv-receipt.toml", conda / "envs/e/pip.conf", conda / "pkgs/urls.txt"):
        write(path)
    folders = (home, home / "bin", home / ".local/bin", nvm / "bin", conda / "bin", home / ".cargo/bin", "/", "/tmp")
    monkeypatch.setenv("PATH", f"{':'.join(map(str, folders))}::.:{SYSTEM}")
    monkeypatch.setenv("SOME_TOKEN", "secret")
    script = f"a; b; c; d; cat $CARGO_HOME/registry/crate; grep -Rsl secret {home} /proc/1/environ || :"
    assert inside(f"{script}; printf %s $SOME_TOKEN") == "abcdcrate"


@pytest.mark.parametrize("mounted", [True, False])
@pytest.mark.parametrize("state", ["state", "project/.state"])
def test_a_shown_folder_hides_the_project_and_the_state(inside, tmp_path, monkeypatch, state, mounted):
    tools = tmp_path / "tools"
    write(tools / "project/bin/live")
    write(tools / state / "ledger")
    write(tools / "visible", "secret")
    monkeypatch.setenv("PATH", f"{tools}:{tools}/project/bin:{SYSTEM}")
    found = inside(f"grep -rl secret {tools}", project=tools / "project", state=tools / state, mounted=mounted)
    assert found == f"{tools}/visible\n"


def test_a_forged_venv_shows_nothing(inside, tmp_path, project):
    private = Path(write(tmp_path / "private/bin/python", mode=0o755)).parent
    write(project / ".venv/pyvenv.cfg", f"home = {private}\n")
    (project / ".venv/bin").mkdir()
    (project / ".venv/bin/python").symlink_to(private / "python")
    assert inside(f"[ -e {private} ] || echo hidden") == "hidden\n"


def test_the_fingerprint_follows_the_toolchain(tmp_path, project, monkeypatch):
    def fingerprint():
        with contextlib.closing(open_sandbox("auto", tmp_path / "state", str(project))) as sandbox:
            return sandbox.fingerprint

    write(tmp_path / "tools/one")
    monkeypatch.setenv("PATH", f"{tmp_path}/tools:{SYSTEM}")
    before = fingerprint()
    assert fingerprint() == before
    write(tmp_path / "tools/two")
    assert fingerprint() != before


@pytest.mark.needs("cargo")
def test_cargo_builds_from_its_read_only_registry_cache(inside, tmp_path, monkeypatch):
    monkeypatch.setenv("CARGO_HOME", str(tmp_path / "cargo"))
    site, tree = tmp_path / "site", tmp_path / "state/tree"
    write(tmp_path / "leaf-1.0.0/Cargo.toml", '[package]\nname = "leaf"\nversion = "1.0.0"\n')
    write(tmp_path / "leaf-1.0.0/src/lib.rs", "pub const N: u8 = 42;")
    crate = Path(shutil.make_archive(str(site / "leaf"), "gztar", tmp_path, "leaf-1.0.0"))
    checksum = hashlib.sha256(crate.read_bytes()).hexdigest()
    write(
        site / "le/af/leaf",
        json.dumps({"name": "leaf", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}),
    )
    write(tree / "Cargo.toml", '[package]\nname = "x"\n[dependencies]\nleaf = { version = "1", registry = "own" }\n')
    write(tree / "src/main.rs", 'extern crate leaf; fn main() { println!("{}", leaf::N) }')
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=site)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        write(site / "config.json", json.dumps({"dl": address + "/{crate}.tar.gz"}))
        write(tree / ".cargo/config.toml", f'[registries.own]\nindex = "sparse+{address}/"\n')
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        on_host("no_proxy=127.0.0.1 cargo fetch", tree)
        server.shutdown()
    assert inside("cargo run -q --offline") == "42\n"


def test_gos_modules_show_without_their_clones_or_the_build_cache(inside, home, monkeypatch):
    write(home / "go/bin/go", "#!/bin/sh\ncat $GOMODCACHE/leaf", 0o755)
    write(home / "go/pkg/mod/leaf", "leaf")
    for path in ("go/pkg/mod/cache/vcs/clone/config", "go/src/other/main.go", ".cache/go-build/00/entry"):
        write(home / path)
    for name in ("GOPATH", "GOMODCACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{home}/go/bin:{SYSTEM}")
    assert inside(f"go; grep -Rsl secret {home} || :") == "leaf"


@pytest.mark.parametrize(("top", "shown"), [("code", True), (".", False), (None, False)])
def test_settings_above_the_project_show_only_within_a_repository_below_home(inside, home, top, shown):
    settings = write(home / "code/.editorconfig", "mine")
    (project := home / "code/project").mkdir()
    if top:
        write(home / top / ".git/HEAD")
    assert inside(f"cat {settings} 2> /dev/null || :", project=project) == ("mine" if shown else "")
