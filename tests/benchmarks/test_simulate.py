import runpy
from pathlib import Path


def test_the_scheduler_keeps_simulated_workers_busy(tmp_path):
    simulate = runpy.run_path(str(Path(__file__).with_name("simulate.py")))["simulate"]
    figures, state = simulate(tmp_path, contracts=1000, workers=20, guard=10)
    assert state.status == "completed" and figures["use"] > 0.9
