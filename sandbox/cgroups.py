"""Control groups for the launcher: one below this process's own, and in it one for each lane.

A group's folder is locked while its launcher lives, so any launcher can remove what a killed one left.
"""

import fcntl
import os

_CONTROLLERS = ("memory", "pids", "cpu")
_PREFIX, _LEAF = "mea-sandboxes-", "mea-driver"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_HELPERS = 2
"""Bubblewrap's own processes."""
_LEAST_MEMORY = 4 << 20
_PERIOD = 100_000


def _read(name: str, folder: int | None = None) -> str:
    with open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def _write(name: str, folder: int, value: object) -> None:
    with open(os.open(name, os.O_WRONLY, dir_fd=folder), "wb", buffering=0) as file:
        file.write(str(value).encode())


def _tried(name: str, folder: int, value: object) -> bool:
    try:
        _write(name, folder, value)
    except OSError:
        return False
    return True


def own_folders(membership: str, mounts: str) -> dict[str, str]:
    """This process's group for each version 1 controller, and under "" for version 2, from its files in /proc."""
    rows = [line.split(":", 2) for line in membership.splitlines()]
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    found = {}
    for line in mounts.splitlines():
        if " - cgroup" in line:
            fields = line.split()
            root, point = fields[3].rstrip("/"), fields[4]
            for name in [""] if " - cgroup2 " in line else fields[-1].split(","):
                if name in ("", *_CONTROLLERS) and (paths.get(name, "?") + "/").startswith(root + "/"):
                    found[name] = (point + paths[name][len(root) :]).rstrip("/")
    return found


def _children(folder: int) -> list[str]:
    return [entry.name for entry in os.scandir(folder) if entry.is_dir()]


def _remove(name: str, parent: int) -> None:
    """The kernel refuses to remove a group that holds a process."""
    try:
        folder = os.open(name, _FOLDER, dir_fd=parent)
        try:
            for child in _children(folder):
                _remove(child, folder)
        finally:
            os.close(folder)
        os.rmdir(name, dir_fd=parent)
    except OSError:
        pass


def _sweep(parent: int) -> None:
    for name in os.listdir(parent):
        if name.startswith(_PREFIX):
            try:
                handle = os.open(name, _FOLDER, dir_fd=parent)
            except OSError:
                continue
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(name, parent)
            except BlockingIOError:
                pass
            finally:
                os.close(handle)


def _move(source: int, target: int) -> None:
    for pid in _read("cgroup.procs", source).split():
        _tried("cgroup.procs", target, pid)


def _switch(folder: int, sign: str) -> None:
    offered = _read("cgroup.controllers", folder).split()
    _write("cgroup.subtree_control", folder, " ".join(sign + name for name in _CONTROLLERS if name in offered))


def _descends(pid: int, ancestor: int) -> bool:
    while pid not in (0, ancestor):
        pid = int(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1])
    return pid == ancestor


def _delegate(parent: int, driver: int) -> None:
    """Version 2 limits only the children of a group that holds no process, so the driver steps into a leaf."""
    needed = {"memory", "pids"}
    if needed <= set(_read("cgroup.subtree_control", parent).split()):
        return
    if not needed <= set(_read("cgroup.controllers", parent).split()):
        raise OSError("the controllers are not delegated")
    if not all(_descends(int(pid), driver) for pid in _read("cgroup.procs", parent).split()):
        raise OSError("the group is shared with other programs")
    os.mkdir(_LEAF, dir_fd=parent)
    leaf = os.open(_LEAF, _FOLDER, dir_fd=parent)
    try:
        _move(parent, leaf)
        _switch(parent, "+")
    except OSError:
        _move(leaf, parent)
        _remove(_LEAF, parent)
        raise
    finally:
        os.close(leaf)


