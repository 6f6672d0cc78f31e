"""What a container is allowed: the whole of mea's request to the daemon, as pure functions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..protocol import Launch, SandboxError
from ..toolchain import inside
from .script import HELPERS, SHELL

HOME = "/mea/home"
HOSTNAME = "mea"
PRIVATE = ("/tmp", "/var/tmp", "/mea", HOME)
_LEAST_MEMORY = 6 << 20
_SPARE = 8
"""Processes past the limit: a flood is then seen to be over it, and mea can still reach in."""
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger", "/dev")
"""Docker's own list, and /dev, which root would own."""


@dataclass(frozen=True)
class Daemon:
    """What matters of `docker info`."""

    info: Mapping[str, Any]
    runtime: str | None

    @property
    def rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @property
    def user(self) -> tuple[int, int]:
        """Under a rootless daemon, the user is the container's root."""
        return (0, 0) if self.rootless else (os.getuid(), os.getgid())

    @property
    def cgroups(self) -> bool:
        return bool(self.info["CgroupDriver"] != "none" and self.info["MemoryLimit"] and self.info["PidsLimit"])

    @property
    def is_this_machine(self) -> bool:
        return (self.info["Name"], self.info["KernelVersion"]) == (os.uname().nodename, os.uname().release)

    @property
    def can_reuse(self) -> bool:
        """Whether it is known what a command can leave in a container. Docker's own filter keeps it from keyrings."""
        filters = {"name=seccomp,profile=default", "name=seccomp,profile=builtin"}
        filtered = not filters.isdisjoint(self.info.get("SecurityOptions") or ())
        return filtered and self.is_runc and self.cgroups and self.is_this_machine

    @property
    def is_runc(self) -> bool:
        return (self.runtime or self.info["DefaultRuntime"]) == "runc"

    def etc(self) -> dict[str, str]:
        uid, gid = self.user
        name = "user" if uid else "root"
        return {
            "passwd": f"{name}:x:{uid}:{gid}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
            "group": f"{name}:x:{gid}:\nnogroup:x:65534:\n",
            "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
        }

    def environment(self) -> dict[str, str]:
        name = "user" if self.user[0] else "root"
        return {"LANG": "C.UTF-8", "HOME": HOME, "USER": name, "LOGNAME": name}

    def request(
        self, launch: Launch, image: Mapping[str, Any], mounts: Sequence[Mapping[str, Any]], terminal_script: str | None
    ) -> dict[str, Any]:
        """`launch` has its limits resolved. A terminal would mangle the script, so there it is an argument."""
        uid, gid = self.user
        targets = [mount["Target"] for mount in mounts]
        # An image's volumes would be writable folders on the daemon's disk, outside every limit.
        private = {*PRIVATE, *map(os.path.normpath, image["Config"].get("Volumes") or ())}
        private = [path for path in private if not any(inside(path, target) for target in targets)]
        host = {
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "ReadonlyRootfs": True,
            "ReadonlyPaths": _READ_ONLY,
            "NetworkMode": "none",
            "IpcMode": "private",
            "UsernsMode": "host",  # A daemon's own remapping would give the output to another user.
            "Init": True,
            "LogConfig": {"Type": "none"},
            "Mounts": mounts,
            "Tmpfs": dict.fromkeys(private, f"exec,mode=755,uid={uid},gid={gid},size={launch.limits.memory}"),
            "ShmSize": launch.limits.memory,
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
            "Runtime": self.runtime or "",
            **self._resources(launch),
        }
        return {
            "Image": image["Id"],
            "Entrypoint": [*SHELL, terminal_script or ""],
            "User": f"{uid}:{gid}",
            "Hostname": HOSTNAME,
            "WorkingDir": "/",
            # Where NVIDIA's is the default runtime, an image could otherwise ask for every GPU.
            "Env": [] if launch.gpus else ["NVIDIA_VISIBLE_DEVICES=void"],
            "Healthcheck": {"Test": ["NONE"]},
            # This halves the time to start. runc brings the loopback up itself; other runtimes leave that to Docker.
            "NetworkDisabled": self.is_runc,
            "Tty": terminal_script is not None,
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            "HostConfig": host,
        }

    def _resources(self, launch: Launch) -> dict[str, Any]:
        limits, asked = launch.limits, dict[str, Any]()
        if launch.gpus:
            asked["DeviceRequests"] = [{"DeviceIDs": list(launch.gpus), "Capabilities": [["gpu"]]}]
        if self.cgroups:
            memory = min(limits.memory or 0, self.info["MemTotal"] * 3 // 4 if not self.is_this_machine else 1 << 62)
            if memory < _LEAST_MEMORY:
                raise SandboxError("Docker takes no memory limit below 6 MB. Raise `memory`.")
            asked |= {"Memory": memory, "MemorySwap": memory, "PidsLimit": (limits.processes or 0) + HELPERS + _SPARE}
            if limits.cpus and limits.cpus < self.info["NCPU"] and self.info.get("CpuCfsQuota"):
                asked["NanoCpus"] = int(max(limits.cpus, 0.01) * 1e9)
        return asked
