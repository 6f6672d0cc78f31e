"""The HTTP service and its dashboard. The web framework loads only once something is served."""

import contextlib
from pathlib import Path


def dashboard_for(root: Path) -> contextlib.AbstractContextManager[str]:
    """Serve one project's runs on a free loopback port, open them in the browser if there is one, and give the link."""
    from .server import in_background

    return in_background(root)
