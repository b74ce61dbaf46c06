"""The stages of `python -m bench.gpu` run on a card, at toy sizes. Nothing here is timed."""

import pytest
import torch

from bench import timing
from bench.contest import COMPILED, ORIGINAL, peers_for
from bench.gpu.stages import STAGES
from bench.rows import read_rows, run_cases


# The steering stage is slow in the interpreter, and other tests steer on every card.
@pytest.mark.parametrize(
    "stage",
    [pytest.param(name, marks=[pytest.mark.every_card] * (name != "steering")) for name in STAGES if name != "machine"],
)
def test_a_stage_runs(stage, tmp_path, monkeypatch):
    def quick_peers(problem):
        return {name: peer for name, peer in peers_for(problem).items() if name not in (COMPILED, ORIGINAL)}

    monkeypatch.setattr(timing, "peaks", lambda device: timing.Peaks(1e15, 3e12))
    monkeypatch.setattr("bench.contest.peers_for", quick_peers)
    card = torch.device("cuda", 0)
    assert run_cases(stage, STAGES[stage](card, True), tmp_path / "rows.csv", card)
    rows = read_rows(tmp_path / "rows.csv")
    assert set(rows["device"]) == {torch.cuda.get_device_name()}
    assert stage != "steering" or "the same tokens" in set(rows["note"])
    assert not rows["error"].gt(0.05 if stage == "steering" else 2e-3).any()
