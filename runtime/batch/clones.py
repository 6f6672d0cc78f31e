"""A clone for each job of a batch that names a git URL. The job's work is applied to it."""

import asyncio
import contextlib
import hashlib
import os
import re
import signal
import subprocess
from pathlib import Path

from ...sandbox.files import remove
from ..errors import MeaError
from ..wording import tail
from .jobs import BatchJob

_SECONDS = 3600
# No helper that runs a command, and no question that nobody is there to answer.
_SETTINGS = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}
_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


def folder_for(job: BatchJob, work: Path) -> Path:
    name = re.sub(r"[^\w-]+", "_", job.id, flags=re.ASCII)[:60]
    return work / f"{name}-{hashlib.sha256(ascii((job.id, job.git, job.ref)).encode()).hexdigest()[:8]}"


async def clone(job: BatchJob, target: Path, beside: Path) -> None:
    """Unless it is there from before. A relative path starts at `beside`."""
    assert job.git
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if not (ignore := target.parent / ".gitignore").exists():
        ignore.write_text("/*-????????/\n/*.partial/\n/.gitignore\n")
    remove(partial := target.with_suffix(".partial"))
    try:
        await _git(beside, "clone", "--quiet", "--", job.git, str(partial))
        if job.ref:
            await _git(partial, "checkout", "--quiet", job.ref, "--")
        partial.rename(target)
    finally:
        remove(partial)


async def _git(folder: Path, *arguments: str) -> None:
    environ = {name: value for name, value in os.environ.items() if name not in _ANOTHER_REPOSITORY} | _SETTINGS
    process = await asyncio.create_subprocess_exec(
        "git",
        *arguments,
        cwd=folder,
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        _, said = await asyncio.wait_for(process.communicate(), _SECONDS)
    except TimeoutError:
        raise MeaError(f"`git {arguments[0]}` took over an hour. Clone it yourself, and give 'project'.") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        cause = re.sub(r"(?<=//)[^/\s]*@", "", " ".join(tail(said, 5).split()))  # A URL may hold a password.
        raise MeaError(f"`git {arguments[0]}` failed: {cause}")
