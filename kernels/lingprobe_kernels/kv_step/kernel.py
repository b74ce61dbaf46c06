import math

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.kv_step.reference import LEAST_NORM, LONGEST_STEP, StepRule
from lingprobe_kernels.launching import on_device_of

_LEAST_NORM, _LOG_LONGEST_STEP = tl.constexpr(LEAST_NORM), tl.constexpr(math.log(LONGEST_STEP))


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    layers, _, samples, heads, size, width = gradient.shape
    block_width = triton.next_power_of_2(width)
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
            BLOCK_ENTRIES=max(2048 // block_width, 1),
            BLOCK_WIDTH=block_width,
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
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """One layer of one sample: a pass for the norm of its keys and values together, and one for the update."""
    sample, layer, samples = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    length = tl.load(lengths + sample).to(tl.int32)
    filled, d = tl.minimum(length, size), tl.arange(0, BLOCK_WIDTH)[None, :]
    gradient += (2 * layer * samples + sample) * HEADS * size * WIDTH
    of_values = gradient + samples.to(tl.int64) * HEADS * size * WIDTH
    cache += layer * layer_stride + sample * sample_stride + (tl.maximum(length - size, 0) * WIDTH if RECENT else 0)
    norms += layer * samples + sample
    scales += 2 * layer * HEADS

    squares = tl.zeros((BLOCK_ENTRIES, BLOCK_WIDTH), tl.float32)
    for start in range(0, HEADS * filled, BLOCK_ENTRIES):
        entry = start + tl.arange(0, BLOCK_ENTRIES)[:, None]
        keys = _scaled(gradient, scales, entry, d, filled, length, size, DECAY, HEADS, WIDTH)[0]
        values = _scaled(of_values, scales + HEADS, entry, d, filled, length, size, DECAY, HEADS, WIDTH)[0]
        squares += keys * keys + values * values
    norm = tl.sqrt(tl.sum(squares)) + _LEAST_NORM
    if RUNNING_MAX:
        norm = tl.maximum(norm, tl.load(norms))
    tl.debug_barrier()  # every thread has read the old norm
    tl.store(norms, norm)
    stepsize = tl.load(stepsizes + sample)
    log_factor = tl.log(tl.where(stepsize > 0, stepsize, 1.0)) - gamma * tl.log(norm)
    factor = tl.where(stepsize > 0, tl.exp(tl.minimum(log_factor, _LOG_LONGEST_STEP - tl.log(norm))), 0.0)

    for start in range(0, HEADS * filled, BLOCK_ENTRIES):
        entry = start + tl.arange(0, BLOCK_ENTRIES)[:, None]
        keys, key_scale = _scaled(gradient, scales, entry, d, filled, length, size, DECAY, HEADS, WIDTH)
        values, value_scale = _scaled(of_values, scales + HEADS, entry, d, filled, length, size, DECAY, HEADS, WIDTH)
        targets = cache + (entry // filled).to(tl.int64) * head_stride + entry % filled * WIDTH + d
        inside = (entry < HEADS * filled) & (d < WIDTH)
        tl.store(targets, tl.load(targets, inside) - factor * (keys * key_scale), inside)
        targets += half_stride
        tl.store(targets, tl.load(targets, inside) - factor * (values * value_scale), inside)


@triton.jit
def _scaled(
    gradient: tl.tensor,
    scales: tl.tensor,
    entry: tl.tensor,
    d: tl.tensor,
    filled: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    DECAY: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The masked gradient times its head's scale, and that scale. `entry` counts through [heads, filled slots]."""
    head, slot = entry // filled, entry % filled
    scale = tl.load(scales + head, head < HEADS, 0.0)
    mask = tl.where(length > size, (slot + 1) / size, 1.0) if DECAY else 1.0
    return tl.load(gradient + (head * size + slot) * WIDTH + d, (head < HEADS) & (d < WIDTH), 0.0) * mask * scale, scale
