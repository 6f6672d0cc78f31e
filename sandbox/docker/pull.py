"""Gets the images that launches name."""

import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from docker import APIClient
from docker.errors import ImageNotFound

from ..protocol import SandboxError, Stop
from .engine import StalledError, translated


def find(api: APIClient, name: str) -> dict[str, Any] | None:
    if not name or not name.isascii() or not name.isprintable() or " " in name or ".." in name or name[0] in "/-":
        raise SandboxError(f"{name!r} is not the name of an image. One looks like python:3.13.")
    with translated(f"look up the image {name}"):
        try:
            return api.inspect_image(name)
        except ImageNotFound:
            return None


def obtain(api: APIClient, name: str, stop: Stop | None = None) -> dict[str, Any] | None:
    """An image's description, after a pull if it is missing. None if the pull was cancelled."""
    if found := find(api, name):
        return found
    # Anyone could publish an image under the names that mea gives to its own.
    if name.startswith("mea-") and "/" not in name:
        kind = name.removeprefix("mea-").partition(":")[0]
        raise SandboxError(f"The Docker daemon has no image {name}. Build it with `mea image build {kind}`.")
    say(f"pulling the image {name}")
    try:
        with translated(f"pull the image {name}"):
            if not _follow(name, api.pull(name, stream=True, decode=True), stop):
                return None
            found = api.inspect_image(name)
    except StalledError:
        raise
    except SandboxError as error:
        raise SandboxError(f"{error}\nCheck its name, sign in with `docker login`, or build it first.") from error
    say(f"pulled {name}")
    return found


def _follow(name: str, events: Iterable[Mapping[str, Any]], stop: Stop | None) -> bool:
    layers: dict[str, tuple[int, int]] = {}
    said = 0.0
    for event in events:
        if stop and stop.is_set:
            return False
        if "error" in event:
            raise SandboxError(f"Docker could not pull the image {name}: {event['error']}")
        detail = event.get("progressDetail") or {}
        if event.get("status") == "Downloading" and detail.get("total"):
            layers[event["id"]] = (detail.get("current", 0), detail["total"])
            if time.monotonic() - said > 2:
                done, total = (sum(column) / 1e6 for column in zip(*layers.values(), strict=True))
                say(f"pulling {name}: {done:.1f} of {total:.1f} MB")
                said = time.monotonic()
    return True


def say(text: str) -> None:
    print(f"mea: {text}", file=sys.stderr, flush=True)
