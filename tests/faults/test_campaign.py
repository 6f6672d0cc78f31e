import runpy
from collections import Counter
from pathlib import Path

import pytest


@pytest.mark.needs("curl")
def test_a_short_campaign_loses_nothing():
    campaign = runpy.run_path(str(Path(__file__).with_name("campaign.py")))
    table, errors = campaign["run"](26, 1)
    assert all(row.get("faults") for row in table.values()), table
    assert campaign["is_clean"](sum(map(Counter, table.values()), Counter())), errors
