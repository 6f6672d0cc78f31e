"""The command line. Start-up time counts, so a command imports what it needs when it runs."""

import atexit
import gc
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Imports make some hundred thousand objects and no garbage, which the default threshold would scan over and over.
    gc.set_threshold(200_000, 10, 10)
    # Or pydantic would read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Python drops its handlers as it exits, and a repeated signal would then take the place of the exit status.
    for number in (signal.SIGINT, signal.SIGTERM):
        atexit.register(signal.signal, number, signal.SIG_IGN)
    try:
        from .app import invoke

        status = invoke(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    # This spares the interpreter's last collection.
    gc.freeze()
    sys.exit(status)
