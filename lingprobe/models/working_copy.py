"""A copy of a model that we may hook and tune, so that the caller's comes back unchanged.

The copy keeps all that the user has made of the model: hooks, wrapped `forward`s, outer modules and a device map.
"""

import copy
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lingprobe.models import quantised
from lingprobe.models.adapters import is_from_peft, weights_to_unmerge
from lingprobe.utils.errors import InputError
from lingprobe_kernels import linear

LinearMaker = Callable[[Tensor, Tensor | None], nn.Module]
_MANY_NUMBERS = 2**18
_LENDING = threading.RLock()

FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
HOOKS = *FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks"
# Their code does the same at every call, and treats all positions of a text alike.
_LIBRARIES = {"torch", "transformers", "kernels", "huggingface_hub", "peft", "bitsandbytes", "lingprobe"}
_LIBRARIES |= sys.stdlib_module_names
_WITHOUT_EFFECT = "training", "_output_capturing_hooks_installed"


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
        quantised.keep_packing(module)
        if dtype == torch.float64 and hasattr(vars(module).get("config"), "_experts_implementation"):
            vars(module)["config"]._experts_implementation = "eager"  # the grouped product has no fp64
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
        parts |= quantised.shared_parts(module, device) if quantised.is_quantised(module) else {}
    edited = {id(weight) for module in model.modules() for weight in _edited_as_it_runs(module)}
    for weight in (own for own in model.parameters() if id(own) not in parts):
        is_plain = weight.is_floating_point() and weight.itemsize > 1  # an 8-bit float goes with a scale
        converted = weight.detach().to(device, dtype if is_plain else None, copy=id(weight) in edited)
        parts[id(weight)] = nn.Parameter(converted, requires_grad=False)
    return parts


def _edited_as_it_runs(module: nn.Module) -> list[Tensor]:
    """Weights that a forward pass would change in place. RWKV scales its own down when it is first evaluated."""
    return list(module.parameters()) if vars(module).get("layers_are_rescaled") is False else weights_to_unmerge(module)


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


def own_hooks(module: nn.Module, kind: str) -> dict[int, Any]:
    """Without those that transformers leaves after `output_hidden_states=True` or training, which change no number."""
    return {key: hook for key, hook in getattr(module, kind).items() if not _is_left_over(hook)}


def _is_left_over(hook: Any) -> bool:
    is_for_training = getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads.")
    return is_for_training or _home(hook) == "transformers.utils.output_capturing"


def is_placed(module: nn.Module) -> bool:
    """Whether its `forward` is accelerate's, which moves the inputs and then calls `_old_forward`."""
    only_moves = type(placement_hook(module)).__name__ == "AlignDevicesHook"
    return only_moves and _home(vars(module).get("forward")).startswith("accelerate.")


def wrapper_name(module: nn.Module) -> str | None:
    """The attribute that holds a `forward` which was given to this module alone, if there is one."""
    name = "_old_forward" if is_placed(module) else "forward"
    if (forward := vars(module).get(name)) is None:
        return None
    is_the_usual = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
    return None if is_the_usual else name


def uncompiled(code: Any) -> Any:
    """Compiled code computes the same, but need not run a hook that is added later."""
    while _home(code).startswith("torch._dynamo.") and hasattr(code, "_torchdynamo_orig_callable"):
        code = code._torchdynamo_orig_callable
    return code


def is_custom(module: nn.Module) -> bool:
    """Whether calling it runs anything but a library's own `forward`. Its children do not count."""
    if any(own_hooks(module, kind) or getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS):
        return True
    return wrapper_name(module) is not None or _is_foreign(type(module)) or _is_foreign(type(module).forward)


def is_customised(model: nn.Module) -> bool:
    """Whether it runs any hook, wrapped `forward` or code of the user's own."""
    return any(map(is_custom, model.modules())) or any(map(_is_foreign, _functions_in_reach(model)))


def model_state(model: nn.Module, with_values: bool = True) -> object:
    """Equal for as long as the model computes the same. The values of the weights take one read of each."""
    tensors: dict[int, Tensor] = {}
    facts: list[object] = [id(function) for function in _functions_in_reach(model)]
    facts += [list(getattr(nn.modules.module, f"_global{kind}")) for kind in HOOKS]
    for module in model.modules():
        stated = {name: value for name, value in vars(module).items() if name not in (*HOOKS, *_WITHOUT_EFFECT)}
        hooks = [list(own_hooks(module, kind)) for kind in HOOKS]
        facts.append((id(module), type(module), id(type(module).forward), hooks, _described(stated, tensors)))
    for name in "config", "generation_config":
        facts.append(_described(getattr(getattr(model, name, None), "__dict__", None), tensors))
    return facts, _checksum(list(tensors.values())) if with_values else None


def _functions_in_reach(model: nn.Module) -> Iterator[object]:
    """Those that transformers' modules call by name, and that a user can therefore replace."""
    homes = {type(module).__module__ for module in model.modules()}
    if not (homes := {home for home in homes if home.startswith("transformers.models.")}):
        return
    from transformers import AttentionInterface, AttentionMaskInterface

    for home in sorted(homes):
        yield from (value for value in vars(sys.modules[home]).values() if isinstance(value, FunctionType | partial))
    if implementation := getattr(getattr(model, "config", None), "_attn_implementation", None):
        tables = AttentionInterface(), AttentionMaskInterface()
        yield from (table[implementation] for table in tables if implementation in table)


