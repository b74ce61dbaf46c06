import torch
from torch import Tensor


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    """Turn each head's numbers i and i + pairs by angle i. Turning `back` is also the backward pass.

    query, key: [rows, heads or kv heads, width], in one dtype of up to 32 bits; past 2 · pairs nothing changes
    cos, sin:   [rows, pairs], with equal strides; each row contiguous
    """
    pairs, cos, sin = cos.shape[1], cos.float()[:, None], sin.float()[:, None] * (-1 if back else 1)

    def turned(heads: Tensor) -> Tensor:
        first, second, rest = heads.float().tensor_split([pairs, 2 * pairs], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).to(heads.dtype)

    return turned(query), turned(key)
