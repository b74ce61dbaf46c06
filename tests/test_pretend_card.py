"""The tests of `tests/gpu`, on pretend cards. Each takes a process, since a pretend card patches torch for good."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real card runs those tests itself")


@pytest.mark.parametrize("card", ["h100", pytest.param("a100", marks=pytest.mark.exhaustive), "t4"])
def test_gpu_tests_pass(card):
    # Most of what the tests check is the same on every card.
    chosen = [] if card == "h100" else ["-m", "every_card"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--slow",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/gpu",
        *chosen,
    ]
    variables = os.environ | {"LINGPROBE_PRETEND_CARD": card, "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
