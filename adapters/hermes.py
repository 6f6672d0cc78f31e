"""Hermes, as `hermes acp`: its one-shot mode takes only a short prompt, and shows no tool calls.

Over ACP its tools can't be turned off, so for a Manager the built-in agent calls the same model.
"""

import json
from collections.abc import Iterator, Mapping

from . import acp, builtin, providers
from .protocol import RETRIES, Access, Channel, End, Event, Invocation, Settings, Task

PROGRAM = "hermes"
INSTALL = "uv tool install 'hermes-agent[acp,mcp]'"


def access(settings: Settings, environ: Mapping[str, str]) -> Access:
    return providers.for_named_model(settings, environ, ("chat",))


def invocation(task: Task) -> Invocation:
    if task.role == "manager":
        return builtin.invocation(task)
    assert task.model
    config = {
        "model": {"default": task.settings.model, "provider": "custom:mea"},
        "custom_providers": [{"name": "mea", "base_url": task.model.upstream, "api_key": task.model.key}],
        "agent": {"api_max_retries": RETRIES},
        "auxiliary": {"title_generation": {"enabled": False}},
        "memory": {"memory_enabled": False, "user_profile_enabled": False, "nudge_interval": 0},
        "skills": {"creation_nudge_interval": 0},
        "security": {"tirith_enabled": False, "allow_lazy_installs": False},
    }
    if task.settings.effort:  # Over ACP, Hermes does not read its own setting for this.
        config["custom_providers"][0]["extra_body"] = {"reasoning_effort": task.settings.effort}
    files = {".hermes/config.yaml": json.dumps(config, ensure_ascii=False)}
    return Invocation((PROGRAM, "acp"), {"HERMES_YOLO_MODE": "1"}, files)


def converse(task: Task, channel: Channel) -> Iterator[Event | End]:
    return (builtin if task.role == "manager" else acp).converse(task, channel)
