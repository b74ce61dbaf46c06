"""The KV step on a CPU: no work past each sample's length."""

import numba
import numpy
from torch import Tensor

from lingprobe_kernels.cpu.threads import launch
from lingprobe_kernels.kv_step.reference import LEAST_NORM, LONGEST_STEP, StepRule

Array = numpy.ndarray


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    arrays = (tensor.numpy() for tensor in (cache, gradient, lengths, norms, rule.scales, rule.stepsizes))
    launch(_run, *arrays, float(rule.gamma), rule.recent, rule.decay, rule.running_max)


@numba.njit(parallel=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _run(
    workers: int,
    cache: Array,
    gradient: Array,
    lengths: Array,
    norms: Array,
    scales: Array,
    stepsizes: Array,
    gamma: float,
    recent: bool,
    decay: bool,
    running_max: bool,
) -> None:
    layers, _, samples, heads, size, width = gradient.shape
    for worker in numba.prange(workers):
        for task in range(numba.int64(worker), layers * samples, workers):
            layer, sample = task // samples, task % samples
            length = lengths[sample]
            start, ramped = max(length - size, 0) if recent else 0, decay and length > size
            squares = 0.0
            for half, head, slot in numpy.ndindex(2, heads, min(size, length)):
                weight = scales[layer, half, head] * ((slot + 1) / size if ramped else 1.0)
                for d in range(width):
                    squares += (weight * gradient[layer, half, sample, head, slot, d]) ** 2
            norm = max(squares**0.5 + LEAST_NORM, norms[layer, sample] if running_max else 0.0)
            norms[layer, sample] = norm
            factor = min(stepsizes[sample] / norm**gamma, LONGEST_STEP / norm)
            own, pull = cache[layer, :, sample], gradient[layer, :, sample]
            for half, head, slot in numpy.ndindex(2, heads, min(size, length) if factor else 0):
                step = numpy.float32(factor * scales[layer, half, head] ** 2 * ((slot + 1) / size if ramped else 1.0))
                for d in range(width):
                    own[half, head, start + slot, d] -= step * pull[half, head, slot, d]
