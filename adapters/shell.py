"""The adapter for `run` and for checks: a command line for the POSIX shell."""

import re

_PLAIN_WORDS = re.compile(r"[\w./+-]+(?: [\w./,:=+@%-]+)*", re.ASCII)
_OF_THE_SHELL = (
    " . alias bg break case cd chdir command continue do done echo elif else esac eval exec exit export false fc fg fi"
    " for getopts hash if in jobs kill local printf pwd read readonly return select set shift source test then time"
    " times trap true type ulimit umask unalias unset until wait while "
)


def quickest(command: str) -> tuple[str, ...]:
    """A program with plain words for arguments needs no shell, which is a tenth of the cost of a short command."""
    if _PLAIN_WORDS.fullmatch(command) and f" {command.partition(' ')[0]} " not in _OF_THE_SHELL:
        return tuple(command.split(" "))
    return argv(command)


def argv(command: str) -> tuple[str, ...]:
    return ("/bin/sh", "-c", "--", command)
