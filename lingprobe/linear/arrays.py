"""The estimators' input: torch, NumPy and CuPy arrays in, and the same kind out, with no needless copy."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy
import torch
from scipy.sparse import issparse
from sklearn.utils import column_or_1d
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from lingprobe.linear.grid import Features, ProbeGrid
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, fitting_device, shared_by_threads, widest_float

_MAX_NUMBERS_COPIED = 2**23
# torch cannot pick rows out of these, or subtract them.
_WIDENED = {
    torch.bool: torch.uint8,
    torch.uint16: torch.float32,
    torch.uint32: torch.float64,
    torch.uint64: torch.float64,
}

_without_warnings = shared_by_threads(partial(warnings.catch_warnings, action="ignore", category=UserWarning))


class InputGrid:
    """A grid of features of any dtype and strides, as a solver wants it: in place, or else a few cells at a time."""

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
        blocks = _feature_blocks(self._array)
        grids = [solver(Features(features.values, rows, weights)) for features in blocks]
        return ProbeGrid.join(grids) if len(grids) > 1 else grids[0]

    def apply(self, probes: ProbeGrid, method: Callable[[ProbeGrid, Features, str], Tensor], backend: str) -> Tensor:
        """`method` gives [rows, cells, ...]."""
        probes, first, parts = probes if probes.l2.device == self.device else probes.to(self.device), 0, []
        for features in _feature_blocks(self._array):
            is_whole = features.cells == len(probes.l2)
            own = probes if is_whole else probes.select(torch.arange(features.cells, device=self.device) + first)
            parts.append(method(own, features, backend))
            first += features.cells
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _feature_blocks(array: Any) -> Iterator[Features]:
    size = math.prod(array.shape)
    if array.ndim == 2 or size <= _MAX_NUMBERS_COPIED or _is_usable_in_place(array):
        values = to_tensor(array, "X")
        values = values.to(fitting_device(values.device))
        yield Features.of(values.to(_WIDENED.get(values.dtype, values.dtype)).reshape(len(array), -1, array.shape[-1]))
    elif array.shape[1] == 1:
        yield from _feature_blocks(array[:, 0])
    else:
        step = max(_MAX_NUMBERS_COPIED * array.shape[1] // size, 1)
        for first in range(0, array.shape[1], step):
            yield from _feature_blocks(array[:, first : first + step])


def _is_usable_in_place(array: Any) -> bool:
    if not isinstance(array, Tensor) and not is_shareable(array):
        return False
    values = to_tensor(array, "X")
    try:
        values.view(len(values), -1, values.shape[-1])
    except RuntimeError:
        return False
    return values.dtype not in _WIDENED and values.device == fitting_device(values.device)


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def as_array(array: Any, name: str) -> Tensor | numpy.ndarray:
    """Of real numbers, on the array's device. What is an array of numbers already is not copied."""
    if issparse(array) or getattr(array, "is_sparse", False):
        raise InputError(f"{name} is sparse; probes need dense arrays")
    if is_cupy(array):
        array = from_dlpack(array.copy() if min(array.strides, default=0) < 0 else array)
    array = array.detach() if isinstance(array, Tensor) else _numbers(array, name)
    if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind == "c":
        raise InputError(f"{name} must hold real numbers: Complex data not supported")
    return array


def is_shareable(array: numpy.ndarray) -> bool:
    """Whether torch can use its memory."""
    whole_steps = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return whole_steps and array.dtype.isnative and array.itemsize <= 8


def to_tensor(values: Any, name: str) -> Tensor:
    array = as_array(values, name)
    if isinstance(array, Tensor):
        return array
    if not is_shareable(array):
        array = array.astype(array.dtype.newbyteorder("=") if array.itemsize <= 8 else numpy.float64, order="C")
    # torch warns of read-only arrays, such as memory maps. We never write to the input.
    with nullcontext() if array.flags.writeable else _without_warnings():
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def in_kind(tensor: Tensor, like: Any) -> Any:
    if isinstance(like, Tensor):
        return tensor.to(like.device, widest_float(like.device) if tensor.dtype == torch.float64 else None)
    if is_cupy(like):
        return sys.modules["cupy"].from_dlpack(tensor)
    return tensor.cpu().numpy()


def _numbers(values: Any, name: str) -> numpy.ndarray:
    try:
        array = numpy.asarray(values)
        return array.astype(numpy.float64) if array.dtype.kind in "OSU" else array
    except ValueError as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def to_labels(values: Any, name: str, rows: int) -> numpy.ndarray:
    """One label per row, on the host."""
    if isinstance(values, Tensor):
        labels = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif is_cupy(values):
        labels = values.get()
    elif isinstance(values, list | tuple) and _numpy_would_change(values):
        labels = numpy.fromiter(values, dtype=object)
    else:
        labels = numpy.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = column_or_1d(labels, warn=name == "y")
    if labels.ndim != 1:
        raise InputError(f"{name} should be a 1d array with one label per row, but has shape {labels.shape}")
    if len(labels) != rows:
        raise InputError(f"X has {rows} rows, but {name} has {len(labels)}")
    try:
        missing = numpy.flatnonzero(labels != labels)
    except TypeError as error:  # pandas.NA refuses to be compared
        raise InputError(f"{name} contains a missing value") from error
    if len(missing):
        raise InputError(f"{name} contains NaN, first in row {missing[0]}")
    return labels


def number_classes(labels: numpy.ndarray) -> tuple[numpy.ndarray, Tensor]:
    """The distinct labels, sorted if they have an order, and each row's place among them."""
    if labels.dtype != object:
        classes, numbers = numpy.unique(labels, return_inverse=True)
        return classes, torch.from_numpy(numbers)
    distinct = list(dict.fromkeys(labels))
    with suppress(TypeError):
        distinct = sorted(distinct)
    classes = numpy.fromiter(distinct, dtype=object)
    return classes, look_up(labels, classes)


def look_up(labels: numpy.ndarray, classes: numpy.ndarray) -> Tensor:
    """Each label's class number, or -1, which no probe predicts, for a label that training never saw."""
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    return torch.tensor([numbers.get(label, -1) for label in labels.tolist()], device=HOST)


def _numpy_would_change(values: list[Any] | tuple[Any, ...]) -> bool:
    """It unpacks tuples, and turns 1 into "1" when there are strings beside it."""
    kinds = set(map(type, values))
    textual = {issubclass(kind, str | bytes) for kind in kinds}
    return any(issubclass(kind, tuple) for kind in kinds) or len(textual) > 1
