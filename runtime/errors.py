"""The error that users see."""


class MeaError(Exception):
    """Bad input, or nothing could start. The message says what happened, where, and what to do next."""
