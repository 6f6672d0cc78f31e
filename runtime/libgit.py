"""pygit2, also on a machine with no certificates: it insists on a folder of them, though mea fetches nothing."""

import os

_given = "SSL_CERT_DIR" in os.environ
os.environ.setdefault("SSL_CERT_DIR", os.path.dirname(__file__))
try:
    import pygit2
    import pygit2.enums
finally:
    if not _given:
        del os.environ["SSL_CERT_DIR"]

__all__ = ["pygit2"]
