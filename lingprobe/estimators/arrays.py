"""torch, NumPy and CuPy arrays in, and the same kind out, sharing memory wherever that is possible."""

import sys
import warnings
from typing import Any

import numpy
import torch
from scipy.sparse import issparse
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from lingprobe.errors import InputError


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def to_tensor(array: Any, name: str) -> Tensor:
    """A tensor of real numbers, on the array's device."""
    if issparse(array) or getattr(array, "is_sparse", False):
        raise InputError(f"{name} is sparse; probes need dense arrays")
    if isinstance(array, Tensor):
        tensor = array.detach()
    elif is_cupy(array):
        tensor = from_dlpack(array.copy() if min(array.strides, default=0) < 0 else array)
    else:
        tensor = _from_host(array, name)
    if tensor.is_complex():
        raise InputError(f"{name} must hold real numbers: Complex data not supported")
    return tensor


def in_kind(tensor: Tensor, like: Any) -> Any:
    if isinstance(like, Tensor):
        return tensor
    if is_cupy(like):
        return sys.modules["cupy"].from_dlpack(tensor)
    return tensor.cpu().numpy()


def _from_host(values: Any, name: str) -> Tensor:
    try:
        array = numpy.asarray(values)
        if array.dtype.kind in "OSU":
            array = array.astype(numpy.float64)
    except ValueError as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # torch warns of read-only arrays, such as memory maps. We never write to the input.
        warnings.simplefilter("ignore", UserWarning)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
