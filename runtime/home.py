"""Where mea keeps its state: a folder for each project, and in it a folder for each run."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import MeaError

_PATH_MARK = "path:"


def home() -> Path:
    if chosen := os.environ.get("MEA_HOME"):
        return Path(chosen).expanduser().resolve()
    import platformdirs

    return platformdirs.user_state_path("mea").resolve()


def project_root(project: str | os.PathLike[str]) -> Path:
    root = Path(project).expanduser().resolve()
    if not root.is_dir():
        raise MeaError(f"The project {project} is not a folder.")
    if root == root.parent:
        raise MeaError("The project can't be the root folder. Change to the project's folder, or name it with -C.")
    return root


def project_state(root: str | Path) -> Path:
    name = re.sub(r"[^\w.-]+", "_", Path(root).name, flags=re.ASCII)[:40]
    return home() / "projects" / f"{name}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"


def make_project_state(root: str | Path) -> Path:
    """The state holds copies of the project's files, so it is private to the user."""
    state = project_state(root)
    try:
        state.parent.mkdir(0o700, parents=True, exist_ok=True)
        (state / "runs").mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            # A link is written all at once. The prefix keeps tools that walk the state from following it.
            (state / "project").symlink_to(f"{_PATH_MARK}{root}")
    except OSError as error:
        raise MeaError(f"Can't keep state in {home()}: {error.strerror}. Set MEA_HOME to a writable folder.") from None
    return state


def project_of(state: Path) -> Path:
    return Path(os.readlink(state / "project").removeprefix(_PATH_MARK))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, state: Path) -> "RunFolder":
        """Ids sort by time."""
        while True:
            seconds, micros = divmod(time.time_ns() // 1000, 1_000_000)
            path = state / "runs" / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{micros:05x}"
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return cls(path)

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def ledger(self) -> Path:
        return self.path / "ledger.db"

    @property
    def project_state(self) -> Path:
        return self.path.parent.parent

    @property
    def project(self) -> Path:
        return project_of(self.project_state)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Be the run's one driver. The kernel gives the run up if this process dies."""
        with (self.path / "driver").open("a") as lock:
            # A reader holds the lock for an instant, to see whether there is a driver.
            for _ in range(20):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
            else:
                raise MeaError(f"Run {self.id} is being driven by another process.")
            yield

    def has_driver(self) -> bool:
        return is_locked(self.path / "driver")


def is_locked(path: Path) -> bool:
    """Whether some process holds an exclusive lock on it."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def runs(root: Path | None = None) -> list[RunFolder]:
    """The runs of one project or of all, the latest first."""
    ledgers = project_state(root).glob("runs/*/ledger.db") if root else home().glob("projects/*/runs/*/ledger.db")
    return sorted((RunFolder(ledger.parent) for ledger in ledgers), key=lambda run: run.id, reverse=True)


def find_run(run_id: str | None, root: Path) -> RunFolder:
    """A run by its id or the end of its id, in any project; by default the latest of the project at `root`."""
    if run_id is None:
        if found := runs(root):
            return found[0]
        if above := next(filter(runs, root.parents), None):
            raise MeaError(f"There are no runs of {root}, but there are of {above}. Change to it, or name it with -C.")
        raise MeaError(f"There are no runs of {root} yet. Start one with `mea run PLAN`.")
    for scope in (root, None):
        found = [run for run in runs(scope) if run_id and run.id.endswith(run_id)]
        if len(found) == 1:
            return found[0]
        if found:
            raise MeaError(f"{len(found)} run ids end in {run_id!r}. Give more of the id; `mea list` shows them.")
    raise MeaError(f"There is no run {run_id!r}. `mea list` shows the runs.")
