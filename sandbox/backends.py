"""Chooses a back end by trying it. There is no way to run without one."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .files import remove
from .outer import outer_settings
from .protocol import Launch, Overlay, Place, Sandbox, SandboxError
from .toolchain import inside

if TYPE_CHECKING:
    from .bwrap import Bubblewrap
    from .docker.backend import Docker

CHOICES = ("auto", "bwrap", "docker", "docker:RUNTIME")
_PROBE_TIMEOUT = 60


def open_sandbox(
    choice: str,
    state: Path,
    project: str,
    *,
    image: str | None = None,
    needs: Collection[str] = (),
    settings: Mapping[str, bytes] | None = None,
) -> Sandbox:
    """A back end that has just run a command. It may be opened in one thread, and used and closed in others.

    `image` is for every launch that names none, and `needs` holds the features that launches will use.
    `settings` stands in for the `outer_settings` of a project that is on another machine.
    """
    kind, runtime = check_choice(choice)
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    place = Place(state, project, outer_settings(Path(project)) if settings is None else settings)
    some_images = "image" in needs
    if kind == "docker":
        docker = _open_docker(place, image, runtime or None)
        return _proven(docker) if image or not some_images else docker
    if kind == "bwrap":
        if image or some_images:
            raise SandboxError("An `image` needs Docker, and bubblewrap was chosen. Use `--sandbox auto` or `docker`.")
        return _open_bwrap(place)
    if image or some_images:
        return _open_for_images(place, image)
    try:
        return _open_bwrap(place)
    except SandboxError as first:
        try:
            sandbox = _proven(_open_docker(place, None, None))
        except SandboxError as second:
            raise SandboxError(
                f"{first}\n\nDocker would serve instead, but it does not work either.\n{second}"
            ) from None
        if sys.platform == "linux":
            print("mea: bubblewrap does not work here, so Docker is used. `mea doctor` says why.", file=sys.stderr)
        return sandbox


def check_choice(choice: str) -> tuple[str, str]:
    """The kind of back end, and the OCI runtime if one is named."""
    kind, colon, runtime = choice.partition(":")
    if kind not in CHOICES or (colon and not (kind == "docker" and runtime)):
        raise SandboxError(f"There is no sandbox named {choice!r}. Choose one of: {', '.join(CHOICES)}.")
    return kind, runtime


def reclaim(state: Path) -> int:
    """Remove the containers and volumes of dead processes that used `state`, and count those processes."""
    if not (state / "docker").is_dir():
        return 0
    from .docker import owner

    return owner.reclaim(state)


def _open_for_images(place: Place, image: str | None) -> Sandbox:
    try:
        docker = _open_docker(place, image, None)
    except SandboxError as error:
        raise SandboxError(f"An `image` needs Docker.\n{error}") from error
    if image:
        return _proven(docker)
    from .mixed import Mixed

    try:
        return Mixed(_open_bwrap(place), docker)
    except SandboxError:
        return docker  # It can show the host's toolchain too.


def _open_docker(place: Place, image: str | None, runtime: str | None) -> "Docker":
    from .docker.backend import Docker

    return Docker(place, image=image, runtime=runtime)


def _proven(sandbox: "Docker") -> Sandbox:
    try:
        sandbox.prove()
    except BaseException:
        sandbox.close()
        raise
    return sandbox


def _open_bwrap(place: Place) -> Sandbox:
    if sys.platform != "linux":
        raise SandboxError("mea runs every command in a sandbox, and bubblewrap works only on Linux.")
    program = _find_bwrap(place)
    try:
        return open_bubblewrap(program, place, staged=True)
    except SandboxError:
        pass  # A security policy may grant namespaces to bubblewrap alone.
    try:
        return open_bubblewrap(program, place, staged=False)
    except SandboxError as error:
        from .remedies import refused

        raise SandboxError(refused(program, str(error))) from error


def _find_bwrap(place: Place) -> str:
    # It runs on the host, so it must not come from a folder that a contract can write.
    folders = [path for path in (*os.get_exec_path(), "/usr/bin") if path.startswith("/")]
    trusted = [path for path in folders if not inside(os.path.realpath(path), os.path.realpath(place.project))]
    if program := shutil.which("bwrap", path=os.pathsep.join(trusted)):
        return program
    from .remedies import provide

    return provide(place.state)


def open_bubblewrap(program: str, place: Place, *, staged: bool) -> "Bubblewrap":
    from .bwrap import Bubblewrap

    sandbox = Bubblewrap(program, place, staged=staged)
    try:
        if staged and _overlay_works(sandbox, place.state):
            sandbox.features |= {"overlay"}
        elif (outcome := sandbox.run(Launch(("/bin/sh", "-c", ":"), "/", (), _PROBE_TIMEOUT))).exit_code != 0:
            raise SandboxError(f"A trial command failed: {outcome.output.decode(errors='replace') or outcome.ending}")
    except BaseException:
        sandbox.close()
        raise
    return sandbox


def _overlay_works(sandbox: Sandbox, state: Path) -> bool:
    """Whether whiteouts and opaque folders in the state folder are both honoured and written."""
    script = "[ ! -e gone ] && [ ! -e opaque/file ] && command -p rm -r old file && command -p mkdir old"
    try:
        folder = Path(tempfile.mkdtemp(prefix="probe-", dir=state))
    except OSError as error:
        raise SandboxError(f"Cannot write in {state}: {error.strerror}.") from error
    try:
        for name in ("low", "low/opaque", "low/old", "top", "top/opaque", "upper", "work"):
            (folder / name).mkdir()
        for name in ("low/gone", "low/file", "low/opaque/file"):
            (folder / name).touch()
        os.mknod(folder / "top/gone", stat.S_IFCHR)
        os.setxattr(folder / "top/opaque", "user.overlay.opaque", b"y")
        overlay = Overlay((str(folder / "top"), str(folder / "low")), "/tmp/probe", str(folder))
        return (
            sandbox.run(Launch(("/bin/sh", "-c", script), overlay.target, (overlay,), _PROBE_TIMEOUT)).exit_code == 0
            and (folder / "upper/file").is_char_device()
            and os.getxattr(folder / "upper/old", "user.overlay.opaque") == b"y"
        )
    except (OSError, SandboxError):
        return False
    finally:
        remove(folder)
