"""Solver state that shrinks as cells finish."""

import copy
from typing import Self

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
