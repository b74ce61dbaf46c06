"""Projection on a CPU: each tile of rows is centred, turned and multiplied while the next is on its way."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.compiling import inner, parallel
from lingprobe_kernels.cpu.rows import centre_tiles, row_addresses, simd_readable
from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR
from lingprobe_kernels.cpu.threads import launch, share_of
from lingprobe_kernels.cpu.tile_product import multiply
from lingprobe_kernels.projection import reference

Array = numpy.ndarray

_COLUMNS_AT_ONCE = 1024  # a page of each row


def project(features: Tensor, rows: Tensor, centre: Tensor, slopes: Tensor) -> Tensor:
    if not simd_readable(features, centre) or slopes.dtype != torch.float32:
        return reference.project(features, rows, centre, slopes)
    if slopes.shape[::2] != centre.shape:
        raise ValueError("the slopes do not fit the features")
    outputs = numpy.empty((*slopes.shape[:2], -(-len(rows) // LANES) * LANES), numpy.float32)
    arrays = centre.contiguous().numpy(), slopes.contiguous().numpy(), outputs
    launch(_run, row_addresses(features, rows), features.stride(1) * FLOAT, *arrays)
    return torch.from_numpy(outputs[..., : len(rows)])


@parallel
def _run(workers: int, rows: Array, stride: int, centre: Array, slopes: Array, outputs: Array) -> None:
    if workers == 1:
        _work(share_of(0, 1, outputs.shape[2] // LANES), rows, stride, centre, slopes, outputs)
    else:
        for worker in numba.prange(workers):
            _work(share_of(worker, workers, outputs.shape[2] // LANES), rows, stride, centre, slopes, outputs)


@inner
def _work(blocks: range, rows: Array, stride: int, centre: Array, slopes: Array, outputs: Array) -> None:
    cells, count, width = slopes.shape
    tiled = (width + LANES - 1) // LANES * LANES
    together, out_stride = max(_COLUMNS_AT_ONCE // tiled, 1), outputs.shape[2] * FLOAT
    tiles, turned, sums = simd.aligned(together * tiled * LANES), simd.aligned(LANES**2), simd.aligned(count * LANES)
    right = simd.address(turned)
    for block in blocks:
        own = rows[block * LANES : (block + 1) * LANES]
        for first in range(0, cells, together):
            centre_tiles(own, first * stride, stride, centre[first : first + together], simd.address(tiles))
            for cell in range(first, min(first + together, cells)):
                sums[:] = 0
                for column in range(0, width, LANES):
                    tile = simd.address(tiles) + ((cell - first) * tiled + column) * VECTOR
                    left = simd.address(slopes) + (cell * count * width + column) * FLOAT
                    depth = min(LANES, width - column)
                    simd.transpose(tile, right, len(own), depth)
                    multiply(simd.address(sums), VECTOR, left, width * FLOAT, right, count, depth, tile, 0)
                out = simd.address(outputs) + cell * count * out_stride + block * VECTOR
                for output in range(count):
                    simd.store(out + output * out_stride, simd.load(simd.address(sums) + output * VECTOR))
    for buffer in (tiles, turned, sums):
        simd.keep(buffer)
