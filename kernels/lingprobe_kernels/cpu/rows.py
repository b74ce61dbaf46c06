"""Activations as the Numba loops read them: in place, by the address of each row."""

import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu.simd import FLOAT


def simd_readable(features: Tensor, centre: Tensor) -> bool:
    if features.shape[1:] != centre.shape:
        raise ValueError("the centre does not fit the features")
    return features.dtype == centre.dtype == torch.float32 and features.stride(2) == 1


def row_addresses(features: Tensor, rows: Tensor) -> numpy.ndarray:
    return features.data_ptr() + numpy.arange(len(features))[rows.numpy()] * features.stride(0) * FLOAT
