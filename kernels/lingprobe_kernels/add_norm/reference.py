from typing import NamedTuple

import torch
from torch import Tensor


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
