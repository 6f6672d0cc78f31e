"""Plans, the ledger, attempts, audits, merges and the command line.

The names below load on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import run, run_async
    from .control import amend, answer, apply, cancel, resume, undo
    from .errors import MeaError
    from .plan import Check, Contract, Guard, Plan, Secret, Setup, Task
    from .planfile import load_plan
    from .reportmodels import Report

__all__ = [
    "Check",
    "Contract",
    "Guard",
    "MeaError",
    "Plan",
    "Report",
    "Secret",
    "Setup",
    "Task",
    "amend",
    "answer",
    "apply",
    "cancel",
    "load_plan",
    "resume",
    "run",
    "run_async",
    "undo",
]

_MODULES = {"run": "api", "run_async": "api", "MeaError": "errors", "load_plan": "planfile", "Report": "reportmodels"}
_MODULES |= dict.fromkeys(("amend", "answer", "apply", "cancel", "resume", "undo"), "control")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES.get(name, 'plan')}", __name__), name)