def _home(code: Any) -> str:
    """The Python module that it was written in. A function's `__module__` may be that of what it wraps."""
    while isinstance(code, partial):
        code = code.func
    return str(getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", ""))


def _is_foreign(code: Any) -> bool:
    wrapped = getattr(code, "__wrapped__", None)
    return _home(code).partition(".")[0] not in _LIBRARIES or (wrapped is not None and _is_foreign(wrapped))


def _described(value: Any, tensors: dict[int, Tensor]) -> object:
    """Plain values, which keep nothing of the model alive. Tensors are also gathered in `tensors`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        tensors[id(value)] = value
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return [(str(key), _described(item, tensors)) for key, item in value.items()]
    return [_described(item, tensors) for item in value] if isinstance(value, list | tuple | set) else id(value)


def _checksum(tensors: list[Tensor]) -> list[str]:
    """Version counters miss a change through `.data`, and a sample of the values would miss an edit of one neuron."""
    parts: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            rows = torch.atleast_2d(tensor.detach()).flatten(1)
            rows = (rows.T if rows.T.is_contiguous() else rows).contiguous()
            bits = rows.view(-1).view(torch.uint8).view(len(rows), -1)
            words = bits.view(torch.long) if bits.shape[1] % 8 == bits.storage_offset() % 8 == 0 else bits.long()
            # Sums of integers are exact. The first row and column show what cancels in them, such as a permutation.
            own = [words[0]] if len(words) == 1 else [words.sum(1), torch.cat([words[0], words[:, 0]])]
            parts.setdefault(tensor.device, []).extend(own)
    return [xxh3_128(torch.cat(own).cpu().numpy().data).hexdigest() for own in parts.values()]


def body_of(model: Any) -> Any:
    """Without its head, and without wrappers such as peft's. That of an encoder-decoder is its encoder."""
    while (inner := getattr(model, "base_model", model)) is not model:
        model = inner
    if type(model).__name__.endswith("DecoderWrapper"):  # the decoder of an encoder-decoder, saved by itself
        return model.decoder
    return model.get_encoder() if has_two_stacks(model) else model


def has_two_stacks(model: Any) -> bool:
    """Whether it is an encoder-decoder. Its parts may share its config, and not every config says so."""
    parts = dict(getattr(model, "base_model", model).named_children())
    has_both = all(hasattr(parts.get(name), "base_model") for name in ("encoder", "decoder"))
    is_stated = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return (is_stated or has_both) and hasattr(model, "get_encoder") and model.get_encoder() is not model


def shapes_its_body(model: Any) -> bool:
    """Whether code other than transformers' own stands between the tokens and the body."""
    body = body_of(model)
    path = next((name for name, module in model.named_modules() if module is body), "").split(".")
    around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    has_code = any(is_custom(own) or is_from_peft(own) for own in around if own is not body)
    # A model that wants more than tokens has no run on tokens but its body's.
    return has_code and (_takes(model, "input_ids") or _takes(model, "input_ids", "attention_mask"))


class _HaveOutput(Exception):
    """Ends a pass before the head."""


class EnteredFromOutside(nn.Module):
    """Stands for a model's body, which it reaches by calling the whole model."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.whole, self._takes_mask = whole, _takes(whole, "input_ids", "attention_mask")

    def __getattr__(self, name: str) -> Any:
        whole = super().__getattr__("whole")
        return whole if name == "whole" else getattr(body_of(whole), name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        body, outputs = body_of(self.whole), []

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _HaveOutput

        with body.register_forward_hook(keep), suppress(_HaveOutput):
            self.with_head(input_ids, attention_mask, **options)
        if not outputs:
            raise RuntimeError(f"its forward never calls its {type(body).__name__}")
        return outputs[0]

    def with_head(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        """`options` go straight to the body, since a user's `forward` need not know them."""
        body, given = body_of(self.whole), {"input_ids": input_ids}
        (given if self._takes_mask else options)["attention_mask"] = attention_mask
        with body.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | options), with_kwargs=True):
            return self.whole(**given)


def _takes(model: Any, *names: str) -> bool:
    try:
        inspect.signature(model.forward).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def placement_hook(module: nn.Module) -> Any:
    """What moves this module's inputs, and any offloaded weights, to where it runs."""
    return vars(module).get("_hf_hook")


def is_spread(model: nn.Module) -> bool:
    """Whether accelerate has placed it, by a `device_map`."""
    return any(placement_hook(module) is not None for module in model.modules())


def require_left_as_it_is(model: Any, device: object, dtype: object) -> None:
    if model.device.type == "meta":
        raise InputError("the device map offloads the embeddings; keep them on a GPU or, with no GPU, on the CPU")
    if device not in (None, model.device) or dtype not in (None, model.dtype):
        raise InputError("a model with a device map stays as it is: give no device, and load it in its dtype")


def weights_at_hand(module: nn.Module) -> AbstractContextManager[object]:
    """A context in which the module's own weights are there to read, even if they are offloaded."""
    if placement_hook(module) is None:
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
