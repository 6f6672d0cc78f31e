"""What a bubblewrap sandbox sees: the shared root, and the steps and variables that each launch adds to it."""

import functools
import glob
import grp
import os
import pwd
from collections.abc import Iterable, Mapping
from os.path import isdir, join, realpath

from .protocol import Bind, Launch, Mount, SandboxError
from .stage import Step
from .toolchain import Toolchain, inside

HOME = "/mea/home"
HOSTNAME = "mea"
GPU_FOLDER = "/dev"

_GPU_CONTROLS = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_PRIVATE = ("/mea", "/tmp", "/var/tmp", "/dev/shm")
_PROJECT_PROGRAMS = (".venv/bin", "node_modules/.bin")
_GO_CACHE = ".gocache"
"""Go's usual cache holds code from all the user's projects, so only one in the project is used."""
_ETC = (
    "ld.so.cache ld-musl-* localtime timezone os-release debian_version protocols services mime.types locale.alias "
    "alternatives fonts ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/ca-trust/extracted "
    "ca-certificates/extracted crypto-policies java java-* maven/m2.conf maven/logging/* python3*/sitecustomize.py R"
)
_DEVICES: list[Step] = [
    *[("device", f"/dev/{name}", f"/dev/{name}") for name in ("null", "zero", "full", "random", "urandom", "tty")],
    *[("link", f"/dev/{name}", f"/proc/self/fd/{n}") for n, name in enumerate(("stdin", "stdout", "stderr"))],
    ("link", "/dev/fd", "/proc/self/fd"),
    ("link", "/dev/ptmx", "pts/ptmx"),
]


def _under(path: str, folders: Iterable[str]) -> bool:
    return any(inside(path, folder) for folder in folders)


def _names() -> tuple[str, str]:
    try:
        return pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    except KeyError:
        return "user", "user"


