import math

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import on_device_of
from lingprobe_kernels.steering.reference import LOG_TOLERATED, LONGEST_STEP, MIN_NORM, Bags, StepRule

_LOG_TOLERATED = tl.constexpr(LOG_TOLERATED)
_MIN_NORM, _LOG_LONGEST_STEP = tl.constexpr(MIN_NORM), tl.constexpr(math.log(LONGEST_STEP))


def steering_loss(logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float) -> tuple[Tensor, Tensor]:
    loss, gradient = logits.new_empty(len(logits)), logits.new_empty(*logits.shape)
    count, longest = bags.tokens.shape
    with on_device_of(logits):
        _steering_loss[(len(logits),)](
            logits=logits,
            logit_stride=logits.stride(0),
            plain=plain,
            bags=bags.tokens if count else bags.tokens.new_zeros(1),
            log_weights=bags.log_weights.contiguous() if count else loss,
            emphasis=bags.emphasis if count else loss,
            losses=loss,
            gradient=gradient,
            bag_count=count,
            avoided=count - 1 if bags.avoid_last else -1,
            longest=longest,
            kl_scale=float(kl_scale),
            VOCABULARY=logits.shape[1],
            # Rows that are not aligned take a register for each address, of which a T4 has too few for 4096.
            BLOCK=min(triton.next_power_of_2(logits.shape[1]), 2048 if logits.shape[1] % 16 else 4096),
            BLOCK_BAG=512,
            num_warps=16,
            enable_fp_fusion=True,
        )
    return loss, gradient


@triton.jit(do_not_specialize=["bag_count", "avoided", "longest"])
def _steering_loss(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    plain: tl.tensor,
    bags: tl.tensor,
    log_weights: tl.tensor,
    emphasis: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    bag_count: tl.tensor,
    avoided: tl.tensor,
    longest: tl.tensor,
    kl_scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_BAG: tl.constexpr,
) -> None:
    """One sample: a pass for the sums, a pass for the gradient, and then each bag's own tokens."""
    sample = tl.program_id(0).to(tl.int64)
    logits += sample * logit_stride
    plain += sample * VOCABULARY
    gradient += sample * VOCABULARY
    log_weights += sample * bag_count * longest
    emphasis += sample * bag_count

    top, total, gaps = float("-inf"), 0.0, 0.0
    for start in range(0, VOCABULARY, BLOCK):
        v = start + tl.arange(0, BLOCK)
        z = tl.load(logits + v, v < VOCABULARY, float("-inf"))
        new_top = tl.maximum(top, tl.max(z))
        odds, shrink = tl.exp(z - new_top), tl.exp(top - new_top)
        gap = tl.where(v < VOCABULARY, z - tl.load(plain + v, v < VOCABULARY, 0.0), 0.0)
        top, total, gaps = new_top, total * shrink + tl.sum(odds), gaps * shrink + tl.sum(odds * gap)
    normaliser = top + tl.log(total)
    loss = kl_scale * (gaps / total - normaliser)

    total_pull = 0.0
    for bag in range(bag_count):
        log_mass = _log_sum(logits, bags, log_weights, bag, longest, BLOCK_BAG) - normaliser
        own_loss, pull = _loss_and_pull(log_mass, tl.load(emphasis + bag), bag == avoided)
        loss, total_pull = loss + own_loss, total_pull + pull

    for start in range(0, VOCABULARY, BLOCK):
        v = start + tl.arange(0, BLOCK)
        z = tl.load(logits + v, v < VOCABULARY, float("-inf"))
        # log p/q, less the divergence
        excess = tl.where(v < VOCABULARY, z - tl.load(plain + v, v < VOCABULARY, 0.0) - gaps / total, 0.0)
        tl.store(gradient + v, tl.exp(z - top) / total * (total_pull + kl_scale * excess), v < VOCABULARY)

    for bag in range(bag_count):
        log_sum = _log_sum(logits, bags, log_weights, bag, longest, BLOCK_BAG)
        _, pull = _loss_and_pull(log_sum - normaliser, tl.load(emphasis + bag), bag == avoided)
        tl.debug_barrier()  # other threads wrote these gradients, in the pass above or for another bag
        for start in range(0, longest, BLOCK_BAG):
            tokens, members = _members(logits, bags, log_weights, bag, start, longest, BLOCK_BAG)
            shares = pull * tl.exp(members - log_sum)
            tl.store(gradient + tokens, tl.load(gradient + tokens, tokens >= 0) - shares, tokens >= 0)

    tl.store(losses + sample, loss)


@triton.jit
def _loss_and_pull(log_mass: tl.tensor, emphasis: tl.tensor, avoided: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bag's loss, and minus its slope in `log_mass`."""
    overshoot = log_mass - _LOG_TOLERATED
    softplus = tl.maximum(overshoot, 0.0) + tl.log(1 + tl.exp(-tl.abs(overshoot)))
    return emphasis * tl.where(avoided, softplus, -log_mass), emphasis * tl.where(
        avoided, -tl.exp(overshoot - softplus), 1.0
    )


@triton.jit
def _log_sum(
    logits: tl.tensor,
    bags: tl.tensor,
    log_weights: tl.tensor,
    bag: tl.tensor,
    longest: tl.tensor,
    BLOCK_BAG: tl.constexpr,
) -> tl.tensor:
    top, total = -1e30, 0.0  # finite, since a whole block can have no weight
    for start in range(0, longest, BLOCK_BAG):
        _, members = _members(logits, bags, log_weights, bag, start, longest, BLOCK_BAG)
        higher = tl.maximum(top, tl.max(members))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(members - higher))
    return top + tl.log(total)


@triton.jit
def _members(
    logits: tl.tensor,
    bags: tl.tensor,
    log_weights: tl.tensor,
    bag: tl.tensor,
    start: tl.tensor,
    longest: tl.tensor,
    BLOCK_BAG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A block of a bag's tokens, and their weighted logits."""
    i = start + tl.arange(0, BLOCK_BAG)
    tokens = tl.load(bags + bag * longest + i, i < longest, -1)
    weights = tl.load(log_weights + bag * longest + i, i < longest, float("-inf"))
    return tokens, tl.load(logits + tokens, tokens >= 0, 0.0) + weights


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
    norm = tl.sqrt(tl.sum(squares)) + _MIN_NORM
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
