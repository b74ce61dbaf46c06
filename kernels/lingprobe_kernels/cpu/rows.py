"""Activations as the Numba loops read them: in place, by the address of each row."""

import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.compiling import inner
from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR, load_up_to, store

ROWS_AHEAD = 4  # of the one being read, in fetching


def simd_readable(features: Tensor, centre: Tensor) -> bool:
    if features.shape[1:] != centre.shape:
        raise ValueError("the centre does not fit the features")
    return features.dtype == centre.dtype == torch.float32 and features.stride(2) == 1


def row_addresses(features: Tensor, rows: Tensor) -> numpy.ndarray:
    return features.data_ptr() + numpy.arange(len(features))[rows.numpy()] * features.stride(0) * FLOAT


@inner
def centre_tiles(rows: numpy.ndarray, offset: int, stride: int, centre: numpy.ndarray, tiles: int) -> None:
    """Copy rows, less the centre, into one tile for every `LANES` columns of each cell."""
    cells, width = centre.shape
    for row in range(len(rows)):
        tile, ahead = tiles + row * VECTOR, rows[min(row + ROWS_AHEAD, len(rows) - 1)] - rows[row]
        for cell in range(cells):
            source, middle = rows[row] + offset + cell * stride, simd.address(centre) + cell * width * FLOAT
            for column in range(0, width, LANES):
                count, step = min(LANES, width - column), column * FLOAT
                simd.prefetch_vector(source + ahead + step)
                store(tile, load_up_to(source + step, count) - load_up_to(middle + step, count))
                tile += LANES * VECTOR