def _etc(user: str, group: str) -> list[Step]:
    uid, gid = os.getuid(), os.getgid()
    written = {
        "passwd": f"{user}:x:{uid}:{gid}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"{group}:x:{gid}:\nnogroup:x:65534:\n",
        "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
    steps: list[Step] = [("data", f"/etc/{name}", text) for name, text in written.items()]
    for path in [path for pattern in _ETC.split() for path in sorted(glob.glob(f"/etc/{pattern}"))]:
        real = realpath(path)
        if real.startswith("/usr/"):
            steps.append(("link", path, real))
        elif os.access(real, os.R_OK):
            steps.append(("ro" if isdir(real) else "copy", path, real))
    return steps


def _gpus(numbers: tuple[str, ...]) -> list[Step]:
    if not numbers:
        return []
    for number in numbers:
        if not (number.isdigit() and os.path.exists(f"{GPU_FOLDER}/nvidia{number}")):
            raise SandboxError(f"This machine has no GPU {number!r}: /dev/nvidia{number} is missing.")
    names = [*[f"nvidia{number}" for number in numbers], *_GPU_CONTROLS]
    return [("device", f"/dev/{name}", path) for name in names if os.path.exists(path := f"{GPU_FOLDER}/{name}")]


@functools.lru_cache(256)
def private_folders(mounts: tuple[Mount, ...]) -> list[str]:
    """The folders that are in memory, but for those that the launch covers."""
    targets = [os.path.normpath(mount.target) for mount in mounts]
    return [path for path in _PRIVATE if not _under(path, targets)]


class Layout:
    def __init__(self, state: str, project: str, environ: Mapping[str, str], settings: Mapping[str, bytes]) -> None:
        self._project = project
        self._closed = (realpath(project), realpath(state))
        self._spellings = sorted({project, state, *self._closed}, key=len, reverse=True)
        tools = Toolchain(environ, self._closed)
        tools.discover()
        for name in (".venv", "venv", "env"):
            tools.add_venv_base(join(project, name))
        user, group = _names()
        self.fingerprint = tools.digest(settings)
        self._env = {"LANG": "C.UTF-8", **tools.env, "HOME": HOME, "USER": user, "LOGNAME": user}
        programs = [join(project, name) for name in _PROJECT_PROGRAMS if ":" not in project]
        self._programs = {folder: isdir(folder) for folder in programs}
        self._tools = self._steps_of(tools)
        self._tools += [
            ("data", path, os.fsdecode(data)) for path, data in settings.items() if not _under(path, tools.shown)
        ]
        self._venvs: dict[str, list[Step]] = {}
        self._environ = environ
        # A worker's few slots serve all its launches.
        self._added = functools.lru_cache(256)(self._add)
        points: list[Step] = [("folder", path, "") for path in (*_PRIVATE, "/proc", "/dev/pts", project)]
        lasting = [step for step in self._tools if not _under(step[1], _PRIVATE)]
        self.root = [*_DEVICES, *_etc(user, group), *lasting, *points]
        self._fresh: list[Step] = [
            *[("alias", path, f"/mea/.{path[1:].replace('/', '-')}") for path in _PRIVATE[1:]],
            ("terminals", "/dev/pts", ""),
            ("folder", HOME, ""),
            *[step for step in self._tools if _under(step[1], _PRIVATE)],
        ]

    def _steps_of(self, tools: Toolchain) -> list[Step]:
        shown: list[str] = []
        for path in sorted(tools.shown):
            if not _under(path, shown):
                shown.append(path)
        steps: list[Step] = [("copy" if path.endswith("/pyvenv.cfg") else "ro", path, path) for path in shown]
        for path, text in sorted(tools.links.items()):
            if not _under(path, (*shown, *self._closed, "/etc", "/proc")) and not inside(self._project, path):
                steps.append(("link", path, text))
        covered: list[str] = []
        for path in sorted({*tools.hidden, *self._closed}):
            if _under(path, shown) and not _under(path, covered):
                covered.append(path)
                steps.append(("hide", path, "") if isdir(path) else ("device", path, "/dev/null"))
        return steps

    def steps(self, launch: Launch, memory: int) -> tuple[list[Step], bool]:
        """The steps to add to the root, and whether they need mount points that the shared one lacks."""
        return self._added(launch.mounts, launch.gpus, memory)

    def _add(self, mounts: tuple[Mount, ...], gpus: tuple[str, ...], memory: int) -> tuple[list[Step], bool]:
        own = [step for mount in mounts for step in self._mount(mount)] + _gpus(gpus)
        bases = dict.fromkeys(step for mount in mounts for step in self._venv_base(mount))
        steps = [("private", _PRIVATE[0], str(max(memory, 1 << 20))), *self._fresh, *bases, *own]
        return steps, not all(_under(step[1], (*_PRIVATE, self._project)) for step in (*bases, *own))

    def _venv_base(self, mount: Mount) -> list[Step]:
        """What a venv at any depth of the project needs beyond the shared root."""
        source = mount.source if isinstance(mount, Bind) else mount.layers[-1]
        if not inside(source, self._project):
            return []
        if source not in self._venvs:
            tools = Toolchain(self._environ, self._closed)
            tools.add_venv_base(source)
            present = [target for _, target, _ in self._tools]
            self._venvs[source] = [step for step in self._steps_of(tools) if not _under(step[1], present)]
        return self._venvs[source]

    def _mount(self, mount: Mount) -> list[Step]:
        target = os.path.normpath(mount.target)
        if not target.startswith("/") or not target.strip("/") or "\0" in target:
            raise SandboxError(f"Cannot mount at {mount.target!r}: give an absolute path below /.")
        if isinstance(mount, Bind):
            sources = [self._source(mount.source)]
            steps: list[Step] = [("rw" if mount.writable else "ro", target, sources[0])]
        else:
            sources = [self._source(layer) for layer in mount.layers]
            steps = [("overlay", target, "\0".join([self._source(mount.scratch) if mount.scratch else "", *sources]))]
        project, state = self._closed
        for source in sources:
            if source == state:
                raise SandboxError(f"Cannot show {source} in a sandbox: it is mea's state folder.")
            below = [path for path in (project, state) if path != source and inside(path, source)]
            outermost = [path for path in below if not _under(os.path.dirname(path), below)]
            steps += [("hide", join(target, os.path.relpath(path, source)), "") for path in outermost]
        return steps

    def _source(self, path: str) -> str:
        """Resolve links that the user made. Those in the project or the state stay, and the mount refuses them."""
        if "\0" in path:
            raise SandboxError(f"Cannot mount {path!r}: a path cannot hold a NUL character.")
        path = os.path.abspath(path)
        for folder in self._spellings:
            if inside(path, folder):
                return path if folder in self._closed else realpath(folder) + path[len(folder) :]
        return realpath(path)

    def environment(self, launch: Launch) -> dict[str, str]:
        targets = {mount.target for mount in launch.mounts}
        first = [folder for folder, present in self._programs.items() if present or os.path.dirname(folder) in targets]
        path = ":".join([*first, self._env["PATH"]])
        # CUDA numbers the GPUs that it can open from 0, whatever their numbers outside.
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(launch.gpus))))} if launch.gpus else {}
        caches = {"GOCACHE": cache} if (cache := join(self._project, _GO_CACHE)) in targets else {}
        return {**self._env, "PATH": path, **gpus, **caches, **launch.env}


def refuse_links(steps: list[Step]) -> None:
    """Bubblewrap follows links in the paths that it mounts, so look for them first when the mounting is left to it."""
    binds: list[tuple[str, str]] = []
    for kind, target, source in steps:
        paths = [source] if kind in ("ro", "rw") else []
        paths += [origin + target[len(at) :] for at, origin in binds if inside(target, at)][-1:]
        for path in paths:
            if realpath(path) != path:
                raise SandboxError(f"The sandbox could not mount {target}: {path}: a symbolic link is in the way")
        if kind in ("ro", "rw"):
            binds.append((target, source))
