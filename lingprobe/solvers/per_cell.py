"""Records that hold something for each cell, such as solver state that shrinks as cells finish."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


class PerCell:
    """A record whose tensors, and those of the records like it within, have the cell as their first axis."""

    def select(self, cells: Tensor) -> Self:
        chosen = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                vars(chosen)[name] = value.index_select(0, cells)
            elif isinstance(value, PerCell):
                vars(chosen)[name] = value.select(cells)
        return chosen


class CellRecord(PerCell):
    """One that holds nothing but such tensors."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    def to(self, device: torch.device) -> Self:
        tensors = vars(self)
        if device.type != "cpu" or not all(own.is_cuda for own in tensors.values()):
            return type(self)(**{name: own.to(device) for name, own in tensors.items()})
        # As one copy, since each makes the host wait.
        packed = torch.cat(
            [own.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for own in tensors.values()]
        )
        parts = zip(tensors.items(), packed.cpu().split([own.nbytes for own in tensors.values()]), strict=True)
        return type(self)(**{name: part.clone().view(own.dtype).view(own.shape) for (name, own), part in parts})

    def overwrite(self, cells: slice, others: Self) -> None:
        for name, value in vars(self).items():
            value[cells] = vars(others)[name]
