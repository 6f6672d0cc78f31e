"""The only way out of a sandbox: an allowlisting proxy, and handles that add a key which the sandbox never holds."""

from .passage import Gateway, Handle, Passage, Reader, Tap

__all__ = ["Gateway", "Handle", "Passage", "Reader", "Tap"]
