import json
import shutil
from pathlib import Path

from commandline import mea
from mea.runtime.cli.app import invoke
from mea.sandbox import conformance, remedies
from mea.sandbox.rig import Probe


def only(monkeypatch, *probes):
    monkeypatch.setattr(conformance, "PROBES", [conformance.PROBES[0], *probes])


def test_each_back_end_is_examined(engine, monkeypatch, capsys, mea_home):
    only(monkeypatch)
    assert invoke(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["healthy"], found["auto"]) == (True, "bwrap")
    verdicts = {one["sandbox"]: [probe["verdict"] for probe in one["probes"]] for one in found["sandboxes"]}
    assert verdicts == {"bwrap": ["pass"], "docker": ["pass"]}
    assert not list(mea_home.glob("probe-*"))


def test_a_failure_comes_with_its_remedy(monkeypatch, capsys):
    only(monkeypatch, Probe("impossible", "Buy another computer.", None, lambda rig: rig.holds("false")))
    assert invoke(["doctor"]) == 1
    shown = capsys.readouterr().out
    for text in ("1 of 2 probes pass", "impossible", "Buy another computer.", "docker: not available", "chooses bwrap"):
        assert text in shown


def test_a_missing_bubblewrap_is_fetched_once(monkeypatch):
    only(monkeypatch)
    which, fetched = shutil.which, []

    def unpack(folder):
        fetched.append(folder)
        return Path(shutil.copy(which("bwrap"), folder))

    monkeypatch.setattr(remedies, "_unpack", unpack)
    monkeypatch.setattr(shutil, "which", lambda name, **where: None if name == "bwrap" else which(name, **where))
    assert invoke(["doctor", "--sandbox", "bwrap"]) == 0
    assert len(fetched) == 1


def test_a_chosen_back_end_must_be_there(project):
    assert b"start Docker" in mea(project, "doctor", "--sandbox", "docker", status=1).stdout
    assert b"no sandbox named" in mea(project, "doctor", "--sandbox", "none", status=2).stderr
