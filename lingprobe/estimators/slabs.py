"""A grid of features of any dtype and strides, as a solver wants it: in place, or else a few cells at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.estimators.arrays import as_array, is_shareable, to_tensor
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe_kernels import HOST, fitting_device

_MOST_NUMBERS_COPIED = 2**23
# torch cannot pick rows out of these, or subtract them.
_WIDENED = {
    torch.bool: torch.uint8,
    torch.uint16: torch.float32,
    torch.uint32: torch.float64,
    torch.uint64: torch.float64,
}


class Slabs:
    def __init__(self, X: Any) -> None:
        self._array = as_array(X, "X")
        shape = tuple(self._array.shape)
        # The wording is scikit-learn's, which its tools look for.
        if len(shape) < 2:
            raise InputError(f"X must be [rows, *grid, width], but has shape {shape}. Reshape your data")
        if 0 in shape:
            kind = "feature" if shape[0] else "sample"
            raise InputError(f"X is empty, with 0 {kind}(s) (shape={shape}) while a minimum of 1 is required.")
        self.rows, self.row_shape = shape[0], shape[1:]
        self.device = fitting_device(self._array.device) if isinstance(self._array, Tensor) else HOST

    def fit(self, solver: Callable[[Features], ProbeGrid], rows: Tensor, weights: Tensor | None) -> ProbeGrid:
        rows, weights = rows.to(self.device), None if weights is None else weights.to(self.device)
        return ProbeGrid.join([solver(Features(features.values, rows, weights)) for features in _slabs(self._array)])

    def apply(self, probes: ProbeGrid, method: Callable[[ProbeGrid, Features, str], Tensor], backend: str) -> Tensor:
        """`method` gives [rows, cells, ...]."""
        probes, first, parts = probes.to(self.device), 0, []
        for features in _slabs(self._array):
            is_whole = features.cells == len(probes.l2)
            own = probes if is_whole else probes.select(torch.arange(features.cells, device=self.device) + first)
            parts.append(method(own, features, backend))
            first += features.cells
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _slabs(array: Any) -> Iterator[Features]:
    size = math.prod(array.shape)
    if array.ndim == 2 or size <= _MOST_NUMBERS_COPIED or _is_usable_in_place(array):
        values = to_tensor(array, "X")
        values = values.to(fitting_device(values.device))
        yield Features.of(values.to(_WIDENED.get(values.dtype, values.dtype)).reshape(len(array), -1, array.shape[-1]))
    elif array.shape[1] == 1:
        yield from _slabs(array[:, 0])
    else:
        step = max(_MOST_NUMBERS_COPIED * array.shape[1] // size, 1)
        for first in range(0, array.shape[1], step):
            yield from _slabs(array[:, first : first + step])


def _is_usable_in_place(array: Any) -> bool:
    if not isinstance(array, Tensor) and not is_shareable(array):
        return False
    values = to_tensor(array, "X")
    try:
        values.view(len(values), -1, values.shape[-1])
    except RuntimeError:
        return False
    return values.dtype not in _WIDENED and values.device == fitting_device(values.device)
