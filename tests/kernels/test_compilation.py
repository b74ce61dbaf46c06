"""The real Triton launches compile for A100 and H100 cards, within their budgets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # a consumer card's; sm_80 has 163 KB and sm_90 227 KB
MULTIPROCESSORS = 132
WIDE_SHARE = 0.2  # indices, labels and weights read once make up the rest


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.exhaustive), 90])
def test_launches_compile_within_budget(capability):
    script = Path(__file__).parents[1] / "compile_launches.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(script.parents[1] / "kernels"), *filter(None, sys.path)])
    command = [sys.executable, script, str(capability)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    probing = {"_moments", "_ridge_solve", "_one_pass", "_logits", "_gradient"}
    probing |= {"_sums", "_standardise", "_project"}
    latency_bound = {"_record", "_propose", "_add_norm", "_add_norm_gradient", "_rotate"}
    steering = {"_attention", "_query_gradient", "_cache_gradient", "_kv_step", "_steering_loss"}
    assert {kernel["kernel"] for kernel in kernels} >= probing | latency_bound | steering
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY, kernel
        assert kernel["spilled"] == 0, kernel
        if kernel["case"].startswith(("moments", "softmax")):
            needs_wgmma = capability == 90 and "float32" not in kernel["case"]
            assert kernel["tensor_cores"] in (["wgmma"] if needs_wgmma else ["wgmma", "mma"]), kernel
        if kernel["kernel"] in probing:
            assert kernel["programs"] >= MULTIPROCESSORS, kernel
        # These read a single number for each entry, or rows that are not aligned, as are those of an odd vocabulary.
        if (
            kernel["kernel"] not in ("_cache_gradient", "_record", "_propose", "_rotate")
            and kernel["case"] != "loss 50257"
        ):
            assert kernel["wide_share"] >= WIDE_SHARE, kernel
