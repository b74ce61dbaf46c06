import torch
from torch import Tensor


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and their derivatives, each of the shape of `x`."""
    slopes = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")
    return torch.nn.functional.gelu(x, approximate="tanh"), slopes
