"""The Docker back end: each launch gets a new container, or one that is shown to be as good as new."""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from docker.errors import APIError

from ..limits import DiskWatch, resolve
from ..protocol import Bind, Launch, Outcome, Place, SandboxError, Stop
from . import engine, pull
from .config import Daemon
from .mounts import Shown, checked, for_docker, over
from .oneshot import PROGRAM_PATH, OneShot
from .owner import Owner, reclaim, sweep
from .pool import Pool, is_plain, kind
from .script import Script
from .syscalls import PROGRAMS
from .usage import Usage
from .volumes import Volumes
from .warm import Warm

if TYPE_CHECKING:
    from .hosttools import HostTools

BASE_IMAGE = "mea-base"
PUBLIC_IMAGE = "python:3.13"
"""With no image named and the host's toolchain out of the daemon's reach, the first if it is built, else the second."""

_INIT_PATH = "/mea/init"
_LONGEST_SCRIPT = 100_000
"""A warm container gets it in one variable, which holds 128 KB."""

Image = dict[str, Any]


class Docker:
    def __init__(self, place: Place, *, image: str | None = None, runtime: str | None = None) -> None:
        state, project, self._settings = place.state, place.project, place.settings
        where = engine.address()
        self._api = engine.connect(where)
        with engine.translated("describe itself"):
            self.daemon = Daemon(info := self._api.info(), runtime)
        if info["OSType"] != "linux":
            raise SandboxError("This Docker daemon runs Windows containers. Switch it to Linux containers.")
        if runtime and runtime not in info["Runtimes"]:
            raise SandboxError(
                f"The Docker daemon has no runtime named {runtime!r}, only {', '.join(sorted(info['Runtimes']))}. "
                "Add it to `runtimes` in the daemon's daemon.json."
            )
        self.name = f"docker:{runtime}" if runtime else "docker"
        self._program = PROGRAMS.get(info["Architecture"])
        self.features = frozenset({"image", "gpus"})
        self.features |= {"ports"} if self._program else set()
        self.features |= {"cgroups"} if self.daemon.cgroups else set()
        self.sees_files: bool | None = None
        """Whether the daemon can mount the state folder. It is found out with the first image."""
        self._state, self._project, self._default = os.path.abspath(state), os.path.abspath(project), image
        self._host = self._host_tools() if self.daemon.is_this_machine and not image else None
        self.fingerprint = self._digest(image, self._host and self._host.fingerprint)
        self._images: dict[str | None, Image] = {}
        self._found: dict[str, Image] = {}
        """Those that were asked about before their first launch."""
        self._tools: HostTools | None = None
        self._numbers = itertools.count()
        self._lock, self._idle = threading.RLock(), threading.Condition()
        self._running = 0
        self._doubtful: set[str] = set()
        self._closing = Stop()
        self._janitor = ThreadPoolExecutor(2, "mea-docker")
        self._pool = Pool(self._discard)
        self._reusing = self.daemon.can_reuse
        reclaim(state, where)
        self._owner = Owner(Path(os.path.realpath(state)), where)

    def _host_tools(self) -> "HostTools":
        from .hosttools import HostTools

        return HostTools(self._state, self._project)

    def _digest(self, *parts: object) -> str:
        facts = self.name, self.daemon.info["Architecture"], parts, *self._settings.items()
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def prove(self) -> None:
        """Run a command in the default environment."""
        outcome = self.run(Launch(("/bin/sh", "-c", ":"), "/", (), engine.PATIENCE))
        if outcome.exit_code != 0:
            raise SandboxError(f"A trial command failed: {outcome.output.decode(errors='replace') or outcome.ending}")
        self.fingerprint = self._digest(self._images[self._default]["Id"], self._tools and self._tools.fingerprint)

    def prepare(self, name: str | None, stop: Stop | None = None) -> Image | None:
        """Pull an image if it is missing, and keep to that version from now on. None if `stop` cut that short."""
        if name not in self._images:
            with self._lock:
                if name not in self._images:
                    if name is None:
                        image = self._default_image()
                    else:
                        image = self._found.get(name) or pull.obtain(self._api, name, stop)
                    if not image:
                        return None
                    self._look(image)
                    self._images[name] = image
        return self._images[name]

    def image_id(self, name: str, pulling: Stop | None = None) -> str:
        image = self.prepare(name, pulling) if pulling else self._images.get(name) or self._found.get(name)
        if not image:
            with contextlib.suppress(SandboxError):  # The first launch reports it.
                if image := pull.find(self._api, name):
                    image = self._found.setdefault(name, image)
        return image["Id"] if image else ""

    def _default_image(self) -> Image | None:
        if self._host and (image := self._host.image(self._api)) and self._look(image):
            self._tools = self._host
            return image
        name = BASE_IMAGE if pull.find(self._api, BASE_IMAGE) else PUBLIC_IMAGE
        pull.say(f"the Docker daemon can't see this machine's tools, so commands run in {name}. --image names another.")
        return pull.obtain(self._api, name)

    def _look(self, image: Image) -> bool:
        """The owner's folder has a new name, so a daemon that finds it sees this very folder."""
        if self.sees_files is None:
            mount = for_docker(Bind(str(self._owner.folder), "/mea"))
            config = {"Image": image["Id"], "Entrypoint": ["none"], "HostConfig": {"Mounts": [mount]}}
            with engine.translated("look for the state folder"):
                try:
                    self._remove(self._create(config, self._new_name()))
                    self.sees_files = True
                except APIError as error:
                    if error.status_code != 400 and "denied" not in str(error):
                        raise
                    self.sees_files = False
        return self.sees_files

    @cached_property
    def _kit(self) -> dict[str, str]:
        """The files that every container gets, by target."""
        files = {f"/etc/{name}": text.encode() for name, text in self.daemon.etc().items()}
        files |= {PROGRAM_PATH: self._program.elf()} if self._program else {}
        files |= self._settings
        paths = {target: self._owner.folder / f"kit-{number}" for number, target in enumerate(files)}
        for target, path in paths.items():
            path.write_bytes(files[target])
            path.chmod(0o555 if target == PROGRAM_PATH else 0o444)
        return {target: str(path) for target, path in paths.items()}

    def run(self, launch: Launch, stop: Stop | None = None) -> Outcome:
        with self._idle:
            if self._closing.is_set:
                raise SandboxError("The sandbox is closed.")
            self._running += 1
        try:
            image = None if stop and stop.is_set else self.prepare(launch.image or self._default, stop)
            if not image:
                return Outcome("cancelled", None, b"")
            launch = replace(launch, limits=resolve(launch.limits, self._state))
            return self._run(launch, image, [*filter(None, [stop]), self._closing])
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    def _setting(self, launch: Launch) -> tuple[list[Shown], Script]:
        if len(launch.ports) > 200 or not all(0 < port < 65536 for port in launch.ports):
            raise SandboxError("A sandbox can have up to 200 ports, each from 1 to 65535.")
        own = checked(launch.mounts, self._state, self._project)
        with self._idle:
            kit = [Bind(path, target) for target, path in self._kit.items() if launch.ports or target != PROGRAM_PATH]
        env = {**self.daemon.environment(), **launch.env}
        if not self._tools or launch.image:
            return over(kit, own), Script(launch, env, self._project)
        shown = over(over(self._tools.mounts(launch), kit), own)
        return shown, Script(launch, {**self._tools.environment(launch), **env}, None)

    def _run(self, launch: Launch, image: Image, stops: list[Stop]) -> Outcome:
        shown, script = self._setting(launch)
        # Until it is known what became of a container, another might do the same work twice.
        for doubtful in list(self._doubtful):
            self._remove(doubtful)
        reusable = self._reusing and self.sees_files and is_plain(launch) and len(script.bare) < _LONGEST_SCRIPT
        outcome = self._run_warm(launch, image, shown, script, stops) if reusable else None
        return outcome or self._run_once(launch, image, shown, script, stops)

    def _run_warm(
        self, launch: Launch, image: Image, shown: list[Shown], script: Script, stops: list[Stop]
    ) -> Outcome | None:
        """None if no such container can be had, in which case nothing was run."""
        wanted, most = kind(launch, image["Id"], shown), launch.limits.disk or 0
        if not (warm := self._take(wanted) or self._start(launch, image, shown)):
            return None
        with self._removed_on_fault(warm.name, warm=warm), engine.translated("run a container"):
            disk, usage = DiskWatch(launch.mounts, most), Usage(self._api, warm.name, launch.limits, self.daemon)
            outcome = warm.run(launch, script.bare, usage, disk, stops)
            if outcome.ending == "exited" and disk.exceeded(final=True):
                outcome = replace(outcome, ending="disk", exit_code=None, limit=most)
        if warm.clean and outcome.ending == "exited":
            self._pool.put(wanted, warm)
        else:
            self._discard(warm)
        return outcome

    def _take(self, wanted: Hashable) -> Warm | None:
        while warm := self._pool.take(wanted):
            with self._removed_on_fault(warm.name, warm=warm), engine.translated("run a container"):
                if warm.is_ready():
                    return warm
            self._discard(warm)
        return None

    def _start(self, launch: Launch, image: Image, shown: list[Shown]) -> Warm | None:
        if not self._program:
            return None
        name, binds = self._new_name(), [mount.target for mount in shown if isinstance(mount, Bind) and mount.writable]
        mounts = [for_docker(mount) for mount in (*shown, Bind(self._kit[PROGRAM_PATH], _INIT_PATH))]
        config = self.daemon.request(launch, image, mounts, None)
        config["Entrypoint"], config["HostConfig"]["Init"] = [_INIT_PATH], False
        try:
            with self._removed_on_fault(name), engine.translated("run a container"):
                return Warm(self._api, self._create(config, name), self._program, binds)
        except engine.StalledError:
            raise
        except (SandboxError, EOFError):  # The state folder may be mounted `noexec`, for one.
            self._reusing = False
            return None

    def _discard(self, warm: Warm) -> None:
        warm.close()
        self._janitor.submit(self._remove, warm.name)

    @contextlib.contextmanager
    def _removed_on_fault(self, name: str, volumes: Volumes | None = None, warm: Warm | None = None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._doubtful.add(name)
            if warm:
                warm.close()
            if not isinstance(error, engine.StalledError):
                with contextlib.suppress(SandboxError):  # The caller's clean-up must not race with a live container.
                    self._remove(name, volumes)
            raise

    def _run_once(self, launch: Launch, image: Image, shown: list[Shown], script: Script, stops: list[Stop]) -> Outcome:
        name, tty = self._new_name(), launch.terminal and os.isatty(0) and os.isatty(1)
        volumes = (
            None if self.sees_files else Volumes(self._api, f"{name}-files", self._owner.labels, self._owner.folder)
        )
        usage, most = Usage(self._api, name, launch.limits, self.daemon), launch.limits.disk or 0
        with self._removed_on_fault(name, volumes):
            disk = DiskWatch(launch.mounts, most)
            with engine.translated("run a container"):
                mounts = volumes.load(shown, image["Id"], self.daemon.user) if volumes else list(map(for_docker, shown))
                if volumes:
                    usage.watch_volumes(*volumes.writable())
                self._create(self.daemon.request(launch, image, mounts, script.text if tty else None), name)
                outcome = OneShot(self._api, name, launch, script, usage, self._program, tty).run(disk, stops)
            # An agent that has done its work may be ended as cancelled.
            is_wanted = outcome.ending in ("exited", "timeout", "cancelled")
            returned = not volumes or not is_wanted or volumes.unload(most)
            if not returned or (outcome.ending == "exited" and disk.exceeded(final=True)):
                outcome = replace(outcome, ending="disk", exit_code=None, limit=most)
        self._janitor.submit(self._remove, name, volumes)
        return outcome

    def _new_name(self) -> str:
        return f"mea-{self._owner.name}-{next(self._numbers)}"

    def _create(self, config: dict[str, Any], name: str) -> str:
        self._api.create_container_from_config({**config, "Labels": self._owner.labels}, name)
        return name

    def _remove(self, name: str, volumes: Volumes | None = None) -> None:
        with engine.translated("remove a container"):
            engine.remove_container(self._api, name)
        self._doubtful.discard(name)
        if volumes:
            volumes.discard()

    def close(self) -> None:
        """Launches that are still running end as cancelled. What a stalled daemon keeps is left to the owner's heir."""
        with self._idle:
            if self._closing.is_set:
                return
            self._closing.set()
            self._idle.wait_for(lambda: not self._running)
        self._pool.trim(0)
        self._janitor.shutdown(cancel_futures=True)
        tidy = False
        if not self._doubtful:
            with contextlib.suppress(SandboxError):
                sweep(self._api, self._owner.name)
                tidy = True
        self._owner.close(tidy=tidy)
        self._closing.close()
        self._api.close()
