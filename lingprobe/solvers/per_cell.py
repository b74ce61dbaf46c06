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
        return type(self)(**{name: value.to(device) for name, value in vars(self).items()})

    def overwrite(self, cells: slice, others: Self) -> None:
        for name, value in vars(self).items():
            value[cells] = vars(others)[name]
