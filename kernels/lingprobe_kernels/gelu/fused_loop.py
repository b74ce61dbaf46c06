"""torch spends longer on one tanh than this does on both results: GELU is x times a sigmoid."""

import math

import numba
import torch
from torch import Tensor

from lingprobe_kernels.cpu.compiling import inner, parallel
from lingprobe_kernels.cpu.simd import FLOAT, LANES, exp, load_up_to, maximum, splat, store
from lingprobe_kernels.cpu.threads import launch, share_of
from lingprobe_kernels.gelu import reference

_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 8.0  # beyond this the sigmoid is 1, or too small to matter


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.dtype != torch.float32:
        return reference.gelu(x)
    dense, count = x.contiguous(), x.numel()
    values, slopes = (x.new_empty(count + LANES) for _ in range(2))
    launch(_run, dense.data_ptr(), values.data_ptr(), slopes.data_ptr(), count)
    return values[:count].view(x.shape), slopes[:count].view(x.shape)


@parallel
def _run(workers: int, inputs: int, values: int, slopes: int, count: int) -> None:
    vectors = -(-count // LANES)
    if workers == 1:
        _work(share_of(0, 1, vectors), inputs, values, slopes, count)
    else:
        for worker in numba.prange(workers):
            _work(share_of(worker, workers, vectors), inputs, values, slopes, count)


@inner
def _work(vectors: range, inputs: int, values: int, slopes: int, count: int) -> None:
    for vector in vectors:
        start, one, zero, limit = vector * LANES, splat(1.0), splat(0.0), splat(-_SATURATED)
        x = load_up_to(inputs + start * FLOAT, min(count - start, LANES))
        negated = maximum(zero - maximum(x, limit), limit)
        square = negated * negated
        odds = exp(negated * (splat(_LINEAR) + splat(_CUBIC) * square))
        share = one / (one + odds)
        store(values + start * FLOAT, x * share)
        steepness = negated * (splat(_LINEAR) + splat(3 * _CUBIC) * square)
        store(slopes + start * FLOAT, share * (one - steepness * odds * share))
