"""A copy of a model that we may hook and tune, so that the caller's comes back unchanged."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe.models.customised import (
    FORWARD_HOOKS,
    HOOKS,
    is_custom,
    is_customised,
    is_from_peft,
    is_placed,
    own_hooks,
    uncompiled,
    wrapper_name,
)
from lingprobe.models.spread import placement_hook
from lingprobe_kernels import linear

LinearMaker = Callable[[Tensor, Tensor | None], nn.Module]
_MANY_NUMBERS = 2**18
_LENDING = threading.RLock()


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


def working_copy(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> nn.Module:
    """A `plain_copy` with faster linear maps."""
    return speed_up(plain_copy(model, device, dtype), FastLinear, FastGelu)


def plain_copy(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """The model in evaluation mode, with its hooks. Weights are shared where their device and dtype already fit.

    With no `device`, each weight stays where it is.
    """
    shared = _shared_parts(model, device, dtype)
    try:
        clone = copy.deepcopy(model, dict(shared))
    except (TypeError, RuntimeError):
        clone = copy.deepcopy(model, shared | _uncopyable(model, shared))
    for original, module in zip(model.modules(), clone.modules(), strict=True):
        for kind in FORWARD_HOOKS:
            hooks, kept = getattr(module, kind), own_hooks(module, kind).items()
            hooks.clear()
            hooks.update((key, partial(_run_hook, weakref.ref(original), hook)) for key, hook in kept)
        vars(module).pop("_output_capturing_hooks_installed", None)
        if device is not None and is_placed(module):  # on one device there is nothing left to move
            del vars(module)["_hf_hook"]
            vars(module)["forward"] = vars(module).pop("_old_forward")
        if name := wrapper_name(module):
            wrapper = uncompiled(vars(module)[name])
            vars(module)[name] = update_wrapper(
                partial(_run_as, weakref.ref(original), module, wrapper), wrapper, (), ()
            )
    return clone.eval()


def speed_up(clone: nn.Module, make_linear: LinearMaker, make_gelu: Callable[[], nn.Module]) -> nn.Module:
    """Change a `plain_copy` in place."""
    # A user's code, or an adapter's, may look at any module's type or weight.
    keeps_modules = is_customised(clone) or any(map(is_from_peft, clone.modules()))
    for parent in list(clone.modules()):
        for name, child in parent.named_children():
            faster = _faster(child, make_linear, make_gelu)
            if faster is not None and keeps_modules:
                vars(child)["forward"] = partial(_run_for_editing, faster)
            elif faster is not None:
                setattr(parent, name, faster)
    return clone.eval()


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


def _shared_parts(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> dict[int, object]:
    """What `deepcopy` is to take in place of a copy of its own, by the id of the original."""
    parts: dict[int, object] = {}
    for module in model.modules():
        # A hook may hold offloaded weights, or what its owner changes and reads afterwards.
        code = [placement_hook(module), vars(module).get(wrapper_name(module) or "")]
        code += [hook for kind in HOOKS for hook in getattr(module, kind).values()]
        parts |= {id(own): own for own in code if own is not None}
        parts |= {id(own): own.detach().to(device) for own in vars(module).values() if isinstance(own, Tensor)}
        for name, buffer in module.named_buffers(recurse=False):
            # Position tables and masks meet the activations, in their dtype. Rotary frequencies are wrong in 16 bits.
            is_table = buffer.is_floating_point() and buffer.ndim > 1 and "freq" not in name
            parts[id(buffer)] = buffer.detach().to(device, dtype if is_table else None)
    for weight in model.parameters():
        converted = weight.detach().to(device, dtype if weight.is_floating_point() else None)
        parts[id(weight)] = nn.Parameter(converted, requires_grad=False)
    return parts


def _uncopyable(model: nn.Module, shared: dict[int, object]) -> dict[int, object]:
    """Attributes such as an open file, or a list in which a hook has kept activations with their gradients."""
    found, known = {}, shared | {id(module): module for module in model.modules()}
    for value in (value for module in model.modules() for value in vars(module).values()):
        try:
            copy.deepcopy(value, dict(known))
        except (TypeError, RuntimeError):
            found[id(value)] = value
    return found


def _run_hook(original: weakref.ref[nn.Module], hook: Any, module: nn.Module, /, *args: Any) -> Any:
    """The hook is given the module that it was put on, by which it may look something up."""
    known = original()
    return _run_as(original, module, hook, module if known is None else known, *args)


def _run_as(original: weakref.ref[nn.Module], module: nn.Module, code: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A user's code refers to the original module, as a wrapper does to the `forward` that it calls.

    So while that code runs, the original has the attributes of its copy, `module`, and leads on to the copy's children.
    """
    if (known := original()) is None:
        return code(*args, **kwargs)
    with _LENDING:
        attributes = vars(known)
        known.__dict__ = vars(module)
        try:
            return code(*args, **kwargs)
        finally:
            known.__dict__ = attributes


def _run_for_editing(faster: nn.Module, x: Tensor) -> Tensor:
    """A hook may edit the result in place, which autograd forbids for a view that a custom function returns."""
    result = faster.forward(x)
    return result.clone() if result.requires_grad else result


def _faster(module: Any, make_linear: LinearMaker, make_gelu: Callable[[], nn.Module]) -> nn.Module | None:
    from transformers.activations import FastGELUActivation, GELUTanh, NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    if is_custom(module) or placement_hook(module) is not None:
        return None
    # Exact types only: a subclass may compute something else.
    if type(module) is nn.Linear:
        return make_linear(module.weight, module.bias)
    if type(module) is Conv1D:
        return make_linear(module.weight.T, module.bias)
    if type(module) in (NewGELUActivation, FastGELUActivation, GELUTanh):
        return make_gelu()
    return None
