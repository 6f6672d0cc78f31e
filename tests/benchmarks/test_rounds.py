import subprocess
import sys
from pathlib import Path

import pytest

import isolated


@pytest.mark.parametrize("ways", [["mea"], pytest.param(["mea", "lh-harness"], marks=pytest.mark.registry)])
def test_each_tool_writes_the_expected_files_and_gets_a_row(tmp_path, ways):
    if reason := isolated.obstacle():
        pytest.skip(f"needs a private network namespace: {reason}")
    settings = [
        "--files",
        "3",
        "--rounds",
        "2",
        "--subtasks",
        "2",
        "--seconds",
        "1",
        "--repeats",
        "1",
        "--dir",
        tmp_path,
    ]
    argv = [sys.executable, Path(__file__).with_name("rounds.py"), *settings, *["--alone"] * (len(ways) == 1)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [line.split(" | ")[1] for line in done.stdout.splitlines() if line.startswith("| 3 |")] == ways
    assert list(tmp_path.iterdir()) == []