class Groups:
    """A launcher's groups. It is false where memory and processes cannot both be limited."""

    def __init__(self, folders: dict[str, str], driver: int, memory: int) -> None:
        """All lanes together get `memory`."""
        self.name = _PREFIX + os.urandom(6).hex()
        self.unified = not {"memory", "pids"} <= folders.keys()
        self.parents: dict[str, int] = {}
        self.tops: dict[str, int] = {}
        for name in ("",) if self.unified else _CONTROLLERS:
            try:
                self._add(name, folders[name].removesuffix("/" + _LEAF), driver)
            except (OSError, KeyError):
                if name != "cpu":
                    self.close()
                    return
        if self.unified:
            _tried("memory.max", self.tops[""], memory)
        else:
            _tried("memory.use_hierarchy", self.tops["memory"], 1)
            _tried("memory.limit_in_bytes", self.tops["memory"], memory)

    @classmethod
    def here(cls, memory: int) -> "Groups":
        try:
            folders = own_folders(_read("/proc/self/cgroup"), _read("/proc/self/mountinfo"))
        except OSError:
            folders = {}
        return cls(folders, os.getppid(), memory)

    def __bool__(self) -> bool:
        return bool(self.tops)

    def _add(self, controller: str, folder: str, driver: int) -> None:
        if not os.access(folder + ("/cgroup.procs" if self.unified else "/tasks"), os.W_OK):
            raise PermissionError(folder)
        parent = os.open(folder, _FOLDER)
        if self.unified:
            _delegate(parent, driver)
        fcntl.flock(parent, fcntl.LOCK_EX)  # No sweep may come between making the folder and locking it.
        try:
            _sweep(parent)
            os.mkdir(self.name, dir_fd=parent)
            self.parents[controller] = parent
            fcntl.flock(top := os.open(self.name, _FOLDER, dir_fd=parent), fcntl.LOCK_EX)
        finally:
            fcntl.flock(parent, fcntl.LOCK_UN)
        if self.unified:
            _switch(top, "+")
        self.tops[controller] = top

    def close(self) -> None:
        for parent in self.parents.values():
            _remove(self.name, parent)
            if self.unified and _children(parent) == [_LEAF]:
                _switch(parent, "-")
                _move(os.open(_LEAF, _FOLDER, dir_fd=parent), parent)
                _remove(_LEAF, parent)
        self.parents, self.tops = {}, {}


class Group:
    """A lane's group. It serves launch after launch, and is written to only when the limits change."""

    def __init__(self, groups: Groups) -> None:
        self._groups, self._name, self.unified = groups, os.urandom(6).hex(), groups.unified
        self._handles: list[int] = []
        self._folders: dict[str, int] = {}
        self._limits = (0, 0, 0.0)
        for controller, top in groups.tops.items():
            os.mkdir(self._name, dir_fd=top)
            self._folders[controller] = self._open(self._name, top, _FOLDER)
        if self.unified:
            self._folders = dict.fromkeys(_CONTROLLERS, self._folders[""])
            self.limits_cpus = "cpu" in _read("cgroup.controllers", self._folders["cpu"]).split()
        else:
            self.limits_cpus = "cpu" in self._folders
            self._in = [self._open("tasks", folder, os.O_WRONLY) for folder in self._folders.values()]
            self._out = [self._open("tasks", groups.parents[name], os.O_WRONLY) for name in self._folders]
        memory_events = "memory.events" if self.unified else "memory.oom_control"
        self._counters = {
            "memory": (self._open(memory_events, self._folders["memory"], os.O_RDONLY), b"oom_kill "),
            "processes": (self._open("pids.events", self._folders["pids"], os.O_RDONLY), b"max "),
        }

    def _open(self, name: str, folder: int, flags: int) -> int:
        self._handles.append(os.open(name, flags, dir_fd=folder))
        return self._handles[-1]

    def limit(self, memory: int, processes: int, cpus: float) -> None:
        """No `cpus` leaves only the fair share between lanes."""
        if self._limits == (memory, processes, cpus):
            return
        self._limits = (0, 0, 0.0)
        folder, size = self._folders["memory"], max(memory, _LEAST_MEMORY)
        quota = max(1000, int(cpus * _PERIOD)) if cpus else None
        if self.unified:
            _write("memory.max", folder, size)
            _tried("memory.swap.max", folder, 0)
        else:
            _tried("memory.memsw.limit_in_bytes", folder, -1)
            _write("memory.limit_in_bytes", folder, size)
            if not _tried("memory.memsw.limit_in_bytes", folder, size):
                _tried("memory.swappiness", folder, 0)
        _write("pids.max", self._folders["pids"], min(processes + _HELPERS, 1 << 22))
        if self.limits_cpus and self.unified:
            _write("cpu.max", folder, f"{quota or 'max'} {_PERIOD}")
        elif self.limits_cpus and not _tried("cpu.cfs_quota_us", self._folders["cpu"], quota or -1):
            _tried("cpu.cfs_quota_us", self._folders["cpu"], -1)  # A group above allows less.
        self._limits = (memory, processes, cpus)

    def visit(self, inside: bool) -> None:
        """Version 1: move this thread, so that its child is born inside. Moving a process takes far longer."""
        for handle in self._in if inside else self._out:
            os.write(handle, b"0")

    def admit(self, pid: int) -> None:
        """Version 2: move a process that has started nothing yet."""
        _write("cgroup.procs", self._folders["memory"], pid)

    def tripped(self) -> str | None:
        """The limit that has been hit. The counters never go down, so the group serves no launch after that."""
        for limit, (handle, name) in self._counters.items():
            if not os.pread(handle, 512, 0).partition(name)[2].startswith(b"0"):
                return limit
        return None

    def close(self) -> None:
        for handle in self._handles:
            os.close(handle)
        for top in list(self._groups.tops.values()):
            _remove(self._name, top)
