"""Where only bubblewrap may make namespaces, mea works with no setting."""

import json

import users
from commandline import MEA

RESTRICTED = "import restricted, sys; restricted.execute(*sys.argv[1:])"


def document(folder, *arguments):
    done = users.run_python(RESTRICTED, *MEA, *arguments, "--json", folder=folder, env={"MEA_HOME": f"{folder}/state"})
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_demo_bears_out_its_claims(tmp_path):
    assert document(tmp_path, "demo")["ok"]


def test_the_doctor_finds_a_sound_sandbox_without_overlays(tmp_path):
    found = document(tmp_path, "doctor", "--sandbox", "bwrap")
    assert found["healthy"] and found["auto"] == "bwrap"
    assert "overlay" not in found["sandboxes"][0]["features"]
