import json
import os

import pytest

import isolated
from commandline import MEA, mea
from mea.runtime import demo, run
from mea.runtime.home import find_run


def test_the_demo_bears_out_its_claims_and_leaves_nothing(project, tmp_path, mea_home, snapshots):
    (scratch := tmp_path / "scratch").mkdir()
    done = mea(project, "demo", "--json", env=os.environ | {"TMPDIR": str(scratch)})
    result = json.loads(done.stdout)
    assert result["ok"] and [claim["holds"] for claim in result["claims"]] == [True] * 5
    assert sorted(one["status"] for one in result["contracts"]) == ["failed"] * 3 + ["verified"] * 3
    assert "wanted 100, got 99" in done.err
    assert [*scratch.iterdir(), *mea_home.iterdir(), *project.path.iterdir()] == []


def test_the_demo_on_ray(tmp_path):
    done = isolated.run([*MEA, "demo", "--ray", "local", "--json"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert "local" not in {one["attempts"][0]["node"] for one in json.loads(done.stdout)["contracts"]}


@pytest.fixture
def quick_plan():
    return {**demo.PLAN, "contract": [{**one, "run": one["run"].partition("&& ")[2]} for one in demo.PLAN["contract"]]}


def verdicts(report, root):
    return [claim.holds for claim in demo.claims(report, find_run(None, root))]


def test_claims_fail_when_the_files_say_otherwise(quick_plan):
    with demo.project() as root:
        report = run(quick_plan, root, jobs=6)
        assert verdicts(report, root)[1:] == [True] * 4
        for name in ("shop.conf", "lib/tax.sh", "orders.csv", "lib/price.sh", "bin/invoice.sh"):
            (root / name).write_text("damaged\n")
        assert verdicts(report, root)[1:] == [False] * 4


def test_overlap_is_not_claimed_for_a_serial_run(quick_plan):
    with demo.project() as root:
        assert not verdicts(run(quick_plan, root, jobs=1), root)[0]
