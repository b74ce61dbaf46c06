"""A copy of a model that we may hook and tune, so that the caller's comes back unchanged."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe.models.spread import placement_hook
from lingprobe_kernels.matmul import linear

LinearMaker = Callable[[Tensor, Tensor | None], nn.Module]
_MANY_NUMBERS = 2**18


class FastLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class FastGelu(nn.Module):
    """The tanh form. For many rows on a CPU, four passes around a sigmoid take half the time of torch's one."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32 and x.numel() > _MANY_NUMBERS):
            return nn.functional.gelu(x, approximate="tanh")
        slope = math.sqrt(8 / math.pi)
        return torch.addcmul(x.new_full((), slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)


def working_copy(
    model: nn.Module,
    device: torch.device | None,
    dtype: torch.dtype | None,
    make_linear: LinearMaker = FastLinear,
    make_gelu: Callable[[], nn.Module] = FastGelu,
) -> nn.Module:
    """The model in evaluation mode. Weights are shared where their device and dtype already fit.

    With no `device`, each weight stays where it is.
    """
    # Copying a hook would copy the offloaded weights that it holds.
    tensors: dict[int, object] = {id(hook): hook for hook in map(placement_hook, model.modules()) if hook is not None}
    for tensor in chain(model.parameters(), model.buffers()):
        if isinstance(tensor, nn.Parameter):
            # Buffers keep their precision: rotary frequencies are wrong in 16 bits.
            converted = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
            tensors[id(tensor)] = nn.Parameter(converted, requires_grad=False)
        else:
            tensors[id(tensor)] = tensor.to(device)
    clone = copy.deepcopy(model, tensors)
    for parent in list(clone.modules()):
        for name, child in parent.named_children():
            if not is_hooked(child):
                setattr(parent, name, _faster(child, make_linear, make_gelu))
    return clone.eval()


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier


def _faster(module: Any, make_linear: LinearMaker, make_gelu: Callable[[], nn.Module]) -> nn.Module:
    from transformers.activations import FastGELUActivation, GELUTanh, NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    # Exact types only: a subclass may compute something else.
    if type(module) is nn.Linear:
        return make_linear(module.weight, module.bias)
    if type(module) is Conv1D:
        return make_linear(module.weight.T, module.bias)
    if type(module) in (NewGELUActivation, FastGELUActivation, GELUTanh):
        return make_gelu()
    return module
