"""`mea image build`."""

import contextlib
from typing import Annotated, Literal

from typer import Argument, Option

from ..errors import MeaError
from . import output


def image(
    action: Annotated[Literal["build"], Argument(metavar="build")],
    name: Annotated[str, Argument(metavar="[NAME]", help="base, agents or ray.")] = "base",
    base: Annotated[
        str | None, Option("--base", metavar="IMAGE", help="An image of the Debian family to build mea-base on.")
    ] = None,
    network: Annotated[
        str | None, Option("--network", metavar="NAME", help="The Docker network of the build, such as host.")
    ] = None,
) -> None:
    """Build a container image, named mea-NAME. The others are built on mea-base."""
    from ...sandbox.docker import build, engine, pull
    from ...sandbox.protocol import SandboxError

    if name not in build.names():
        raise MeaError(f"There is no image named {name!r}. Choose one of: {', '.join(build.names())}.")
    try:
        with contextlib.closing(engine.connect(engine.address())) as api:
            steps = [("base", base)] if name == "base" or base or not pull.find(api, "mea-base") else []
            for step, below in steps + ([] if name == "base" else [(name, None)]):
                for line in build.build(api, step, below, network):
                    output.tell([[line]])
                output.show([["Built ", (f"mea-{step}", "strong"), "."]])
    except SandboxError as error:
        raise MeaError(str(error)) from error
