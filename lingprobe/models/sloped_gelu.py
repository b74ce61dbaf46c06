"""A GELU whose forward pass leaves the backward pass one multiplication."""

from typing import Any

import torch
from torch import Tensor, nn

from lingprobe_kernels import Operations


class SlopedGelu(nn.Module):
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def forward(self, x: Tensor) -> Tensor:
        return _Gelu.apply(x, self._operations)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operations: Operations) -> Tensor:
        values, ctx.slopes = operations.gelu(x)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * ctx.slopes, None
