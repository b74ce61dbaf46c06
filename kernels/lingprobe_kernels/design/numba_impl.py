"""On a CPU the design is int16: half the bytes of fp32, twice its products per cycle, and finer than fp16."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.loops import inner, launch, parallel, share_of
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, VECTOR, load, load_up_to, splat, store
from lingprobe_kernels.cpu.tiles import LONGEST, ROWS_AHEAD, SPAN, centre_tiles, multiply, row_addresses, simd_readable
from lingprobe_kernels.design import reference
from lingprobe_kernels.design.reference import Design, centred_pieces

Array = numpy.ndarray

_ROWS_PER_SUM = 16  # in fp32, before they are added up in fp64
_COLUMNS_AT_ONCE = 1024  # a page of each row


def variances(features: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
    return means_and_variances(features, rows, centre)[1]


def means_and_variances(features: Tensor, rows: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    if not simd_readable(features, centre):
        return reference.means_and_variances(features, rows, centre)
    sums = numpy.zeros((torch.get_num_threads(), 2, len(centre), -(-centre.shape[1] // LANES) * LANES))
    launch(_run_sums, row_addresses(features, rows), features.stride(1) * FLOAT, centre.contiguous().numpy(), sums)
    means, squares = torch.from_numpy(sums.sum(0))[..., : centre.shape[1]] / len(rows)
    return means, squares - means.square()


def standardise(features: Tensor, rows: Tensor, centre: Tensor, scale: Tensor, design: Design) -> None:
    if design.units is None:
        reference.standardise(features, rows, centre, scale, design)
    elif simd_readable(features, centre):
        if scale.shape != centre.shape or design.values.shape != (len(centre), len(rows), centre.shape[1]):
            raise ValueError("the scale or the design do not fit the features")
        arrays = centre.contiguous(), scale.contiguous(), design.values, design.units
        launch(_run_rounding, row_addresses(features, rows), features.stride(1) * FLOAT, *(a.numpy() for a in arrays))
    else:
        zeros = torch.zeros_like(centre, dtype=torch.float32)
        for part, piece in centred_pieces(features, rows, centre):
            every_row = torch.arange(len(piece), device=piece.device)
            standardise(piece.mul_(scale).float(), every_row, zeros, zeros + 1, design[:, part])


@parallel
def _run_sums(workers: int, rows: Array, stride: int, centre: Array, sums: Array) -> None:
    if workers == 1:
        _add_up(rows, stride, centre, sums[0])
    else:
        for worker in numba.prange(workers):
            own = share_of(worker, workers, -(-len(rows) // _ROWS_PER_SUM))  # whole fp32 sums, whatever the threads
            _add_up(rows[own.start * _ROWS_PER_SUM : own.stop * _ROWS_PER_SUM], stride, centre, sums[worker])


@inner
def _add_up(rows: Array, stride: int, centre: Array, sums: Array) -> None:
    (cells, width), partial = centre.shape, numpy.zeros(sums.size, numpy.float32)
    total, squares = sums.ravel(), sums[0].size * FLOAT
    for row in range(len(rows)):
        out, ahead = simd.address(partial), rows[min(row + ROWS_AHEAD, len(rows) - 1)]
        for cell in range(cells):
            for column in range(0, width, LANES):
                offset, count = cell * stride + column * FLOAT, min(LANES, width - column)
                simd.prefetch_vector(ahead + offset)
                middle = load_up_to(simd.address(centre) + (cell * width + column) * FLOAT, count)
                value = load_up_to(rows[row] + offset, count) - middle
                store(out, load(out) + value)
                store(out + squares, simd.multiply_add(value, value, load(out + squares)))
                out += simd.VECTOR
        if (row + 1) % _ROWS_PER_SUM == 0 or row + 1 == len(rows):
            for index in range(len(partial)):
                total[index] += partial[index]
                partial[index] = 0


@parallel
def _run_rounding(
    workers: int, rows: Array, stride: int, centre: Array, scale: Array, values: Array, units: Array
) -> None:
    if workers == 1:
        _round_rows(share_of(0, 1, len(rows)), rows, stride, centre, scale, values, units)
    else:
        for worker in numba.prange(workers):
            _round_rows(share_of(worker, workers, len(rows)), rows, stride, centre, scale, values, units)


@inner
def _round_rows(own: range, rows: Array, stride: int, centre: Array, scale: Array, values: Array, units: Array) -> None:
    cells, width = centre.shape
    buffer = numpy.zeros(width + LANES, numpy.float32)
    for row in own:
        ahead = rows[min(row + ROWS_AHEAD, len(rows) - 1)]
        for cell in range(cells):
            longest = numpy.float32(1e-20)
            for first in range(0, width, SPAN):
                squares = splat(0.0)
                for column in range(first, min(first + SPAN, width), LANES):
                    offset, count = cell * stride + column * FLOAT, min(LANES, width - column)
                    simd.prefetch_vector(ahead + offset)
                    place = (cell * width + column) * FLOAT
                    value = load_up_to(rows[row] + offset, count) - load_up_to(simd.address(centre) + place, count)
                    value = value * load_up_to(simd.address(scale) + place, count)
                    store(simd.address(buffer) + column * FLOAT, value)
                    squares = simd.multiply_add(value, value, squares)
                longest = max(longest, simd.lane_sum(squares))
            units[cell, row] = unit = numpy.sqrt(longest) / numpy.float32(LONGEST)
            out = simd.address(values) + cell * values.strides[0] + row * values.strides[1]
            for column in range(0, width, LANES):
                value = load(simd.address(buffer) + column * FLOAT) * splat(numpy.float32(1) / unit)
                if column + LANES <= width:
                    simd.store_int16(out + column * SHORT, value)
                else:
                    store(simd.address(buffer), value)
                    for lane in range(width - column):
                        values[cell, row, column + lane] = numpy.rint(buffer[lane])
    simd.keep(buffer)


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
