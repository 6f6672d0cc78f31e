import pytest

from commandline import Terminal, document, mea, plan_file
from mea.runtime import MeaError, Plan, run
from mea.runtime.grants import Grants
from projects import Folder, contract
from webserver import serving


def test_a_plan_file_gets_its_grants_once_they_are_accepted(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-value")
    data = Folder(tmp_path / "data").path
    asking = contract("a", "touch a", "a", secrets="TOKEN", mounts=str(data), network="a.test")
    plan = plan_file(project, asking, secret={"TOKEN": {"upstream": "https://api.test"}})
    refusal, shown = mea(project, "run", plan, status=2).err, mea(project, "plan", plan).out
    for text in (refusal, shown):
        assert all(part in text for part in ("TOKEN", "https://api.test", str(data), "a.test"))
    assert "--accept-grants" in refusal and not (project / "a").exists()
    mea(project, "run", plan, "--accept-grants")
    assert document(project, "plan", plan)["grants"]["accepted"] and run(plan, project).status == "completed"
    with pytest.raises(MeaError, match="accept_grants=True"):
        run(plan, Folder(tmp_path / "another"))
    plan_file(project, asking, secret={"TOKEN": {"upstream": "https://elsewhere.test"}})
    with pytest.raises(MeaError, match=r"elsewhere\.test"):
        run(plan, project)
    assert run(plan, project, accept_grants=True).status == "completed"


def test_a_terminal_is_asked(project):
    plan = plan_file(project, contract("a", "touch a", "a", network="a.test"))
    for answer, status in ((b"\n", 2), (b"y\n", 0)):
        with Terminal(project, "run", plan) as terminal:
            terminal.until("network  a.test", "[y/N]")
            terminal.type(answer)
            assert (terminal.finish(), (project / "a").exists()) == (status, status == 0)


def test_grants_cover_every_command_and_compare_by_what_they_allow(project):
    checked = contract("a", "true", checks={"run": "true", "network": "c.x.test"}, mounts="/data/{item}", each=["../b"])
    setup = {"run": "true", "outputs": "out", "network": "s.x.test:443"}
    grants = Grants.of(Plan(contracts=[checked], guards={"run": "true", "network": "g.x.test"}, setup=setup), project)
    assert (grants.network, grants.mounts) == ({"c.x.test", "s.x.test:443", "g.x.test"}, {"/b"})
    assert grants.within(Grants(mounts={"/"}, network={"*.x.test"}))
    assert not grants.within(Grants(mounts={"/bb"}, network={"*"}))
    assert not grants.within(Grants(mounts={"/b"}, network={"*:443"}))
    assert not Grants(network={"10.0.0.5"}).within(Grants(network={"*"}))
    assert not Grants(secrets={("K", None)}).within(Grants(secrets={("K", "https://a.test")}))


def test_an_item_cannot_lead_a_mount_out_of_its_grant(project, tmp_path):
    data = Folder(tmp_path / "data")
    (data / "a").symlink_to(Folder(tmp_path / "private"))
    project.write({"a.txt": ""})
    with pytest.raises(MeaError, match="outside the folder that the plan names"):
        project.run(contract("a", "true", each="*.txt", mounts=f"{data.path}/{{stem}}"))


def test_every_address_that_a_key_would_go_to_is_shown(project):
    with serving() as one, serving() as two:
        project.write({"mea.toml": f'[agents]\nbase_url = "{one.url}"\n[agents.auditor]\nbase_url = "{two.url}"\n'})
        flags = ["--agent", "builtin", "--model", "m", "--api-key", "made-up-key"]
        said = mea(project, "run", "--task", "Go.", *flags, status=2).err
    assert f"MEA_API_KEY, sent only to {' and '.join(sorted([one.url, two.url]))}\n" in said
    assert one.seen == two.seen == []
