"""The process that carries out one order. It drives the run, and lives on if the service dies."""

import asyncio
import contextlib
import fcntl
import gc
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from ..api import as_options
from ..errors import MeaError
from ..ledger import read_state
from ..plans.file import parse_plan
from ..reports.summaries import summary
from ..resumption import Resumption
from ..session import Session, plain_errors
from ..terms import restored_plan
from .orders import Order
from .policy import Policy


def launch(order: Order, work: dict, policy: Policy, environ: Mapping[str, str]) -> subprocess.Popen:
    """The ticket is locked before the process exists, so at no moment could a new service start a second one."""
    order.folder.path.mkdir(exist_ok=True)
    with order.ticket.open("a") as ticket, tempfile.TemporaryFile(dir=order.folder.path) as brief:
        fcntl.flock(ticket, fcntl.LOCK_EX)
        ticket.truncate(0)
        pickle.dump((order, work, policy, ticket.fileno()), brief)
        brief.seek(0)
        return subprocess.Popen(
            # -P, since the service's folder may be a project, whose files must never be imported.
            [sys.executable, "-P", "-m", __name__],
            stdin=brief,
            stdout=subprocess.DEVNULL,
            pass_fds=[ticket.fileno()],
            env={"PYDANTIC_DISABLE_PLUGINS": "1", **environ},
            start_new_session=True,
        )


def outcome(order: Order) -> dict | None:
    """None if its process died before the end."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(order.ticket.read_bytes())
    return None


async def _carry_out(order: Order, work: dict, policy: Policy) -> None:
    """The policy is asked again, since it and the links in a project may have changed while the order waited."""
    folder, root = order.folder, order.folder.project
    if not folder.ledger.exists() and "plan" in work:
        plan = parse_plan(work["plan"], "the plan")
        policy.admit(plan, root)
        await Session(root).start(plan, as_options(policy.settings | work["options"], plan), work["limit"], folder)
        return
    state = read_state(folder.ledger)
    begun = state.session > order.session or "plan" in work
    if begun and state.status != "running":
        return
    policy.admit(restored_plan(state)[0], root)
    await Session(root).resume(folder, Resumption() if begun else Resumption(**work))


def _main() -> None:
    gc.set_threshold(200_000, 10, 10)
    order, work, policy, ticket = pickle.load(sys.stdin.buffer)
    os.set_inheritable(ticket, False)
    error = None
    try:
        with plain_errors():
            asyncio.run(_carry_out(order, work, policy))
            summary(order.folder)
    except MeaError as fault:
        error = str(fault)
    os.write(ticket, json.dumps({"error": error}).encode())
    gc.freeze()


if __name__ == "__main__":
    _main()
