"""What a user has made of a model: hooks, wrapped `forward`s, code of their own, and changes since we last looked."""

import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lingprobe.models.spread import placement_hook

FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
HOOKS = *FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks"
# Their code does the same at every call, and treats all positions of a text alike.
_LIBRARIES = {"torch", "transformers", "kernels", "huggingface_hub", "peft", "lingprobe", *sys.stdlib_module_names}
_WITHOUT_EFFECT = "training", "_output_capturing_hooks_installed"


def own_hooks(module: nn.Module, kind: str) -> dict[int, Any]:
    """Without those that transformers leaves after `output_hidden_states=True`, which do nothing until asked again."""
    hooks = getattr(module, kind).items()
    return {key: hook for key, hook in hooks if _home(hook) != "transformers.utils.output_capturing"}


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


def is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_customised(model: nn.Module) -> bool:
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
