from commandline import document, mea, plan_file
from projects import contract


def test_plan_shows_order_and_waits_and_runs_nothing(project):
    plan = plan_file(
        project,
        contract("late", "touch x", "x", needs="early"),
        contract("early", "touch y", "y"),
        contract("rival", "touch x", "x"),
    )
    out = mea(project, "plan", plan).out
    assert "needs early" in out and "writes x, and late writes x" in out and "early, late, rival" in out
    assert document(project, "plan", plan)["order"] == ["early", "late", "rival"]
    assert list(project.path.iterdir()) == [] and document(project, "list") == {"runs": []}


def test_a_long_each_does_not_hide_what_follows_it(project):
    project.write({f"f{n}": "" for n in range(200)})
    plan = plan_file(project, contract("all", "true", "{item}", each="f*"), contract("last", "true", needs="all"))
    out = mea(project, "plan", plan).out
    assert "195 more" in out and "201  last" in out and len(out.splitlines()) < 20
    assert "all:f150" in mea(project, "plan", plan, "--all").out


def test_a_mistake_in_a_plan_exits_2(project):
    assert "'nobody'" in mea(project, "plan", plan_file(project, contract("a", "true", needs="nobody")), status=2).err


def test_what_would_keep_a_run_from_starting_is_named(project, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for keys in ({"mounts": "../absent"}, {"secrets": "OPENAI_API_KEY"}):
        plan = plan_file(project, contract("a", "true", **keys))
        refusal = document(project, "run", plan, "--accept-grants", status=2)["error"]
        assert document(project, "plan", plan)["obstacle"] == refusal
    assert "can't start here" in mea(project, "plan", plan).out
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    assert document(project, "plan", plan)["obstacle"] is None
