import math

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.kv_step.reference import LEAST_NORM, LONGEST_STEP, StepRule
from lingprobe_kernels.launching import on_device_of

_LEAST_NORM, _LOG_LONGEST_STEP = tl.constexpr(LEAST_NORM), tl.constexpr(math.log(LONGEST_STEP))


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    layers, _, samples, heads, size, width = gradient.shape
    with on_device_of(cache):
        _kv_step[samples, layers](
            cache,
            *cache.stride()[:4],
            gradient=gradient,
            lengths=lengths,
            norms=norms,
            size=size,
            scales=rule.scales,
            stepsizes=rule.stepsizes,
            gamma=float(rule.gamma),
            RECENT=rule.recent,
            DECAY=rule.decay,
            RUNNING_MAX=rule.running_max,
            HEADS=heads,
            WIDTH=width,
            BLOCK=2048,
            num_warps=8,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["size"])
def _kv_step(
    cache: tl.tensor,
    layer_stride: tl.tensor,
    half_stride: tl.tensor,
    sample_stride: tl.tensor,
    head_stride: tl.tensor,
    gradient: tl.tensor,
    lengths: tl.tensor,
    norms: tl.tensor,
    size: tl.tensor,
    scales: tl.tensor,
    stepsizes: tl.tensor,
    gamma: tl.tensor,
    RECENT: tl.constexpr,
    DECAY: tl.constexpr,
    RUNNING_MAX: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One layer of one sample: a pass for the norm of its keys and values together, and one for the update."""
    sample, layer, samples = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    length = tl.load(lengths + sample).to(tl.int32)
    per_head = tl.minimum(length, size) * WIDTH
    gradient += (2 * layer * samples + sample) * HEADS * size * WIDTH
    gradient_half = samples.to(tl.int64) * HEADS * size * WIDTH
    cache += layer * layer_stride + sample * sample_stride + (tl.maximum(length - size, 0) * WIDTH if RECENT else 0)
    norms += layer * samples + sample
    scales += 2 * layer * HEADS

    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, HEADS * per_head, BLOCK):
        i = start + tl.arange(0, BLOCK)
        keys, values = _masked(gradient, gradient_half, i, per_head, length, size, DECAY, HEADS, WIDTH)
        keys, values = keys * _scale(scales, i, per_head, HEADS), values * _scale(scales + HEADS, i, per_head, HEADS)
        squares += keys * keys + values * values
    norm = tl.sqrt(tl.sum(squares)) + _LEAST_NORM
    if RUNNING_MAX:
        norm = tl.maximum(norm, tl.load(norms))
    tl.debug_barrier()  # every thread has read the old norm
    tl.store(norms, norm)
    stepsize = tl.load(stepsizes + sample)
    log_factor = tl.log(tl.where(stepsize > 0, stepsize, 1.0)) - gamma * tl.log(norm)
    factor = tl.where(stepsize > 0, tl.exp(tl.minimum(log_factor, _LOG_LONGEST_STEP - tl.log(norm))), 0.0)

    for start in range(0, HEADS * per_head, BLOCK):
        i = start + tl.arange(0, BLOCK)
        keys, values = _masked(gradient, gradient_half, i, per_head, length, size, DECAY, HEADS, WIDTH)
        key_scale, value_scale = _scale(scales, i, per_head, HEADS), _scale(scales + HEADS, i, per_head, HEADS)
        keys, values = keys * key_scale * key_scale, values * value_scale * value_scale
        targets, inside = cache + (i // per_head).to(tl.int64) * head_stride + i % per_head, i < HEADS * per_head
        tl.store(targets, tl.load(targets, inside) - factor * keys, inside)
        tl.store(targets + half_stride, tl.load(targets + half_stride, inside) - factor * values, inside)


@triton.jit
def _scale(scales: tl.tensor, i: tl.tensor, per_head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    return tl.load(scales + i // per_head, i < HEADS * per_head, 0.0)


@triton.jit
def _masked(
    gradient: tl.tensor,
    gradient_half: tl.tensor,
    i: tl.tensor,
    per_head: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    DECAY: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The key and value gradients at flat indices `i` into [heads, filled slots, width]."""
    sources, inside = gradient + i // per_head * size * WIDTH + i % per_head, i < HEADS * per_head
    mask = tl.where(length > size, (i % per_head // WIDTH + 1) / size, 1.0) if DECAY else 1.0
    return tl.load(sources, inside, 0.0) * mask, tl.load(sources + gradient_half, inside, 0.0) * mask
