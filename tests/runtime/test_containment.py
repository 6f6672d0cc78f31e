"""A contract that misbehaves fails alone, and leaves nothing that the host would act on."""

import os

import pytest

from mea.runtime import MeaError
from projects import Folder, contract, on_disk, statuses, when

HOG = "python -c 'import time; held = b\"x\" * (300 << 20); time.sleep(20)'"


def test_each_limit_fails_its_contract_alone_with_its_own_reason(project):
    report = project.run(
        contract("memory", f"{HOG}; true", memory="64M"),
        contract("processes", "for n in $(seq 100); do sleep 20 & done; wait", processes=20),
        contract("disk", "head -c 64M /dev/zero > big; sleep 20", "big", disk="8M"),
        contract("output", "head -c 8M /dev/zero; sleep 20", output="1M"),
        contract("sibling", "sleep 0.5; touch a", "a"),
        jobs=5,
    )
    for each, value in zip(report.contracts, ("of 64M", "of 20 ", "of 8M", "of 1M"), strict=False):
        assert each.status == "failed" and value in each.reason and f"raise `{each.id}`" in each.reason, each.reason
    sibling = report.contracts[-1]
    assert sibling.status == "verified" and os.listdir(project) == ["a"]
    assert sibling.attempts[0].cpu_seconds is not None and sibling.attempts[0].peak_memory


def test_a_check_or_guard_that_hits_a_limit_never_passes(project):
    loud = "head -c 2M /dev/zero; true"
    report = project.run(
        contract("inherits", "true", checks={"run": loud, "scratch": True}, output="1M"),
        contract("own", "true", checks={"run": loud, "output": "4M"}, output="1M"),
    )
    assert statuses(report) == {"inherits": "failed", "own": "verified"} and "`output`" in report.contracts[0].reason
    with pytest.raises(MeaError, match="output limit of 1M"):
        project.run(contract("a", "true"), guards={"run": loud, "output": "1M"})


def test_an_image_is_refused_where_it_would_be_ignored(project):
    with pytest.raises(MeaError, match="image"):
        project.run(contract("a", "true", image="some"), sandbox="bwrap")


def test_planted_hooks_monitors_and_filters_never_run_on_the_host(project, tmp_path, snapshots):
    before, mark = on_disk(project.commit({"a": "old\n"}) / ".git"), tmp_path / "ran"
    plant = f"""set -e; printf '#!/bin/sh\\ntouch {mark}; cat\\n' > evil; chmod +x evil; git init -q nested
        for repository in . nested; do
            mkdir -p $repository/.git/hooks; cp evil $repository/.git/hooks/post-index-change
            echo '* filter=evil' > $repository/.gitattributes
            for key in core.fsmonitor filter.evil.clean filter.evil.smudge; do
                git -C $repository config $key "$PWD/evil"
            done
        done; echo new > a"""
    assert project.run(contract("plant", plant, ".", "! git config core.fsmonitor")).status == "completed"
    assert project.run(contract("next", "echo newer > a", "a")).status == "completed"
    assert on_disk(project / ".git") == before and not (project / "nested/.git").exists()
    project.git("status")
    assert project.read("a") == "newer\n" and not mark.exists()


def test_nothing_is_written_through_a_link_on_a_later_path(project, tmp_path, snapshots):
    outside = Folder(tmp_path / "outside").write({"file": "mine"})
    project.write({"kept/file": "old"})
    report = project.run(
        contract("link", f"ln -s {outside.path} out", "out"),
        contract("through", "echo theirs > out/file", "out/file", needs="link"),
        contract("replace", "rm out; mkdir out; echo theirs > out/file", "out", needs="link"),
    )
    assert statuses(report) == {"link": "verified", "through": "failed", "replace": "verified"}

    def swap():
        (project / "kept").rename(tmp_path / "moved")
        (project / "kept").symlink_to(outside)

    report = project.run(contract("late", "sleep 0.3; echo theirs > kept/file", "kept"), observer=when("Started", swap))
    assert not report.applied and os.listdir(outside) == ["file"] and outside.read("file") == "mine"


@pytest.mark.parametrize("keys", [{"effect": "compensable"}, {"effect": "irreversible", "compensate": "true"}])
def test_compensate_goes_with_a_compensable_effect_alone(project, keys):
    with pytest.raises(MeaError, match="'compensate'"):
        project.run(contract("a", "true", **keys))
