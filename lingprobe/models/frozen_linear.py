"""A linear map that passes gradients to its input, and keeps nothing for its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe_kernels import Operations


class FrozenLinear(nn.Module):
    def __init__(self, operations: Operations, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.product = operations.frozen_product(weight, bias)
        self.transposed = operations.frozen_product(weight.T, None)

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.product, self.transposed)


def apply_linear(x: Tensor, product: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]) -> Tensor:
    return _Product.apply(x, product, transposed) if x.requires_grad else product(x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, product: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transposed = transposed
        return product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradients[0]), None, None
