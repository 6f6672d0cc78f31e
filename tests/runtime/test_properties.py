"""Whole runs of random plans, against plain serial execution on a plain disk."""

import subprocess
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from projects import Folder, contract, on_disk

FILES = ["a/x", "a/y", "a/n/z", "b/x", "top"]
PATTERNS = {
    "a/x": ["a/x", "a", "a/*", "*/x", "**"],
    "a/y": ["a/y", "a/**", "**/y"],
    "a/n/z": ["a/n/z", "a/n", "a/**/z"],
    "b/x": ["b/x", "b/**", "**/x"],
    "top": ["top", "t*"],
}


@st.composite
def plans(draw):
    size = draw(st.integers(3, 9))
    rank = draw(st.permutations(range(size)))
    contracts = []
    for number in range(size):
        source, target = draw(st.sampled_from(FILES)), draw(st.sampled_from(FILES))
        earlier = [f"c{other}" for other in range(size) if rank[other] < rank[number]]
        pause = draw(st.sampled_from(["0", "0", "0.03"]))
        command = f"v=$(cat {source} 2>/dev/null | cksum); sleep {pause}; mkdir -p $(dirname {target}); "
        contracts.append(
            contract(
                f"c{number}",
                command + draw(st.sampled_from([f"echo {number} $v >> {target}"] * 3 + [f"rm -f {target}"])),
                draw(st.sampled_from(PATTERNS[target])),
                draw(st.sampled_from(["true"] * 5 + ["false"])),
                reads=draw(st.sampled_from(PATTERNS[source])),
                needs=draw(st.lists(st.sampled_from(earlier), max_size=1)) if earlier else [],
            )
        )
    return contracts


def run_serially(contracts, folder):
    """Always the first contract, as written, whose needs have ended."""
    landed = {}
    while waiting := [c for c in contracts if c["id"] not in landed]:
        work = next(c for c in waiting if all(need in landed for need in c["needs"]))
        landed[work["id"]] = work["checks"] == "true" and all(landed[need] for need in work["needs"])
        if landed[work["id"]]:
            subprocess.run(work["run"], shell=True, cwd=folder, check=True)
    return landed


@settings(max_examples=25)
@given(contracts=plans())
def test_a_random_plan_gives_the_tree_of_serial_execution(snapshots, contracts):
    with tempfile.TemporaryDirectory() as scratch:
        plain, project = (Folder(Path(scratch, name)).write({"a/x": "1", "a/n/z": "2", "b/x": "3"}) for name in "pq")
        landed = run_serially(contracts, plain)
        report = project.run(*contracts, jobs=4)
        assert {c.id: c.status == "verified" for c in report.contracts} == landed
        assert on_disk(project) == on_disk(plain)


paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
operations = st.one_of(
    st.builds("[ -L {0} ] || echo {1} >> {0}".format, paths, st.integers(0, 9)),
    st.builds("mkdir -p {}".format, paths),
    st.builds("rm -rf {}".format, paths),
    st.builds("rm -rf {0}; mkdir -p {0}; echo new > {0}/a".format, paths),
    st.builds("rm -rf {0}; echo file > {0}".format, paths),
    st.builds('perl -e \'rename "{}", "{}"\''.format, paths, paths),
    st.builds("cp -R -T {} {}".format, paths, st.sampled_from(["c/c/copy", "b/copy"])),
    st.builds("ln -sT nowhere {}".format, paths),
    st.builds("[ -f {0} ] && chmod {1} {0}".format, paths, st.sampled_from(["755", "600", "644"])),
)


@settings(max_examples=40)
@given(steps=st.lists(st.lists(operations, min_size=1, max_size=6), min_size=1, max_size=4))
def test_random_file_operations_give_the_tree_of_a_plain_disk(snapshots, steps):
    files = {"a/a": "1", "a/b/a": "2", "a/b/c": "3", "b": "4", "c/c/c": "5", "keep/x": "6"}
    clean = 'test -z "$(git status --porcelain --ignored)" && git fsck --no-dangling 2>/dev/null'
    commands = ["; ".join([*step, "true"]) for step in steps]
    with tempfile.TemporaryDirectory() as scratch:
        plain, project = (Folder(Path(scratch, name)).write(files) for name in "pq")
        subprocess.run("\n".join(commands), shell=True, cwd=plain, capture_output=True, check=True)
        # Each step is tried first by a contract that is refused, whose work must leave no trace.
        contracts = [
            contract(f"{name}{number}", command, ["a", "b", "c"], check)
            for number, command in enumerate(commands)
            for name, check in (("refused", "false"), ("kept", clean))
        ]
        report = project.run(*contracts)
        assert [c.status for c in report.contracts] == ["failed", "verified"] * len(steps), report.contracts
        assert on_disk(project) == on_disk(plain)
