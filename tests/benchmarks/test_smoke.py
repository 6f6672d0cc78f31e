import subprocess
import sys
from pathlib import Path


def test_every_way_gives_the_expected_files_and_a_row(tmp_path):
    script = Path(__file__).with_name("run.py")
    settings = ["--files", "6", "--edits", "3", "--rounds", "1", "--dir", tmp_path]
    done = subprocess.run([sys.executable, script, *settings], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    ways = [line.split(" | ")[1].split()[0] for line in done.stdout.splitlines() if line.startswith("| 3 edits")]
    assert ways == ["mea", "script:", "floor:"]
    assert list(tmp_path.iterdir()) == []
