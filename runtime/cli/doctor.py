"""`mea doctor`: which sandboxes work on this machine, shown by running the conformance suite on each."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...sandbox import conformance
from ...sandbox.backends import open_bubblewrap, open_sandbox
from ...sandbox.bwrap import Bubblewrap
from ...sandbox.protocol import Place, Sandbox, SandboxError
from ..home import home
from . import output

_AT_ONCE = 4
_no_project = functools.partial(tempfile.TemporaryDirectory, prefix="mea-doctor-")


@dataclass
class Result:
    name: str
    verdict: str
    shows: str
    detail: str
    remedy: str | None


@dataclass
class Examination:
    sandbox: str
    error: str | None = None
    """Why it could not be opened, with the remedy."""
    features: list[str] = field(default_factory=list)
    probes: list[Result] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.probes if result.verdict == "fail"]


def doctor_here(sandbox: str, image: str | None, as_json: bool) -> int:
    choices = [sandbox] if sandbox != "auto" else ["docker"] if image else ["bwrap", "docker"]
    found = [examine(choice, image, home()) for choice in choices]
    working = [one.sandbox for one in found if not one.error]
    auto = _auto(image) if sandbox != "auto" else next(iter(working), None)
    healthy = bool(working) and not any(one.failures for one in found)
    if as_json:
        output.show_json(
            {"healthy": healthy, "auto": auto, "state": str(home()), "sandboxes": list(map(asdict, found))}
        )
    else:
        verdict = f"`--sandbox auto` chooses {auto}." if auto else "`--sandbox auto` finds no sandbox that works."
        output.show([*(row for one in found for row in rows(one)), [verdict]])
    return 0 if healthy else 1


def _auto(image: str | None) -> str | None:
    with contextlib.suppress(SandboxError), _no_project() as project:
        (sandbox := open_sandbox("auto", home(), project, image=image)).close()
        return sandbox.name
    return None


def examine(choice: str, image: str | None, state: Path) -> Examination:
    try:
        with _no_project() as project:
            (sandbox := open_sandbox(choice, state, project, image=image)).close()
    except SandboxError as error:
        return Examination(choice, str(error))

    def opener(state: Path, project: str) -> Sandbox:
        if isinstance(sandbox, Bubblewrap):
            # Each probe has a state folder of its own, for which a missing bubblewrap would be fetched anew.
            return open_bubblewrap(sandbox.program, Place(state, project), staged=sandbox.staged)
        return open_sandbox(choice, state, project, image=image)

    # In the state folder, since its file system decides what works.
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        findings = list(pool.map(lambda probe: conformance.examine(probe, opener, state), conformance.PROBES))
    results = [
        Result(
            one.probe.name,
            one.verdict,
            (one.probe.check.__doc__ or "").partition("\n")[0],
            one.detail,
            one.probe.remedy if one.verdict == "fail" else None,
        )
        for one in findings
    ]
    return Examination(choice, None, sorted(sandbox.features), results)


def rows(found: Examination) -> Iterator[output.Row]:
    title: tuple[str, output.Style] = (found.sandbox, "strong")
    if found.error:
        yield [title, ": ", ("not available", "warn")]
        yield from ([f"  {line}"] for line in found.error.splitlines())
        return
    passed = sum(result.verdict == "pass" for result in found.probes)
    yield [
        title,
        ": ",
        (f"{passed} of {passed + len(found.failures)} probes pass", "bad" if found.failures else "good"),
    ]
    yield ["  overlays  ", "yes" if "overlay" in found.features else "no; snapshots are copies"]
    yield ["  cgroups   ", "yes" if "cgroups" in found.features else "no; limits are enforced by polling"]
    for result in found.failures:
        yield ["  ", ("fail", "bad"), f"      {result.name}: {result.shows}"]
        yield ["            ", (result.detail[:400], "faint")]
        yield [f"            {result.remedy}"]
