"""Plans, the ledger, attempts, audits, merges and the command line.

The names below load on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import run, run_async
    from .control import amend, answer, apply, cancel, resume, undo
    from .errors import MeaError
    from .plans.file import load_plan
    from .plans.models import Check, Contract, Guard, Plan, Secret, Setup, Task
    from .reports.models import Report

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

_MODULES = {"MeaError": "errors", "load_plan": "plans.file", "Report": "reports.models"}
_MODULES |= dict.fromkeys(("run", "run_async"), "api")
_MODULES |= dict.fromkeys(("amend", "answer", "apply", "cancel", "resume", "undo"), "control")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES.get(name, 'plans.models')}", __name__), name)
