import json
import os
import shutil

import pytest

import users
from mea.sandbox.backends import open_bubblewrap
from mea.sandbox.conformance import PROBES, examine
from mea.sandbox.protocol import Outcome, Place

# Set MEA_TEST_BWRAP to try another version of bubblewrap.
PROGRAM = os.environ.get("MEA_TEST_BWRAP") or shutil.which("bwrap")
AS_USER = """
import json, os, pathlib, sys
from mea.sandbox.backends import open_bubblewrap
from mea.sandbox.conformance import PROBES, examine
from mea.sandbox.protocol import Place
assert os.getuid() != 0
opener = lambda *place: open_bubblewrap(sys.argv[1], Place(*place), staged=sys.argv[2] == "True")
findings = [examine(probe, opener, pathlib.Path.cwd()) for probe in PROBES]
print(json.dumps({found.probe.name: [found.verdict, found.detail] for found in findings}))
"""
each_probe = pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)


@pytest.fixture(scope="module", params=[True, False], ids=["staged", "plain"])
def staged(request, default_sandbox):
    if request.param and not default_sandbox.staged:
        pytest.skip("only bubblewrap may make namespaces here")
    return request.param


@pytest.fixture(scope="module")
def findings_as_user(staged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    program = PROGRAM if PROGRAM.startswith("/usr/") else shutil.copy(PROGRAM, folder)
    done = users.run_python(AS_USER, program, staged, folder=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def judge(verdict, detail, staged):
    if verdict == "skip" and staged:
        pytest.skip(detail)
    assert verdict == "pass" or detail == "this back end has no overlay here", detail


@each_probe
def test_as_this_user(probe, staged, tmp_path):
    found = examine(probe, lambda *place: open_bubblewrap(PROGRAM, Place(*place), staged=staged), tmp_path)
    judge(found.verdict, found.detail, staged)


@pytest.mark.skipif(not users.IS_ROOT, reason="this user is already an ordinary one")
@each_probe
def test_as_an_ordinary_user(probe, staged, findings_as_user):
    judge(*findings_as_user[probe.name], staged)


def test_a_back_end_that_runs_nothing_fails_every_probe_it_is_asked(tmp_path):
    class Failing:
        features = frozenset({"overlay", "ports"})

        def run(self, launch, stop=None):
            return Outcome("exited", 1, b"")

        def close(self):
            pass

    assert {examine(probe, lambda *_: Failing(), tmp_path).verdict for probe in PROBES} == {"fail"}
    assert not os.listdir(tmp_path)
