"""What only a fresh process can show of the Numba loop."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("numba")

ROOT = Path(__file__).parents[2]
CHECK = """
import torch
from lingprobe_kernels import operations
from lingprobe_kernels.cpu import simd
from lingprobe_kernels.design.reference import Design
torch.manual_seed(0)
torch.set_num_threads({threads})
cpu = torch.device("cpu")
design, ones = Design.empty(2, 1001, 83, torch.int16, cpu), torch.ones(2, 83)
operations("numba", cpu).standardise(torch.randn(1001, 2, 83), torch.arange(1001), ones - 1, ones, design)
arguments = design, torch.randint(6, (1001,)), torch.randn(2, 6, 84) / 9, torch.arange(2)
ours, truth = (operations(name, cpu).softmax_xent(*arguments) for name in ("numba", "reference"))
torch.testing.assert_close(ours, truth, rtol=0, atol=design.rounding / 2)
arguments = torch.randn(9001, 3, 83), torch.randperm(9001), torch.randn(3, 83), torch.randn(9001, 2)
ours, truth = (operations(name, cpu).moments(*arguments) for name in ("numba", "reference"))
torch.testing.assert_close(ours, truth, rtol=1e-5, atol=1e-3)
weight, rows = torch.randn(70, 131).bfloat16(), torch.randn(7, 131).bfloat16().float()
ours = operations("numba", cpu).frozen_product(weight, None)(rows)
torch.testing.assert_close(ours, rows @ weight.float().T, rtol=0, atol=1e-4)
print(torch.get_num_threads(), simd.LANES)
"""


def run(threads, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "kernels")} | variables
    command = [sys.executable, "-c", CHECK.format(threads=threads)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


@pytest.mark.parametrize("threads", [1, 3])
def test_torchs_thread_count_is_kept(threads):
    assert run(threads)[0] == str(threads)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_narrow_vectors(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(2, **avx2)[1] == "16"


FOR_ARM = """
import re, sys
import llvmlite.binding as llvm
import pytest
from numba.core.registry import CPUDispatcher

assert pytest.main(["-q", "-k", "numba and not numba_process or with_the_rows", "tests/kernels"]) == 0
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
for name, module in list(sys.modules.items()):
    for loop in vars(module).values() if name.endswith(".numba_impl") else ():
        if isinstance(loop, CPUDispatcher) and loop.targetoptions.get("parallel"):
            for code in loop.inspect_llvm().values():
                code = code.replace("llvm.x86.atomic.sub.cc", "decrement")  # x86's back end made it of a plain atomic
                assert "llvm.x86" not in code
                assert machine.emit_object(llvm.parse_assembly(re.sub(r"(?m)^target .*", "", code)))
                print("compiled", name)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_the_loops_compile_for_arm(tmp_path):
    """They run with no extension of this processor's, and their code then goes through LLVM's back end for ARM."""
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "-avx", "NUMBA_CACHE_DIR": str(tmp_path)}
    environment = os.environ | {"PYTEST_ADDOPTS": ""} | plain
    done = subprocess.run([sys.executable, "-c", FOR_ARM], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    compiled = {line.split(".")[1] for line in done.stdout.splitlines() if line.startswith("compiled")}
    assert compiled == {path.parent.name for path in ROOT.glob("kernels/*/*/numba_impl.py")}
