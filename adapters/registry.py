"""Finds an adapter by its name: one of mea's own, or one from the entry point group `mea.adapters`."""

import importlib
from typing import cast

from .protocol import Adapter, SettingsError

OWN = ("claude_code", "codex", "opencode", "openclaw", "hermes", "acp", "command", "builtin")


def find(name: str) -> Adapter:
    if name in OWN:
        return cast(Adapter, importlib.import_module(f".{name}", __package__))
    from importlib.metadata import entry_points

    others = entry_points(group="mea.adapters")
    if name not in others.names:
        known = ", ".join([*OWN, *sorted(others.names)])
        raise SettingsError(f"There is no agent named {name!r}. Choose one of: {known}.")
    try:
        return others[name].load()
    except Exception as error:
        raise SettingsError(
            f"The agent {name!r} could not be loaded from {others[name].value}: {error}. Reinstall its package."
        ) from error
