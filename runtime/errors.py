"""The error that users see."""


class MeaError(Exception):
    """Bad input, or nothing could start. The message says what happened, where, and what to do next."""


def plainly(error: Exception) -> str:
    """The system's words and the file, without the number, or the address that `socket.create_server` adds."""
    words = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return f"{words}: {file}" if (file := getattr(error, "filename", None)) else words
