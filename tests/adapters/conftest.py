import contextlib
import os
import shutil
from pathlib import Path

import pytest

import scripted
from mea.runtime.agents.access import adapter_for, resolve
from mea.runtime.agents.run import AgentRequest, run_agent
from mea.sandbox.backends import open_sandbox
from mea.sandbox.gateway import Gateway
from mea.sandbox.protocol import Bind, Launch, Limits


class Bench:
    """A project with an awkward name, a sandbox and a gateway."""

    def __init__(self, folder, stack):
        self.project = folder / "prøjekt 項目's"
        self.project.mkdir(exist_ok=True)
        self.files = folder / "files"
        self.files.mkdir()
        (self.files / "mcp.sh").write_bytes(Path(__file__).with_name("mcp.sh").read_bytes())
        self.sandbox = stack.enter_context(contextlib.closing(open_sandbox("bwrap", folder / "s", str(self.project))))
        self.gateway = stack.enter_context(contextlib.closing(Gateway(folder / "s/gateway")))

    def run(self, settings, role="executor", prompt="Do it.", *, timeout=120, stop=None, on_event=None, **more):
        """Every role is offered a writable project: holding it to less is the runner's job."""
        program = "opencode" if "opencode" in (settings.command or "") else adapter_for(settings).PROGRAM
        if program and not shutil.which(program):
            pytest.skip(f'`{program}` is not installed: export PATH="$(.ci/agents):$PATH"')
        mounts = (Bind(str(self.project), str(self.project), True), Bind(str(self.files), "/tmp/files"))
        launch = Launch((), str(self.project), mounts, timeout, limits=more.pop("limits", Limits()))
        access = more.pop("access", None) or resolve(settings, scripted.ENVIRON)
        request = AgentRequest(role, settings, prompt, access, **more)
        return run_agent(self.sandbox, self.gateway, launch, request, stop, on_event)

    def listing(self):
        return sorted(os.path.relpath(path, self.project) for path in self.project.rglob("*"))


@pytest.fixture
def bench(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Bench(tmp_path, stack)
