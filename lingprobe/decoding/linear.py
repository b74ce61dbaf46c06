"""The linear maps and GELUs that a decoder runs in place of a model's own."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe_kernels import Operations, free_bytes, linear


class Packer:
    """Lets a back end lay weights out anew for as long as the copies fit in half of the memory that was free."""

    def __init__(self, operations: Operations, device: torch.device) -> None:
        self._operations = operations
        self.room = free_bytes(device) // 2 if operations.name == "numba" else 0  # no other back end makes copies

    def product(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        size = weight.nbytes * (2 if weight.dtype == torch.float16 else 1)
        if size > self.room:
            return partial(_in_place_product, weight, bias)
        self.room -= size
        return self._operations.frozen_product(weight, bias)


def _in_place_product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return linear(x, weight, bias) if x.dtype == weight.dtype else linear(x.to(weight.dtype), weight, bias).to(x.dtype)


class FrozenLinear(nn.Module):
    """A linear map that passes gradients to its input, and keeps nothing for its weights.

    Each direction is laid out when it is first used, so a vision tower or a plain sample's backward pass costs nothing.
    """

    def __init__(self, packer: Packer, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        # Some families read these themselves.
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.out_features, self.in_features = weight.shape
        self._packer = packer

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.product, self.transposed)

    @cached_property
    def product(self) -> Callable[[Tensor], Tensor]:
        return self._packer.product(self.weight, self.bias)

    def transposed(self, x: Tensor) -> Tensor:
        return self._transposed(x)

    @cached_property
    def _transposed(self) -> Callable[[Tensor], Tensor]:
        return self._packer.product(self.weight.T, None)


def apply_linear(x: Tensor, product: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]) -> Tensor:
    return _Product.apply(x, product, transposed) if x.requires_grad else product(x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, product: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transposed = transposed
        return product(x).detach()  # which may then be edited in place, as a view of ours may not

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradients[0]), None, None


class FusedGelu(nn.Module):
    """A GELU that computes its derivative along with its value, so that the backward pass is one multiplication."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def forward(self, x: Tensor) -> Tensor:
        return _Gelu.apply(x, self._operations)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operations: Operations) -> Tensor:
        values, ctx.derivatives = operations.gelu(x)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * ctx.derivatives, None
