"""transformers' own cache objects, called `past` here: what they hold, and how entries pass to and from a `KVCache`."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lingprobe.utils.errors import InputError
from lingprobe_kernels import shared_by_threads

_KERNEL_PACKAGES = "causal_conv1d", "mamba_ssm", "fla"


def attention_layers(past: Any) -> dict[int, Any]:
    """By number, the layers that hold keys and values, each [rows, heads, entries, width]."""
    layers = getattr(getattr(past, "self_attention_cache", past), "layers", ())
    return {number: own for number, own in enumerate(layers) if getattr(getattr(own, "keys", 0), "ndim", 0) == 4}


def other_states(past: Any) -> list[Tensor]:
    """All the numbers that it holds besides, such as the states of recurrent layers and convolutions."""
    found: list[Tensor] = []
    entries = {id(part) for layer in attention_layers(past).values() for part in (layer.keys, layer.values)}

    def note(tensor: Tensor) -> Tensor:
        if id(tensor) not in entries and tensor.ndim and tensor.numel():
            found.append(tensor)
        return tensor

    mapped(past, note)
    return found


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy, with every tensor in it changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    is_cache = hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "model_type")
    if not (is_cache or isinstance(value, dict)):
        return value
    result = copy.copy(value)
    items = result if isinstance(value, dict) else vars(result)
    items.update({name: mapped(item, change) for name, item in items.items()})
    return result


def without_entries(past: Any) -> Any:
    """A detached copy whose keys and values have no rows: they keep their sizes, dtype and device, and no memory."""
    result = mapped(past, Tensor.detach)
    for layer in attention_layers(result).values():
        layer.keys, layer.values = (part.new_empty(0, *part.shape[1:]) for part in (layer.keys, layer.values))
    return result


def of_rows(past: Any, count: int, chosen: Tensor) -> Any:
    """A copy with the `chosen` ones of its `count` rows."""
    return mapped(past, lambda own: own[chosen.to(own.device)] if own.ndim and len(own) == count else own)


def parts_of(past: Any) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Each layer's keys and then its values, with their place in `KVCache.entries`."""
    for slot, layer in enumerate(attention_layers(past).values()):
        yield (slot, 0), layer.keys
        yield (slot, 1), layer.values


def set_parts(past: Any, parts: list[Tensor]) -> None:
    for layer, keys, values in zip(attention_layers(past).values(), parts[::2], parts[1::2], strict=True):
        layer.keys, layer.values = keys, values


def keeping_states(past: Any) -> AbstractContextManager[object]:
    """Recurrent layers overwrite their states in place, so autograd is to save a copy of all that is of such a size."""
    if not (sizes := {state.numel() for state in other_states(past)}):
        return nullcontext()

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        is_state = tensor.untyped_storage().nbytes() // tensor.itemsize in sizes  # or a part, or a copy, of one
        saved = tensor.detach().clone() if is_state or tensor.numel() in sizes else tensor.detach()
        return saved, saved._version

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        if packed[0]._version != packed[1]:  # autograd's own check, which such hooks switch off
            raise RuntimeError("a tensor that the gradient needs was changed in place")
        return packed[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@shared_by_threads
@contextmanager
def torch_recurrences() -> Iterator[None]:
    """The optional CUDA kernels that advance a state by one token pass no gradient, and most do not say so.

    transformers has no setting for its own torch code, but takes it whenever it thinks that it is being exported.
    """
    from transformers.integrations import hub_kernels

    names = vars(hub_kernels)
    if (is_exporting := names.get("is_torchdynamo_exporting")) is None:
        if loaded := [name for name in _KERNEL_PACKAGES if name in sys.modules]:
            raise InputError(f"the kernels of {loaded[0]} pass no gradient; upgrade transformers, or uninstall them")
        yield
        return
    names["is_torchdynamo_exporting"] = lambda: True
    try:
        yield
    finally:
        names["is_torchdynamo_exporting"] = is_exporting
