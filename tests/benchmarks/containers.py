"""The job of edits.py in containers: mea's Docker sandbox beside a script with `docker run`."""

import atexit
import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import edits
from harness import Contender


def cases(settings, folder):
    image = settings.image
    if not image:
        image, os.environ["DOCKER_HOST"] = private_engine()
    return [case(size, image, settings, folder) for size in settings.files]


def private_engine():
    sys.path.append(str(Path(__file__).parents[1]))
    import engine

    if reason := engine.missing():
        sys.exit(f"Cannot start an engine: {reason}. Give --image to use your own.")
    atexit.register((stack := contextlib.ExitStack()).close)
    return engine.IMAGE, stack.enter_context(engine.started()).host


def case(size, image, settings, folder):
    plain = edits.case(size, settings.edits, settings.jobs, folder)
    ours, script = (contender.argv for contender in plain.contenders[:2])
    contenders = [
        Contender("mea run --sandbox docker", [*ours, "--sandbox", "docker", "--image", image]),
        Contender("script: worktree, docker run twice, git merge", [*script[:-1], "docker", image]),
    ]
    return dataclasses.replace(plain, name=f"Docker, {plain.name}", contenders=contenders)
