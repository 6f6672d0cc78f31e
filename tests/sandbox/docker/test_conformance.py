import functools

import pytest

from mea.sandbox.backends import open_sandbox
from mea.sandbox.conformance import PROBES, examine

# What these show, `leftovers`, the canaries and `floods_fail_alone` show too.
REPEATS = {"private_folders", "threads", "process_limit"}
CASES = [
    pytest.param(probe, id=probe.name, marks=[pytest.mark.registry] * (probe.name in REPEATS))
    for probe in PROBES
    if probe.needs != "overlay"
]


@pytest.mark.parametrize("probe", CASES)
def test_with_the_hosts_toolchain(probe, engine, tmp_path):
    found = examine(probe, functools.partial(open_sandbox, "docker"), tmp_path)
    assert found.verdict == "pass", found.detail
