"""torch, NumPy and CuPy arrays in, and the same kind out, sharing memory wherever that is possible."""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy
import torch
from scipy.sparse import issparse
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from lingprobe.errors import InputError
from lingprobe_kernels import shared_by_threads, widest_float

_without_warnings = shared_by_threads(partial(warnings.catch_warnings, action="ignore", category=UserWarning))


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
