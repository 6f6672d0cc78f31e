"""Times whole mea commands beside other ways of doing the same job, and prints a Markdown table.

A scenario is a function from the settings and a folder for its inputs to a list of cases.
"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

import containers
import edits
from harness import Scenario, measure, table

from mea.sandbox.files import remove

SCENARIOS: dict[str, Scenario] = {"edits": edits.cases, "docker": containers.cases}


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--scenario", nargs="+", choices=SCENARIOS, default=[name for name in SCENARIOS if name != "docker"]
    )
    parser.add_argument("--files", nargs="+", type=positive, default=[100, 20_000], help="sizes of the project")
    parser.add_argument("--edits", type=positive, default=100)
    parser.add_argument("--jobs", "-j", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--image", help="for the docker scenario; by default it starts an engine of its own")
    parser.add_argument("--dir", help="where to work; its file system decides whether mea can use overlays")
    settings = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="mea-benchmark-", dir=settings.dir)).resolve()
    try:
        cases = [case for name in settings.scenario for case in SCENARIOS[name](settings, folder)]
        results = {case.name: measure(case, settings.rounds, folder) for case in cases}
    finally:
        remove(folder)
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.release()}, Python {platform.python_version()}"
    print(f"{table(results)}\n\nRounds: {settings.rounds}. Jobs at once: {settings.jobs}. {machine}.")


if __name__ == "__main__":
    main()
