"""The steering loss on a CPU: each row goes through all its passes while it is in the cache."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu.simd import FLOAT, LANES, address, exp, load, store
from lingprobe_kernels.cpu.threads import launch, numeric, share_of
from lingprobe_kernels.steering_loss import tuned
from lingprobe_kernels.steering_loss.reference import Bags

Array = numpy.ndarray

_LOWEST = numpy.float32(tuned.LOWEST_LOG_PROBABILITY)


def steering_loss(logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float) -> tuple[Tensor, Tensor]:
    if logits.dtype == plain.dtype == torch.float32:
        return tuned.steering_loss(logits, plain, bags, kl_scale, _dense)
    return tuned.steering_loss(logits, plain, bags, kl_scale)


def _dense(logits: Tensor, plain: Tensor, kl_scale: float) -> tuned.Dense:
    (rows, vocabulary), tops = logits.shape, logits.amax(1, keepdim=True)
    shifted, p = (logits - tops).contiguous(), logits.new_empty(rows, vocabulary + LANES)
    sums = logits.new_empty(2, rows, 1)
    launch(_run, *(tensor.detach().numpy() for tensor in (shifted, plain.contiguous(), p, sums)), float(kl_scale))
    return tuned.Dense(tops, sums[0], sums[1], p[:, :vocabulary], shifted)


@numba.njit(parallel=True, cache=True)
def _run(workers: int, shifted: Array, plain: Array, p: Array, sums: Array, kl_scale: float) -> None:
    for worker in numba.prange(workers):
        for row in share_of(worker, workers, len(p)):
            sums[0, row, 0], sums[1, row, 0] = _row(shifted[row], plain[row], p[row], kl_scale)


@numeric
def _row(shifted: Array, plain: Array, p: Array, kl_scale: float) -> tuple[float, float]:
    """Fills `p`, and turns the shifted logits into the gradient. Returns their log-sum-exp, and the divergence."""
    count = len(shifted)
    for token in range(count):
        p[token] = max(shifted[token], _LOWEST)
    p[count:] = 0
    for start in range(0, count, LANES):
        store(address(p) + start * FLOAT, exp(load(address(p) + start * FLOAT)))
    total = weighted = 0.0
    for token in range(count):
        shifted[token] -= plain[token]
        total += p[token]
        weighted += numpy.float64(p[token]) * shifted[token]
    mean, scale, weight = numpy.float32(weighted / total), numpy.float32(1 / total), numpy.float32(kl_scale)
    for token in range(count):
        p[token] *= scale
        shifted[token] = weight * p[token] * (shifted[token] - mean)
    return numpy.log(total), weighted / total - numpy.log(total)
