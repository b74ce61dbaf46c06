"""Compile the real Triton launches for a GPU that is not there, and print what they need as JSON.

Run in a process without TRITON_INTERPRET: `python tests/compile_launches.py 90`.
"""

import functools
import json
import math
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

SIZES = (200_003, 1024), (2609, 12)  # rows and cells
HALF = [(64, 2), (64, 17), (64, 60), (80, 17), (96, 60), (128, 17), (128, 60), (256, 17), (4096, 60), (768, 1000)]
SOFTMAX_SHAPES = [(*shape, torch.float16) for shape in HALF] + [(64, 17, torch.float32), (768, 60, torch.float32)]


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
    from lingprobe_kernels.backends import _assembled
    from lingprobe_kernels.design.reference import Design
    from lingprobe_kernels.lbfgs.reference import LbfgsState

    ops = _assembled("triton")
    for rows, cells in SIZES:
        indices = meta(rows, dtype=torch.long)
        for width, dtype in [(64, torch.float32), (80, torch.float16), (128, torch.bfloat16), (4096, torch.bfloat16)]:
            arguments = meta(rows, cells, width, dtype=dtype), indices, meta(cells, width), meta(rows, 2)
            yield f"moments {width} {dtype} {cells}", ops.moments, arguments
            if width in (80, 128):
                continue
            yield f"variances {width} {cells}", ops.variances, arguments[:3]
            design = Design(meta(cells, rows, width, dtype=torch.float16))
            yield f"standardise {width} {cells}", ops.standardise, (*arguments[:3], arguments[2], design)
            yield f"project {width} {cells}", ops.project, (*arguments[:3], meta(cells, 17, width))
        for width in (64, 80, 128):
            shapes = (cells, width, width), (cells, width, 2), (cells, 15)
            yield f"ridge {width} {cells}", ops.ridge_solve, [meta(*shape, dtype=torch.float64) for shape in shapes]
        for width, classes, dtype in SOFTMAX_SHAPES:
            design, weights = Design(meta(cells, rows, width, dtype=dtype)), meta(cells, classes, width + 1)
            case, arguments = f"{width}x{classes} {dtype} {cells}", (design, indices, weights, indices[:cells])
            yield f"softmax {case}", ops.softmax_xent, arguments
            if classes == 60 and width in (128, 4096):
                yield f"softmax, weighted {case}", ops.softmax_xent, (*arguments, meta(rows))
            if dtype == torch.float32:
                yield f"softmax, doubt {case}", ops.doubt_moments, (design, meta(cells, rows), *arguments[2:])
            state = LbfgsState.starting_at(weights, indices[:cells], meta(cells), indices[:cells])
            yield f"record {case}", ops.lbfgs_record, (state, state.value, weights)
            yield f"propose {case}", ops.lbfgs_propose, (state, 1e-4, 100)
    yield from steering_launches(ops)


def steering_launches(ops):
    from lingprobe_kernels.blocks.reference import Norm
    from lingprobe_kernels.cache_attention.reference import Scoring
    from lingprobe_kernels.steering.reference import Bags, StepRule

    for width, dtype, centred in [(1024, torch.float32, True), (5120, torch.bfloat16, False)]:
        x, angles = meta(10, width, dtype=dtype), meta(10, 32, dtype=dtype)
        norm, heads = Norm(x[0], x[0] if centred else None, 1e-5, centred, 0.0), x.view(10, -1, 64)
        yield f"norm {width}", ops.add_norm, (x, x, norm)
        yield f"norm, backward {width}", ops.add_norm_backward, (x, x, x, norm)
        yield f"rotate {width}", ops.rotate, (heads, heads[:, :4], angles, angles, False)
    lengths = meta(10, dtype=torch.long)
    for width, group, scoring in [
        (64, 1, Scoring(0.125)),
        (80, 1, Scoring(0.1)),
        (128, 4, Scoring(0.1, 4096)),
        (256, 2, Scoring(0.1, 512, 50.0)),
    ]:
        query, new, extras = meta(10, 8 * group, width), meta(10, 8, width), group > 1
        cache, window = meta(24, 2, 10, 8, 55, width), meta(24, 2, 10, 8, 5, width)
        yield f"attention {width}", ops.cache_attention, (query, new, new, cache[0], lengths, scoring)
        yield (
            f"backward {width}",
            ops.cache_attention_backward,
            (query, query, cache[0], lengths, scoring, window[0], extras),
        )
        rule = StepRule(meta(24, 2, 8), meta(10), 1.5, extras, extras, not extras)
        yield f"step {width}", ops.kv_step, (cache, window, lengths, meta(24, 10), rule)
    for vocabulary in 50_257, 151_936:
        bags = Bags(meta(2, 149, dtype=torch.long), meta(10, 2, 149), meta(10, 2), True)
        yield f"loss {vocabulary}", ops.steering_loss, (meta(10, vocabulary), meta(10, vocabulary), bags, 0.01)


def wide_share(ptx):
    """Of the bytes that the code's loads from global memory ask for, the share that comes 16 at a time."""
    loads = re.findall(r"ld\.global[.\w:]*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in loads]
    sizes += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\],.*?\],\s*(\w+)", ptx)]
    return round(sum(size for size in sizes if size >= 16) / sum(sizes), 2)


@functools.cache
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
        "tensor_cores": next((kind for kind in ("wgmma", "mma") if f"{kind}." in kernel.asm["ptx"]), None),
        "wide_share": wide_share(kernel.asm["ptx"]),
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    programs, run = {}, JITFunction.run

    def compile_only(*args, grid, **kwargs):
        programs.setdefault(run(*args, grid=grid, **kwargs | {"warmup": True}), math.prod(grid))

    JITFunction.run = compile_only
    for case, launcher, arguments in launches():
        programs.clear()
        launcher(*arguments)
        for kernel, count in programs.items():
            print(json.dumps({"case": case, "programs": count} | resources(kernel)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
