"""The parts of a transformer block, for a few tokens at a time: linear maps, GELU, norms and rotary positions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe_kernels.matmul import linear


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A function that gives `x @ weight.T + bias`. Other back ends may first lay the weights out anew."""
    return partial(linear, weight=weight, bias=bias)


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and their derivatives, each of the shape of `x`."""
    slopes = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")
    return torch.nn.functional.gelu(x, approximate="tanh"), slopes


class Norm(NamedTuple):
    weight: Tensor  # [width]
    bias: Tensor | None
    eps: float
    centred: bool  # a layer norm, and not a root-mean-square one
    offset: float = 0.0  # is added to the weight


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum, which is `x` itself if there is no residual, and its norm.

    x, residual: [..., width], in one dtype of up to 32 bits, as are the results. The norm is worked out in fp32.
    """
    total = x if residual is None else x + residual
    return total, _normed(total.float(), norm).to(x.dtype)


def add_norm_backward(total: Tensor, to_normed: Tensor, to_total: Tensor | None, norm: Norm) -> Tensor:
    """The gradient of `x`, and equally of the residual, from those of the two results."""
    with torch.enable_grad():
        leaf = total.detach().float().requires_grad_()
        (gradient,) = torch.autograd.grad(_normed(leaf, norm), leaf, to_normed.float())
    return (gradient if to_total is None else gradient + to_total).to(total.dtype)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if norm.centred else x
    scaled = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (norm.weight.float() + norm.offset)
    return scaled if norm.bias is None else scaled + norm.bias.float()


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
