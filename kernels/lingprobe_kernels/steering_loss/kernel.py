import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import on_device_of


def steering_loss(logits: Tensor, plain: Tensor, bags: Tensor, kl_scale: float) -> tuple[Tensor, Tensor]:
    loss, gradient = logits.new_empty(len(logits)), logits.new_empty(*logits.shape)
    with on_device_of(logits):
        _steering_loss[(len(logits),)](
            logits=logits,
            logit_stride=logits.stride(0),
            plain=plain,
            bags=bags if len(bags) else bags.new_empty(1),
            losses=loss,
            gradient=gradient,
            bag_count=len(bags),
            longest=bags.shape[1],
            kl_scale=float(kl_scale),
            VOCABULARY=logits.shape[1],
            BLOCK=min(triton.next_power_of_2(logits.shape[1]), 4096),
            BLOCK_BAG=512,
            num_warps=16,
            enable_fp_fusion=True,
        )
    return loss, gradient


@triton.jit(do_not_specialize=["bag_count", "longest"])
def _steering_loss(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    plain: tl.tensor,
    bags: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    bag_count: tl.tensor,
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

    for start in range(0, VOCABULARY, BLOCK):
        v = start + tl.arange(0, BLOCK)
        z = tl.load(logits + v, v < VOCABULARY, 0.0)
        excess = z - tl.load(plain + v, v < VOCABULARY, 0.0) - gaps / total  # log p/q, less the divergence
        tl.store(gradient + v, tl.exp(z - top) / total * (bag_count + kl_scale * excess), v < VOCABULARY)

    for bag in range(bag_count):
        bag_top, bag_total = float("-inf"), 0.0
        for start in range(0, longest, BLOCK_BAG):
            tokens, members = _members(logits, bags + bag * longest, start, longest, BLOCK_BAG)
            higher = tl.maximum(bag_top, tl.max(members))
            bag_top, bag_total = higher, bag_total * tl.exp(bag_top - higher) + tl.sum(tl.exp(members - higher))
        loss += normaliser - bag_top - tl.log(bag_total)
        tl.debug_barrier()  # other threads wrote these gradients, in the pass above or for another bag
        for start in range(0, longest, BLOCK_BAG):
            tokens, members = _members(logits, bags + bag * longest, start, longest, BLOCK_BAG)
            shares = tl.exp(members - bag_top) / bag_total
            tl.store(gradient + tokens, tl.load(gradient + tokens, tokens >= 0) - shares, tokens >= 0)

    tl.store(losses + sample, loss)


@triton.jit
def _members(
    logits: tl.tensor, bag: tl.tensor, start: tl.tensor, longest: tl.tensor, BLOCK_BAG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    i = start + tl.arange(0, BLOCK_BAG)
    tokens = tl.load(bag + i, i < longest, -1)
    return tokens, tl.load(logits + tokens, tokens >= 0, float("-inf"))
