"""Finds the daemon as the `docker` command would, and turns the SDK's errors into mea's."""

import contextlib
import http.client
import os
import time
from collections.abc import Iterator, Mapping

import docker
import docker.errors
import urllib3.exceptions
from docker.context import ContextAPI
from docker.utils import version_lt

from ..protocol import SandboxError

PATIENCE = 60
"""Seconds that the daemon has to answer one request, unless MEA_DOCKER_TIMEOUT gives others."""

_FAULTS = (docker.errors.DockerException, urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)


class StalledError(SandboxError):
    """A request got no answer, so the daemon may yet act on it."""


def address() -> dict[str, str]:
    """The variables that lead to the current daemon, even after the user has switched to another context."""
    names = ("DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
    if os.environ.get("DOCKER_HOST"):
        return {name: os.environ[name] for name in names if name in os.environ}
    with translated("read its contexts"):
        name = os.environ.get("DOCKER_CONTEXT") or ContextAPI.get_current_context().name  # pyright: ignore
    return {"DOCKER_CONTEXT": name}


def connect(where: Mapping[str, str]) -> docker.APIClient:
    name = where.get("DOCKER_CONTEXT")
    # The SDK would fall back to the default daemon.
    if name and not ContextAPI.get_context(name):
        raise SandboxError(f"Docker has no context named {name!r}. `docker context ls` lists them.")
    try:
        api = docker.from_env(environment=dict(where), timeout=_patience(), max_pool_size=64).api  # pyright: ignore
    except (*_FAULTS, ImportError) as error:
        shown = where.get("DOCKER_HOST") or f"the context {name!r}"
        raise SandboxError(f"Docker does not answer at {shown}: {_cause(error)}.\n{_remedy(error)}") from error
    if version_lt(api.api_version, "1.41"):
        raise SandboxError(f"This Docker daemon speaks API {api.api_version}. Upgrade it to Docker 20.10 or later.")
    return api


def _patience() -> int:
    text = os.environ.get("MEA_DOCKER_TIMEOUT") or str(PATIENCE)
    if not (text.isdecimal() and 0 < int(text) < 10**6):
        raise SandboxError(f"MEA_DOCKER_TIMEOUT is {text!r}. Set it to a whole number of seconds.")
    return int(text)


def _root(error: BaseException) -> BaseException:
    # A SandboxError further down is why Docker was tried, and not why it failed.
    while (inner := error.__cause__ or error.__context__) and not isinstance(inner, SandboxError):
        error = inner
    return error


def _cause(error: BaseException) -> str:
    root = _root(error)
    return str(getattr(error, "explanation", None) or getattr(root, "strerror", None) or root).strip().rstrip(".")


def _remedy(error: BaseException) -> str:
    if isinstance(_root(error), PermissionError):
        return "Use rootless Docker, or join the docker group and log in again:\n  sudo usermod -aG docker $USER"
    if "paramiko" in str(error):
        return "Install paramiko beside mea, or forward the daemon's socket with `ssh -L`."
    return "Install and start Docker, or choose another daemon with DOCKER_HOST or `docker context use`."


@contextlib.contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        if isinstance(_root(error), TimeoutError):
            raise StalledError(
                f"The Docker daemon stalled when asked to {action}. Restart it, or raise MEA_DOCKER_TIMEOUT."
            ) from error
        raise SandboxError(f"Docker could not {action}: {_cause(error)}.") from error


def remove_container(api: docker.APIClient, name: str) -> None:
    """Returns once it is gone. The daemon refuses a removal while an earlier one is under way."""
    deadline = time.monotonic() + api.timeout
    while True:
        try:
            return api.remove_container(name, v=True, force=True)
        except docker.errors.NotFound:
            return None
        except docker.errors.APIError as error:
            if error.status_code != http.client.CONFLICT or time.monotonic() > deadline:
                raise
        time.sleep(0.02)
