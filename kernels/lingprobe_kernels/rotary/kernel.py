import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.cache_attention.kernel import with_dense_heads
from lingprobe_kernels.launching import on_device_of


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    (rows, heads, width), query, key = query.shape, with_dense_heads(query), with_dense_heads(key)
    new_query, new_key = query.new_empty(*query.shape), key.new_empty(*key.shape)
    with on_device_of(query):
        _rotate[rows, heads](
            query,
            *query.stride()[:2],
            key,
            *key.stride()[:2],
            new_query=new_query,
            new_key=new_key,
            cos=cos,
            sin=sin,
            angle_stride=cos.stride(0),
            BACK=back,
            HEADS=heads,
            KV_HEADS=key.shape[1],
            PAIRS=cos.shape[1],
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            num_warps=1,
            enable_fp_fusion=True,
        )
    return new_query, new_key


@triton.jit
def _rotate(
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    new_query: tl.tensor,
    new_key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One query head, and the key head of the same number if there is one."""
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    turns, angles = d < 2 * PAIRS, row * angle_stride + d % PAIRS
    of_own, of_partner = (
        tl.load(cos + angles, turns, 1.0).to(tl.float32),
        tl.load(sin + angles, turns, 0.0).to(tl.float32),
    )
    of_partner *= tl.where(d < PAIRS, -1.0, 1.0) * (-1.0 if BACK else 1.0)
    turned = _turned(query + row * query_row + head * query_head, of_own, of_partner, d, PAIRS, WIDTH)
    tl.store(new_query + (row * HEADS + head) * WIDTH + d, turned, d < WIDTH)
    if head < KV_HEADS:
        turned = _turned(key + row * key_row + head * key_head, of_own, of_partner, d, PAIRS, WIDTH)
        tl.store(new_key + (row * KV_HEADS + head) * WIDTH + d, turned, d < WIDTH)


@triton.jit
def _turned(
    head: tl.tensor, of_own: tl.tensor, of_partner: tl.tensor, d: tl.tensor, PAIRS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    partners = tl.load(head + tl.where(d < PAIRS, d + PAIRS, d - PAIRS), d < 2 * PAIRS, 0.0).to(tl.float32)
    return tl.load(head + d, d < WIDTH, 0.0).to(tl.float32) * of_own + partners * of_partner
