"""The settings that a project in a subfolder takes from its repository.

Tools look upwards for them. In a sandbox that lacked them, a formatter would quietly use its defaults, and pass.
"""

import glob
import os
import re
from pathlib import Path

_SETTINGS = (
    r"\.?(ruff|rustfmt|clippy|isort|mypy|pytest|tox|golangci|swiftlint|rubocop)\.(toml|ini|cfg|ya?ml)"
    r"|\.(editorconfig|flake8|pylintrc|clang-format|clang-tidy|shellcheckrc|prettierignore|eslintignore)"
    r"|\.(prettierrc|eslintrc|stylelintrc|markdownlint)(\.\w+)?|(prettier|eslint)\.config\.\w+"
    r"|pyproject\.toml|setup\.cfg|biome\.jsonc?|tsconfig[\w.]*\.json|rust-toolchain(\.toml)?"
)
"""The files of formatters, linters and compilers."""


def outer_settings(project: Path) -> dict[str, bytes]:
    """Their contents by path, from the project's parent up to the top of the repository."""
    folders = [project, *project.parents]
    top = next((n for n, folder in enumerate(folders) if os.path.exists(folder / ".git")), 0)
    if not top or Path.home().resolve().is_relative_to(folders[top].resolve()):
        return {}  # A repository of dot files is no monorepo.
    paths = [
        folder / name
        for folder in folders[1 : top + 1]
        for name in sorted(glob.glob("*", root_dir=folder, include_hidden=True))
        if re.fullmatch(_SETTINGS, name)
    ]
    return {
        str(path): path.read_bytes()
        for path in paths
        if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
    }
