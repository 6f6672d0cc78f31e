import contextlib

import pytest

from engine import IMAGE
from mea.sandbox.backends import open_sandbox
from mea.sandbox.rig import Rig


@pytest.fixture
def open_rig(tmp_path):
    """Opens the back end on whichever daemon the environment names by then."""
    state, project = tmp_path / "state", tmp_path / "project"
    (state / "tree").mkdir(parents=True)
    project.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:

        def opened(choice="docker", image=IMAGE, **options):
            sandbox = open_sandbox(choice, state, str(project), image=image, **options)
            return Rig(stack.enter_context(contextlib.closing(sandbox)), state, project, state / "tree")

        yield opened


@pytest.fixture
def rig(engine, open_rig):
    return open_rig()
