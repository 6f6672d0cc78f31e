"""The packages know only what the design says that they know, and the manual's examples and references are real."""

import ast
import os
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from commandline import mea
from mea.runtime.cli.app import COMMANDS
from mea.runtime.plans.file import parse_plan

ROOT = Path(__file__).parent.parent
PACKAGES = ("runtime", "sandbox", "scheduler", "adapters")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_only_the_runtime_imports_the_other_packages(package):
    for path in (ROOT / package).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts) - 1
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth and not (node.module or "").startswith("mea."), f"{path}:{node.lineno}"
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("mea.") for alias in node.names), f"{path}:{node.lineno}"


def test_every_package_is_shipped():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
    assert {".".join(("mea", *folder.parts)) for folder in folders} <= set(listed)


@each_page
def test_the_plans_in_the_manual_are_valid(page):
    for text in blocks(page, "toml"):
        if "project" not in (tables := tomllib.loads(text)):
            assert parse_plan({"contract": {"id": "c", "run": "true", "checks": "true"}} | tables, page.name).contracts


@each_page
def test_the_manual_names_only_what_exists(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert set(
        re.findall(
            r"(?:`|^)mea ([a-z]+)(?=[ `\n])",
            "\n".join([*re.findall(r"`[^`\n]+`", text), *blocks(page, "sh")]),
            re.MULTILINE,
        )
    ) <= {*COMMANDS, "help"}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name


def test_the_python_example_runs(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    exec(blocks(ROOT / "docs/python.md", "python")[0], {})
    assert capsys.readouterr().out == "hello verified None\n" and project.read("hello.txt") == "hi\n"


def test_the_readmes_examples_run(project):
    project.write({"src/__init__.py": "x=1\n", "tests/test_x.py": "def test_x():\n    pass\n", "spec/s": ""})
    project.write({"tools/gen_schema.py": "import os\nos.mkdir('src/schema')\nopen('src/schema/__init__.py', 'w')\n"})
    project.write({"plan.toml": blocks(ROOT / "README.md", "toml")[0]})
    (command,) = (
        line for text in blocks(ROOT / "README.md", "sh") for line in text.splitlines() if line.startswith("mea map")
    )
    mea(project, *shlex.split(command)[1:])
    mea(project, "run", "plan.toml")
    assert project.read("src/__init__.py") == "x = 1\n" and (project / "src/schema/__init__.py").exists()


@pytest.mark.parametrize(
    ("words", "offered"),
    [("mea re", ["report", "resume"]), ("mea run --at", ["--atomic"]), ("mea run --sandbox b", ["bwrap"])],
)
def test_the_shell_completes_commands_and_flags(project, words, offered):
    asking = {"_MEA_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(len(words.split()) - 1)}
    assert sorted(mea(project, env=os.environ | asking).out.split()) == offered
