"""What every solver is told, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError


@dataclass(frozen=True)
class Settings:
    l2: float | str = "auto"
    backend: str = "auto"
    seed: int = 0
    max_iter: int = defaults.MAX_ITER
    validate: bool = False  # score each cell on held-out training rows, even where l2 is not chosen on them

    def __post_init__(self) -> None:
        if not (self.l2 == "auto" if isinstance(self.l2, str) else _is_positive(self.l2)):
            raise InputError(f"l2 must be 'auto' or a positive number, not {self.l2!r}")
        if not (isinstance(self.max_iter, Integral) and self.max_iter > 0):
            raise InputError(f"the iteration limit must be a positive whole number, not {self.max_iter!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise InputError(f"the seed must be a whole number from 0 to 2**63 - 1, not {self.seed!r}")

    def fixed_penalties(self, cells: int, device: torch.device) -> Tensor | None:
        return None if self.l2 == "auto" else torch.full((cells,), float(self.l2), dtype=torch.float64, device=device)


def _is_positive(number: object) -> bool:
    return isinstance(number, Real) and 0 < float(number) < math.inf
