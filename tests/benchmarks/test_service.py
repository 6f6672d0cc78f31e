from benchmarks.service import kill


def test_no_run_is_lost_or_run_twice_when_the_service_is_killed(tmp_path):
    assert "each ran once" in kill(tmp_path, runs=9, streams=18)
