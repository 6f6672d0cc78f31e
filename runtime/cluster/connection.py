"""This process's one connection to Ray: the calling program's, or one that mea's runs share until the last ends."""

import contextlib
import faulthandler
import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import MeaError
from . import startup
from .addresses import REACH_SECONDS, reach

LOCAL = "local"

_DRIVER_SETTINGS = {"RAY_py_gcs_connect_timeout_s": str(REACH_SECONDS)}


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.address, self.users = "", 0
        self.resources = contextlib.ExitStack()


_connection = _Connection()


@contextlib.contextmanager
def connected(address: str) -> Iterator[str]:
    """Gives the id of the node that this process is on."""
    with _connection.lock:
        if not _connection.users:
            _connection.resources, _connection.address = _open(address), address
        elif address != _connection.address:
            raise MeaError(
                f"Another run in this process is using Ray at {_connection.address}, and Ray allows only one."
            )
        _connection.users += 1
    try:
        import ray

        yield ray.get_runtime_context().get_node_id()
    finally:
        with _connection.lock:
            _connection.users -= 1
            if not _connection.users:
                _connection.resources.close()


def _open(address: str) -> contextlib.ExitStack:
    with contextlib.ExitStack() as resources:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return resources.pop_all()
        settings, head = dict(_DRIVER_SETTINGS), None
        if address == LOCAL:
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            head = resources.enter_context(startup.local(token["RAY_AUTH_TOKEN"]))
            settings |= token
        elif address != "auto":
            reach(address)
        resources.enter_context(_variables(settings))
        import ray

        _init(head.ready()[0] if head else address, is_own=bool(head))
        resources.callback(ray.shutdown)
        return resources.pop_all()


def _init(address: str, *, is_own: bool) -> None:
    import ray
    from ray._private import ray_constants, worker
    from ray.exceptions import AuthenticationError
    from ray.job_config import JobConfig

    # Ray reads these from the environment as it is imported, which may have been long ago.
    constants = {
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # Under `uv run` it would upload the working directory.
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        "NUM_REDIS_GET_RETRIES": 1,
        "ENABLE_RAY_CLUSTER": ray_constants.ENABLE_RAY_CLUSTER and not is_own,
    }
    # No setting stops Ray from printing the death of a worker on standard output. The ledger has that news.
    silence = {"listen_error_messages": lambda *_: None}
    try:
        with _replaced(vars(ray_constants), constants), _replaced(vars(worker), silence), _signals_kept():
            _reload_settings()
            ray.init(
                address,
                logging_level=logging.CRITICAL,
                log_to_driver=False,
                # Otherwise workers import from the current folder, which would run the project's code unsandboxed.
                job_config=JobConfig(_client_job=True),
            )
    except AuthenticationError as error:
        raise MeaError(
            f"The token for Ray at {address} is missing or wrong. Set RAY_AUTH_TOKEN to the one that its head has, "
            "or RAY_AUTH_MODE=disabled for a cluster that has none."
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        ray.shutdown()
        cause = str(error).strip().partition("\n")[0]
        raise MeaError(
            f"Can't join Ray at {address}: {cause}\nRun mea on one of the cluster's nodes, with its versions of Ray "
            "and Python. `mea node --join ADDRESS --cpus 0` makes this machine one."
        ) from error


def _reload_settings() -> None:
    """Ray's core keeps the token and settings of this process's previous connection."""
    from ray._raylet import AuthenticationTokenLoader, Config  # pyright: ignore[reportAttributeAccessIssue]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    try:
        with _replaced(os.environ, values):
            yield
    finally:
        if "ray" in sys.modules:
            _reload_settings()


@contextlib.contextmanager
def _replaced(mapping: Any, values: Mapping[str, object]) -> Iterator[None]:
    before = {name: mapping[name] for name in values if name in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for name in values:
            mapping.pop(name, None)
        mapping.update(before)


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    on_term, had_faulthandler = signal.getsignal(signal.SIGTERM), faulthandler.is_enabled()
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not on_term:
            signal.signal(signal.SIGTERM, on_term)
        if not had_faulthandler:
            faulthandler.disable()
