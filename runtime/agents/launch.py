"""Turns an adapter's command line into a launch, and holds each role to what it may see."""

import os
import shlex
from dataclasses import replace

from ...adapters.protocol import DESK, ENTER, Invocation, Role, Task
from ...sandbox.protocol import Bind, Launch, Mount, Overlay
from ...sandbox.toolchain import inside

# The project's own programs come first on PATH, where one could stand in for the agent, its interpreter or its git.
_LEAVE_PROJECT = f"""
printf 'cd %s && export PATH="$MEA_PATH"\\n' "$2" >{ENTER}
export MEA_PATH="$PATH"
kept= IFS=:
set -f
for folder in $PATH; do
  case $folder in "$1"/*) ;; /*) kept=$kept:$folder ;; esac
done
PATH=${{kept#:}}
unset IFS OLDPWD
cd {DESK}
"""


def launch_of(base: Launch, task: Task, invocation: Invocation) -> Launch:
    """The adapter's files travel as variables and are written inside, so nothing of a session is on the host."""
    env = {**base.env, **invocation.env}
    folders, writes = [DESK], []
    for number, (path, text) in enumerate(invocation.files.items()):
        env[name := f"MEA_FILE_{number}"] = text
        home = "" if path.startswith("/") else '"$HOME"/'
        folders.append(home + shlex.quote(os.path.dirname(path)))
        writes.append(f'printf %s "${name}" >{home}{shlex.quote(path)}; unset {name}')
    script = ["set -e", f"command -p mkdir -p {' '.join(folders)}", *writes]
    if task.role != "executor":
        script.append(_LEAVE_PROJECT)
    script.append('shift 2; exec "$@"')
    return replace(
        base,
        argv=("/bin/sh", "-c", "\n".join(script), "sh", base.cwd, shlex.quote(base.cwd), *invocation.argv),
        cwd=base.cwd if task.role == "executor" else "/",
        mounts=mounts_for(task.role, base.mounts, base.cwd),
        env=env,
    )


def mounts_for(role: Role, mounts: tuple[Mount, ...], project: str) -> tuple[Mount, ...]:
    if role == "manager":
        return tuple(mount for mount in mounts if not inside(mount.target, project))
    if role == "auditor":  # Mounts below the project are throwaway layers, for caches.
        return tuple(_read_only(mount) if mount.target == project else mount for mount in mounts)
    return mounts


def _read_only(mount: Mount) -> Mount:
    if isinstance(mount, Bind):
        return Bind(mount.source, mount.target)
    top, *lower = mount.layers
    return Overlay(mount.layers, mount.target) if lower else Bind(top, mount.target)
