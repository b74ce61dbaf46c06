"""The KV step on a CPU: no work past each sample's length."""

import numba
import numpy
from torch import Tensor

from lingprobe_kernels.cpu.compiling import numeric, parallel
from lingprobe_kernels.cpu.threads import launch, share_of
from lingprobe_kernels.kv_step.reference import LEAST_NORM, LONGEST_STEP, StepRule

Array = numpy.ndarray


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    arrays = (tensor.numpy() for tensor in (cache, gradient, lengths, norms, rule.scales, rule.stepsizes))
    launch(_run, *arrays, float(rule.gamma), rule.recent, rule.decay, rule.running_max)


@parallel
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
    if workers == 1:
        tasks, rule = share_of(0, 1, norms.size), (gamma, recent, decay, running_max)
        _step(tasks, cache, gradient, lengths, norms, scales, stepsizes, rule)
    else:
        for worker in numba.prange(workers):
            tasks, rule = share_of(worker, workers, norms.size), (gamma, recent, decay, running_max)
            _step(tasks, cache, gradient, lengths, norms, scales, stepsizes, rule)


@numeric
def _step(
    tasks: range,
    cache: Array,
    gradient: Array,
    lengths: Array,
    norms: Array,
    scales: Array,
    stepsizes: Array,
    rule: tuple[float, bool, bool, bool],
) -> None:
    (gamma, recent, decay, running_max), size = rule, gradient.shape[4]
    for task in tasks:
        layer, sample = divmod(task, len(lengths))
        length = lengths[sample]
        start, slots, ramped = max(length - size, 0) * recent, min(size, length), decay & (length > size)
        present = _norm(gradient[layer], sample, scales[layer], slots, ramped) + LEAST_NORM
        norm = norms[layer, sample] = max(present, norms[layer, sample] * running_max)
        if stepsizes[sample] > 0:
            factor = min(stepsizes[sample] / norm**gamma, LONGEST_STEP / norm)
            _descend(cache[layer], gradient[layer], sample, scales[layer], start, slots, ramped, factor)


@numeric
def _norm(gradient: Array, sample: int, scales: Array, slots: int, ramped: bool) -> float:
    squares = 0.0
    for half in range(2):
        for head in range(scales.shape[1]):
            for slot in range(slots):
                own, pull = 0.0, gradient[half, sample, head, slot]
                for d in range(len(pull)):
                    own += numpy.float64(pull[d]) * pull[d]
                squares += own * (scales[half, head] * ((slot + 1) / slots if ramped else 1.0)) ** 2
    return float(squares**0.5)


@numeric
def _descend(
    cache: Array, gradient: Array, sample: int, scales: Array, start: int, slots: int, ramped: bool, factor: float
) -> None:
    for half in range(2):
        for head in range(scales.shape[1]):
            for slot in range(slots):
                step = numpy.float32(factor * scales[half, head] ** 2 * ((slot + 1) / slots if ramped else 1.0))
                entry, pull = cache[half, sample, head, start + slot], gradient[half, sample, head, slot]
                for d in range(len(pull)):
                    entry[d] -= step * pull[d]
