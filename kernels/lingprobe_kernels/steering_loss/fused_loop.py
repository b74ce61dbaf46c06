"""The steering loss on a CPU: each row goes through all its passes while it is in the cache."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu.compiling import inner, numeric, parallel
from lingprobe_kernels.cpu.simd import FLOAT, LANES, address, exp, load_up_to, maximum, splat, store
from lingprobe_kernels.cpu.threads import launch, share_of
from lingprobe_kernels.steering_loss import tuned
from lingprobe_kernels.steering_loss.reference import Bags

Array = numpy.ndarray


def steering_loss(logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float) -> tuple[Tensor, Tensor]:
    is_fp32 = logits.dtype == plain.dtype == torch.float32
    return tuned.steering_loss(
        logits, plain, bags, kl_scale, _over_the_vocabulary if is_fp32 else tuned.over_the_vocabulary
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
        store(address(p) + start * FLOAT, exp(maximum(splat(tuned.LOWEST_LOG_PROBABILITY), logs)))
    divergence = 0.0
    for token in range(len(log_p)):
        log_p[token] = (log_p[token] - plain[token]) * p[token]
        divergence += log_p[token]
    shared, weight = numpy.float32(pull - kl_scale * divergence), numpy.float32(kl_scale)
    for token in range(len(log_p)):
        log_p[token] = shared * p[token] + weight * log_p[token]
    return divergence
