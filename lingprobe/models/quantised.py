"""bitsandbytes' 8-bit and 4-bit linear maps, whose weights mean nothing without the scales that lie beside them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_INT8_STEP = 2**-7


def is_quantised(module: nn.Module) -> bool:
    return _is_from_bitsandbytes(vars(module)["_parameters"].get("weight"))


def rounding_of(model: Any) -> float:
    """The relative step of its coarsest arithmetic. An 8-bit map rounds its inputs, by what else is in the batch."""
    steps = [torch.finfo(model.dtype).eps]
    for module in filter(is_quantised, model.modules()):
        is_8_bit = module.weight.dtype == torch.int8
        steps.append(_INT8_STEP if is_8_bit else torch.finfo(getattr(module, "compute_dtype", None) or model.dtype).eps)
    return max(steps)


def shared_parts(module: Any, device: torch.device | None) -> dict[int, object]:
    """Stand-ins for its weight and its states, by the id of each, which share their numbers where the device fits.

    A forward pass rearranges these objects, so a copy of the model needs its own.
    """
    parts: dict[int, object] = {}

    def stand_in(value: Any) -> Any:
        if isinstance(value, nn.Module):  # a weight refers back to its module only until it is quantised
            return None
        if not _is_from_bitsandbytes(value):
            return value.detach().to(device) if isinstance(value, Tensor) else value
        if id(value) not in parts:
            own = Tensor._make_subclass(type(value), value.data.to(device)) if isinstance(value, Tensor) else None
            parts[id(value)] = own = copy.copy(value) if own is None else own
            for name, part in vars(value).items():
                is_the_data = isinstance(part, Tensor) and part.data_ptr() == module.weight.data_ptr()
                vars(own)[name] = stand_in(module.weight).data if is_the_data else stand_in(part)
        return parts[id(value)]

    for part in filter(_is_from_bitsandbytes, [module.weight, *vars(module).values()]):
        stand_in(part)
    return parts


def keep_packing(module: nn.Module) -> None:
    """Some CPUs would repack a 4-bit weight at its first use, into a form that takes bf16 alone and no gradient."""
    if "support_avx512bf16_for_cpu" in vars(module):
        vars(module)["support_avx512bf16_for_cpu"] = False


def scales_of(module: Any) -> Iterator[Tensor]:
    """The same before its first forward pass as after it."""
    if (state := getattr(module.weight, "quant_state", None)) is not None:
        yield from (value for value in state.as_dict(packed=True).values())
    for holder in module.weight, getattr(module, "state", None):
        if (scales := getattr(holder, "SCB", None)) is not None:
            yield scales
            return


def _is_from_bitsandbytes(value: object) -> bool:
    return type(value).__module__.startswith("bitsandbytes.")
