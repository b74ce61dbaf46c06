"""How much memory there is, how much to work on at once, and buffers that are quick to touch."""

import math

import numpy
import torch
from torch import Tensor


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`. On a CPU the memory comes from NumPy, which asks for huge pages where torch does not."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size, cache_line = math.prod(shape) * dtype.itemsize, 64
    raw = numpy.empty(size + cache_line, numpy.uint8)
    start = -raw.ctypes.data % cache_line
    return torch.from_numpy(raw[start:])[:size].view(dtype).view(shape)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        import psutil

        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def piece_size(device: torch.device) -> int:
    """How many numbers to work on at once: a CPU's cache-full, or enough to hide a GPU's launch time."""
    return 2**20 if device.type == "cpu" else 2**26
