"""Labels of any type, as class numbers."""

from contextlib import suppress
from typing import Any

import numpy
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.estimators.arrays import is_cupy
from lingprobe_kernels import HOST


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
