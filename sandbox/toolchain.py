"""Finds what a sandbox must see of the host for the programs on PATH to work, and nothing more."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from os.path import basename, dirname, exists, isdir, join, realpath

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store")

_KEPT = {"LANG", "LANGUAGE", "TZ", "PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "RUSTUP_TOOLCHAIN"}
_ROOTS = ("JAVA_HOME", "GOROOT", "CONDA_PREFIX")
_MANAGERS = {
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NODENV_ROOT": ".nodenv",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
}
_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_SELF_CONTAINED = ("conda-meta", "lib/modules", "pkg/tool", "Cellar")
"""Marks of conda, a JDK, Go and Homebrew, which use all of their folder."""
_CREDENTIALS = ("pip.conf", ".condarc", "condarc", "condarc.d", ".mambarc", ".npmrc", "etc/npmrc", "pkgs", ".git")
_SHARED_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run", "/etc", "/opt", "/home", "/mnt", "/proc", "/sys")


def inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or below it. Both are normal, absolute paths."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def links_on(path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each symbolic link that is followed on the way to `path`, with what it holds."""
    here = "/"
    for name in path.split("/"):
        here = os.path.normpath(join(here, name))
        if depth < 16 and os.path.islink(here):
            text = os.readlink(here)
            yield here, text
            yield from links_on(join(dirname(here), text), depth + 1)
            here = realpath(here)


