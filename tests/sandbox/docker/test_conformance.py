import functools

import pytest

from mea.sandbox.backends import open_sandbox
from mea.sandbox.conformance import PROBES, examine


@pytest.mark.parametrize("probe", [probe for probe in PROBES if probe.needs != "overlay"], ids=lambda probe: probe.name)
def test_with_the_hosts_toolchain(probe, engine, tmp_path):
    found = examine(probe, functools.partial(open_sandbox, "docker"), tmp_path)
    assert found.verdict == "pass", found.detail
