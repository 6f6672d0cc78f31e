"""Installed away from the checkout, mea still works."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from projects import Folder

ROOT = Path(__file__).parent.parent


def conda_python(folder):
    """A recent one that is built for old systems, so that `os` and `signal` lack some calls."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "python=3.14"], check=True)
    return folder / "bin/python"


@pytest.mark.registry
@pytest.mark.parametrize(("source", "conda"), [("wheel", False), ("git", False), ("git", True)])
def test_the_demo_passes_from_an_installed_copy(tmp_path, source, conda):
    python = conda_python(tmp_path / "conda") if conda else sys.executable
    copy = Folder(tmp_path / "copy")
    shutil.copytree(
        ROOT, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    requirement = f"git+{copy.commit().path.as_uri()}"
    if source == "wheel":
        subprocess.run(["uv", "build", "-q", "--wheel", "-o", tmp_path / "dist", copy], check=True)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    subprocess.run(["uv", "venv", "-q", "-p", python, tmp_path / "venv"], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "-p", tmp_path / "venv", requirement], check=True)
    shutil.rmtree(copy)
    demo = subprocess.run([tmp_path / "venv/bin/mea", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
