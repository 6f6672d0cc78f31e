"""The adapter for `run` and for checks: a command line for the POSIX shell."""


def argv(command: str) -> tuple[str, ...]:
    return ("/bin/sh", "-c", "--", command)
