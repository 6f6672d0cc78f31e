"""Starts a Ray node of mea's own, for `--ray local` and for `mea node`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from ..errors import MeaError

SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # It would answer a full machine by killing the worker, with all its jobs.
    "RAY_task_events_report_interval_ms": "0",
}
HEALTH = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}
"""A silent node is dead after 10 s, and has by then stopped its own jobs. Ray's defaults take a minute."""


@dataclass
class Keeper:
    process: "subprocess.Popen[bytes]"
    log: IO[bytes]

    def ready(self) -> tuple[str, str]:
        """Waits for the head's address and this node's id."""
        assert self.process.stdout
        if line := self.process.stdout.readline():
            address, node = line.decode().split()
            return address, node
        self.process.wait()
        self.log.seek(0)
        cause = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if "AuthenticationError" in cause:
            raise MeaError("The head refused this node's token. Set RAY_AUTH_TOKEN to the one that the head has.")
        raise MeaError(f"Ray could not start: {cause}")


@contextlib.contextmanager
def started(params: Mapping[str, Any], environ: Mapping[str, str]) -> Iterator[Keeper]:
    """`params` are for Ray's `RayParams`."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.keeper", json.dumps(params)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env=environ,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Keeper(process, log)
        finally:
            # Closing the pipe would not do if the calling program has forked.
            process.communicate(b"." if process.returncode is None else None)


def local(token: str) -> contextlib.AbstractContextManager[Keeper]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # On any system, this keeps Ray on the loopback address.
    own = {"RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return started({"node_ip_address": "127.0.0.1"}, inherited | SETTINGS | own)