class Toolchain:
    """Host paths to show, links that lead to them, credential files in them to hide, and the variables to set."""

    def __init__(self, environ: Mapping[str, str], closed: tuple[str, ...]) -> None:
        """Nothing is taken from the folders in `closed`."""
        self.shown: set[str] = set()
        self.links: dict[str, str] = {}
        self.hidden: set[str] = set()
        self.env = {name: value for name, value in environ.items() if name in _KEPT or name.startswith("LC_")}
        self.env["PATH"] = environ.get("PATH") or os.defpath
        self._environ, self._closed = environ, closed
        self._home = realpath(environ.get("HOME") or os.path.expanduser("~"))
        self._data = environ.get("XDG_DATA_HOME") or join(self._home, ".local/share")
        personal = [join(self._home, name) for name in (".local/share", ".config", ".cache", ".ssh", ".cargo")]
        self._too_wide = [*map(realpath, [*personal, self._data]), self._home, *_SHARED_FOLDERS]
        self._prefixes: set[str] = set()

    def discover(self) -> None:
        for folder in SYSTEM:
            self.show(folder)
        self._hide_credentials("/usr")
        self._hide_credentials("/usr/local")
        folders = [os.path.normpath(folder) for folder in self.env["PATH"].split(":") if folder.startswith("/")]
        self._add_managers(folders)
        for folder in dict.fromkeys(folders):
            self._add_folder(folder)
        for name in _ROOTS:
            if (root := self._environ.get(name, "")).startswith("/") and self.show(join(root, "bin")):
                self._add_prefix(realpath(root))
                self.env[name] = root

    def show(self, path: str) -> bool:
        real = realpath(path)
        if not exists(real) or any(inside(real, folder) for folder in self._closed):
            return False
        if any(inside(folder, real) for folder in self._too_wide):
            return False
        self.shown.add(real)
        if real != path:
            self.links.update(links_on(path))
        return True

    def add_venv_base(self, venv: str) -> None:
        """Show a venv's base interpreter. A command may have written the venv, so only a real Python counts."""
        python = join(venv, "bin/python")
        if not os.path.isfile(join(venv, "pyvenv.cfg")):
            return
        homes = [dirname(realpath(python))]
        with contextlib.suppress(OSError), open(join(venv, "pyvenv.cfg"), "rb") as file:
            pairs = [os.fsdecode(line).partition("=") for line in file.read(65536).splitlines()]
            homes += [value.strip() for key, _, value in pairs if key.strip() == "home" and "\0" not in value]
        for home in homes:
            prefix = dirname(realpath(home))
            if basename(home) == "bin" and glob.glob(glob.escape(prefix) + "/lib*/py*/os.py") and self.show(home):
                self._add_prefix(prefix)
                if home == homes[0]:
                    self.links.update(links_on(python))

    def _root(self, variable: str, default: str) -> str:
        return os.path.abspath(self._environ.get(variable) or join(self._home, default))

    def _add_managers(self, folders: list[str]) -> None:
        """HOME is private inside, so each tool that looks there is told where its folder is."""
        for variable, default in _MANAGERS.items():
            root = self._root(variable, default)
            if any(inside(folder, root) for folder in folders) and self.show(root):
                self.env[variable] = root
                for version in glob.glob(glob.escape(root) + "/versions/*"):
                    self._hide_credentials(realpath(version))
        cargo, rustup = self._root("CARGO_HOME", ".cargo"), self._root("RUSTUP_HOME", ".rustup")
        if any(exists(join(folder, "cargo")) for folder in folders):
            if self.show(rustup):
                self.env["RUSTUP_HOME"] = rustup
            if any([self.show(join(cargo, part)) for part in ("registry", "git")]):  # noqa: C419
                self.env["CARGO_HOME"] = cargo
        if any(exists(join(folder, "go")) for folder in folders):
            self._add_go_modules()
        if self.show(pythons := self._root("UV_PYTHON_INSTALL_DIR", join(self._data, "uv/python"))):
            self.env["UV_PYTHON_INSTALL_DIR"] = pythons
        user_base = self._root("PYTHONUSERBASE", ".local")
        if join(user_base, "bin") in folders and glob.glob(glob.escape(user_base) + "/lib/python*/site-packages"):
            self.env["PYTHONUSERBASE"] = user_base

    def _add_go_modules(self) -> None:
        workspace = (self._environ.get("GOPATH") or join(self._home, "go")).partition(":")[0]
        modules = self._root("GOMODCACHE", join(workspace, "pkg/mod"))
        if self.show(modules):
            self.env["GOMODCACHE"] = modules
            # Whole clones, with their history and their remotes' addresses. No build reads them.
            if exists(clones := join(modules, "cache/vcs")):
                self.hidden.add(realpath(clones))

    def _add_folder(self, folder: str) -> None:
        real = realpath(folder)
        if any(inside(real, closed) for closed in self._closed):
            self.add_venv_base(dirname(real))
        if not isdir(real) or not self.show(folder) or real in ("/usr/bin", "/usr/sbin", "/bin", "/sbin"):
            return
        if basename(real) in ("bin", "condabin"):
            self._add_prefix(dirname(real))
        with contextlib.suppress(OSError), os.scandir(real) as entries:
            for entry in entries:
                if entry.is_symlink() and "/" in os.readlink(entry.path):
                    self._add_program(entry.path)

    def _add_program(self, link: str) -> None:
        real = realpath(link)
        if not (os.path.isfile(real) and os.access(real, os.X_OK) and self.show(link)):
            return
        if "/node_modules/" in real:
            self.show(real.partition("/node_modules/")[0] + "/node_modules")
        elif basename(dirname(real)) == "bin":
            self._add_prefix(dirname(dirname(real)))
        elif real.startswith("/opt/") and not inside(real, self._home):
            self.show(dirname(real))

    def _add_prefix(self, prefix: str) -> None:
        """Show the installation that `prefix`/bin belongs to."""
        if prefix in self._prefixes:
            return
        self._prefixes.add(prefix)
        self._hide_credentials(prefix)
        self.add_venv_base(prefix)
        if prefix == self._home:
            self.show(join(prefix, "bin"))
        elif not (any(exists(join(prefix, mark)) for mark in _SELF_CONTAINED) and self.show(prefix)):
            for part in _PARTS:
                self.show(join(prefix, part))
        for environment in glob.glob(glob.escape(prefix) + "/envs/*"):
            self._hide_credentials(environment)

    def _hide_credentials(self, prefix: str) -> None:
        self.hidden.update(realpath(path) for name in _CREDENTIALS if exists(path := join(prefix, name)))

    def digest(self, settings: Mapping[str, bytes]) -> str:
        """Changes when a program or a Python package is installed or removed, or the variables or settings change."""
        packages = [glob.glob(glob.escape(prefix) + "/lib/python*/*-packages") for prefix in self._prefixes]
        paths = sorted(self.shown.union(*packages))
        facts = [os.uname().release, sorted(self.env.items()), [(path, os.stat(path).st_mtime_ns) for path in paths]]
        return hashlib.sha256(ascii([*facts, *settings.items()]).encode()).hexdigest()[:16]
