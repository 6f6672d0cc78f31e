import io
import os
import platform
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mea.sandbox.docker.script import Script
from mea.sandbox.docker.syscalls import BUFFER, PROGRAMS
from mea.sandbox.docker.volumes import restore
from mea.sandbox.protocol import Launch, SandboxError


def archive(*entries):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, kind, link in (("0", tarfile.DIRTYPE, ""), *entries):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, link
            tar.addfile(entry)
    data.seek(0)
    return data


@pytest.mark.parametrize(
    "entries",
    [
        [("0/../outside/file", tarfile.REGTYPE, "")],
        [("0/link", tarfile.SYMTYPE, "../outside"), ("0/link/file", tarfile.REGTYPE, "")],
        [("0/old/file", tarfile.REGTYPE, "")],
        [("0/d", tarfile.DIRTYPE, ""), ("0/d", tarfile.SYMTYPE, "../outside"), ("0/d/file", tarfile.REGTYPE, "")],
        [("0/stolen", tarfile.LNKTYPE, "../outside/file")],
    ],
)
def test_what_comes_back_cannot_reach_outside(tmp_path, entries):
    for name in ("root", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/file").write_text("mine")
    (tmp_path / "root/old").symlink_to(tmp_path / "outside")
    with pytest.raises(SandboxError, match="damaged"):
        restore(archive(*entries), str(tmp_path / "root"), tmp_path)
    assert (tmp_path / "outside/file").read_text() == "mine" and not (tmp_path / "root/stolen").exists()


@given(st.binary(max_size=40), st.lists(st.integers(1, 50), min_size=1))
def test_marks_are_found_however_the_stream_is_cut(printed, sizes):
    script = Script(Launch(("true",), "/", (), 1), {}, None)
    mark = script._mark
    rest, found = mark + printed + b"\x1e" + mark + b"memory.peak 7\n", b""
    while rest:
        sizes.append(size := sizes.pop(0))
        found, rest = found + script.output(rest[:size]), rest[size:]
    assert (found + script.output(b""), script.counters()) == (printed + b"\x1e", {"memory.peak": 7})


@pytest.mark.parametrize("machine", PROGRAMS)
def test_each_program_is_its_source_and_makes_calls(tmp_path, machine):
    emulator = [] if machine == platform.machine() else [f"qemu-{machine}"]
    if not all(map(shutil.which, [f"{machine}-linux-gnu-as", *emulator])):
        pytest.skip(f"needs binutils and an emulator for {machine}")
    program = PROGRAMS[machine]
    subprocess.run([f"{machine}-linux-gnu-as", Path(__file__).with_name(f"{machine}.s")], cwd=tmp_path, check=True)
    subprocess.run([f"{machine}-linux-gnu-objcopy", "-Obinary", "-j.text", "a.out"], cwd=tmp_path, check=True)
    assert (tmp_path / "a.out").read_bytes().hex() == program.code
    (path := tmp_path / "program").write_bytes(program.elf())
    os.chmod(path, 0o755)
    requests = program.request("write", 1, BUFFER, 200_000, data=b"x" * 200_000) + program.request("close", 99)
    done = subprocess.run([*emulator, path], input=requests, capture_output=True)
    assert done.stdout == b"x" * 200_000 + (200_000).to_bytes(8, "little") + (-9).to_bytes(8, "little", signed=True)
