"""Moments on a CPU: neighbouring cells are read together, and only one triangle of tiles is multiplied."""

import math
from functools import reduce

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.loops import inner, launch, parallel
from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR
from lingprobe_kernels.cpu.tiles import centre_tiles, multiply, row_addresses, simd_readable
from lingprobe_kernels.ridge import torch_impl

Array = numpy.ndarray

_COLUMNS_AT_ONCE = 1024  # a page of each row; also the widest cell whose sums stay near the core
_ROWS_PER_SUM = 4096  # in fp32, before they are added up in fp64
_MIN_ROWS_PER_TASK = 8 * LANES


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    (cells, width), count = centre.shape, targets.shape[1]
    if not simd_readable(features, centre) or max(width, count) > _COLUMNS_AT_ONCE:
        return torch_impl.moments(features, rows, centre, targets)
    if len(targets) != len(rows):
        raise ValueError("the targets do not fit the rows")
    tiled, threads = -(-width // LANES) * LANES, torch.get_num_threads()
    together = min(_COLUMNS_AT_ONCE // tiled, cells)
    shares = max(min(threads // math.gcd(threads, -(-cells // together)), len(rows) // _MIN_ROWS_PER_TASK), 1)
    # Rows 0 to width of each cell's sums are the Gram matrix's lower tiles, and the rest are the targets'.
    sums = numpy.zeros((shares, cells, width + count, tiled))
    arrays = (tensor.contiguous().numpy() for tensor in (centre, targets.T))
    launch(_run, row_addresses(features, rows), *arrays, features.stride(1) * FLOAT, together, sums)
    total = reduce(Tensor.add_, torch.from_numpy(sums))[..., :width]
    for start in range(LANES, width, LANES):
        total[:, :start, start : start + LANES] = total[:, start : min(start + LANES, width), :start].mT
    return total[:, :width], total[:, width:].mT


@parallel
def _run(
    workers: int, rows: Array, centre: Array, targets: Array, cell_stride: int, together: int, sums: Array
) -> None:
    if workers == 1:
        _work(numpy.int64(0), workers, rows, centre, targets, cell_stride, together, sums)
    else:
        for worker in numba.prange(workers):
            _work(numpy.int64(worker), workers, rows, centre, targets, cell_stride, together, sums)


@inner
def _work(
    worker: numpy.int64,
    workers: int,
    rows: Array,
    centre: Array,
    targets: Array,
    stride: int,
    together: int,
    sums: Array,
) -> None:
    """One worker's tasks. A task is a share of the rows of a few cells."""
    shares, cells, height, tiled = sums.shape
    for task in range(worker, shares * ((cells + together - 1) // together), workers):
        share, first = task % shares, task // shares * together
        own, end = centre[first : first + together], (share + 1) * len(rows) // shares
        scratch = simd.aligned(((together + 1) * LANES + together * height) * tiled)
        tiles, turned = simd.address(scratch), simd.address(scratch) + together * tiled * VECTOR
        partial = scratch[(together + 1) * LANES * tiled :][: len(own) * height * tiled]
        total = sums[share, first : first + together].ravel()
        for start in range(share * len(rows) // shares, end, _ROWS_PER_SUM):
            for row in range(start, min(start + _ROWS_PER_SUM, end), LANES):
                depth = min(LANES, end - row)
                centre_tiles(rows[row : row + depth], first * stride, stride, own, tiles)
                for cell in range(len(own)):
                    out = simd.address(partial) + cell * height * tiled * FLOAT
                    _add_products(out, tiles + cell * tiled * VECTOR, turned, own.shape[1], targets, row, depth)
            for index in range(len(partial)):
                total[index] += partial[index]
                partial[index] = 0


@inner
def _add_products(out: int, tiles: int, turned: int, width: int, targets: Array, row: int, depth: int) -> None:
    """Add one cell's tiles, which hold `depth` rows from `row` on, to its sums."""
    stride = (width + LANES - 1) // LANES * VECTOR
    labels, label_stride = simd.address(targets) + row * FLOAT, targets.shape[1] * FLOAT
    for column in range(0, width, LANES):
        tile, count = tiles + column * VECTOR, min(LANES, width - column)
        simd.transpose(tile, turned, depth, count)
        for earlier in range(0, column + 1, LANES):
            other = tiles + earlier * VECTOR
            multiply(out + column * stride + earlier * FLOAT, stride, turned, VECTOR, other, count, depth, other, 0)
        multiply(
            out + width * stride + column * FLOAT, stride, labels, label_stride, tile, len(targets), depth, tile, 0
        )
