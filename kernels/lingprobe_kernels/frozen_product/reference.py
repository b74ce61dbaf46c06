from collections.abc import Callable
from functools import partial

from torch import Tensor

from lingprobe_kernels.matmul import linear


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A function that gives `x @ weight.T + bias`. Other back ends may first lay the weights out anew."""
    return partial(linear, weight=weight, bias=bias)
