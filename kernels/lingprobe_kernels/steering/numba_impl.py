"""The loss takes each row through all its passes while it is in the cache. The step stops at each sample's length."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu.loops import inner, launch, numeric, parallel, share_of
from lingprobe_kernels.cpu.simd import FLOAT, LANES, address, exp, load_up_to, maximum, splat, store
from lingprobe_kernels.steering import torch_impl
from lingprobe_kernels.steering.reference import LONGEST_STEP, MIN_NORM, Bags, StepRule

Array = numpy.ndarray


def steering_loss(logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float) -> tuple[Tensor, Tensor]:
    is_fp32 = logits.dtype == plain.dtype == torch.float32
    return torch_impl.steering_loss(
        logits, plain, bags, kl_scale, _over_the_vocabulary if is_fp32 else torch_impl.over_the_vocabulary
    )


def _over_the_vocabulary(log_p: Tensor, plain: Tensor, pull: Tensor, kl_scale: float) -> tuple[Tensor, Tensor]:
    gradient, divergence = log_p.contiguous(), log_p.new_empty(len(log_p), 1)
    launch(_run, *(own.detach().numpy() for own in (gradient, plain.contiguous(), pull, divergence)), float(kl_scale))
    return divergence, gradient


@parallel
def _run(workers: int, log_p: Array, plain: Array, pull: Array, divergence: Array, kl_scale: float) -> None:
    if workers == 1:
        _work(share_of(0, 1, len(log_p)), log_p, plain, pull, divergence, kl_scale)
    else:
        for worker in numba.prange(workers):
            _work(share_of(worker, workers, len(log_p)), log_p, plain, pull, divergence, kl_scale)


@inner
def _work(rows: range, log_p: Array, plain: Array, pull: Array, divergence: Array, kl_scale: float) -> None:
    p = numpy.zeros(log_p.shape[1] + LANES, numpy.float32)
    for row in rows:
        divergence[row, 0] = _row(log_p[row], plain[row], p, pull[row, 0], kl_scale)


@numeric
def _row(log_p: Array, plain: Array, p: Array, pull: float, kl_scale: float) -> float:
    """Turns `log_p` into the gradient, and returns the divergence."""
    for start in range(0, len(log_p), LANES):
        logs = load_up_to(address(log_p) + start * FLOAT, min(len(log_p) - start, LANES))
        store(address(p) + start * FLOAT, exp(maximum(splat(torch_impl.MIN_LOG_PROBABILITY), logs)))
    divergence = 0.0
    for token in range(len(log_p)):
        log_p[token] = (log_p[token] - plain[token]) * p[token]
        divergence += log_p[token]
    shared, weight = numpy.float32(pull - kl_scale * divergence), numpy.float32(kl_scale)
    for token in range(len(log_p)):
        log_p[token] = shared * p[token] + weight * log_p[token]
    return divergence


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    arrays = (tensor.numpy() for tensor in (cache, gradient, lengths, norms, rule.scales, rule.stepsizes))
    launch(_run_step, *arrays, float(rule.gamma), rule.recent, rule.decay, rule.running_max)


@parallel
def _run_step(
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
        present = _norm(gradient[layer], sample, scales[layer], slots, ramped) + MIN_NORM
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
