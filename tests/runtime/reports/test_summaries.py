import pytest

from mea.runtime import MeaError, apply
from mea.runtime.home import runs
from mea.runtime.reports import summaries
from projects import contract


def test_a_summary_is_kept_until_the_ledger_changes(project, monkeypatch):
    project.run(contract("a", "echo a > a", ["a"]), contract("b", "false"), apply=False)
    (folder,) = runs()
    first = summaries.summary(folder)
    assert first.items() >= {"title": "a, b", "verified": 1, "failed": 1, "applied": False}.items()
    with monkeypatch.context() as patched:
        patched.delattr(summaries, "read_state")
        assert summaries.summary(folder) == first

    apply(project=project)
    assert summaries.summary(folder)["applied"]
    (folder.path / "summary.json").write_text("[[")
    assert summaries.summary(folder)["applied"]
    folder.ledger.write_bytes(b"not a ledger" * 100)
    with pytest.raises(MeaError, match="damaged"):
        summaries.summary(folder)
