"""Compile the real Triton launches for a GPU that is not there, and print what they need as JSON.

Run in a process without TRITON_INTERPRET: `python tests/compile_launches.py 90`.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

ROWS, CELLS = 200_003, 1024


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target

    def get_current_stream(self, device):
        return 0


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches():
    from lingprobe_kernels.moments.kernel import moments
    from lingprobe_kernels.ridge.kernel import ridge_solve
    from lingprobe_kernels.softmax_xent.kernel import softmax_xent

    indices = meta(ROWS, dtype=torch.long)
    for width, dtype in [(64, torch.float32), (80, torch.float16), (128, torch.bfloat16), (4096, torch.bfloat16)]:
        arguments = meta(ROWS, CELLS, width, dtype=dtype), indices, meta(CELLS, width), meta(ROWS, 2)
        yield f"moments {width} {dtype}", moments, arguments
    for width in (64, 80, 128):
        shapes = (CELLS, width, width), (CELLS, width, 2), (CELLS, 15)
        yield f"ridge {width}", ridge_solve, [meta(*shape, dtype=torch.float64) for shape in shapes]
    half = [(64, 2), (64, 17), (64, 60), (80, 17), (96, 60), (128, 17), (128, 60), (256, 17), (4096, 60), (768, 1000)]
    cases = [(*shape, torch.float16) for shape in half] + [(64, 17, torch.float32), (768, 60, torch.float32)]
    for width, classes, dtype in cases:
        features, weights = meta(CELLS, ROWS, width, dtype=dtype), meta(2, classes, width + 1)
        yield f"softmax {width}x{classes} {dtype}", softmax_xent, (features, indices, weights, indices[:2])


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled, run = [], JITFunction.run
    JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    for case, launcher, arguments in launches():
        compiled.clear()
        launcher(*arguments)
        for kernel in dict.fromkeys(compiled):
            print(json.dumps({"case": case} | resources(kernel)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
