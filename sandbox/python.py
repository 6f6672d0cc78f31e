"""Starting a function of this package in an interpreter of its own, which loads nothing else."""

import os
import sys


def command(module: str, function: str, *arguments: str) -> list[str]:
    """The function finds `arguments` in `sys.argv`. The process encodes paths as this one does."""
    code = f"import sys; sys.path.append(sys.argv.pop()); from sandbox.{module} import {function}; {function}()"
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", code, *arguments, home]
