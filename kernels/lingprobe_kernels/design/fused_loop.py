"""Standardising on a CPU, into int16: half the bytes of fp32, twice its products per cycle, and finer than fp16."""

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.centring import centred_pieces
from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.compiling import inner, parallel
from lingprobe_kernels.cpu.rows import ROWS_AHEAD, row_addresses, simd_readable
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, load, load_up_to, splat, store
from lingprobe_kernels.cpu.threads import launch, share_of
from lingprobe_kernels.design import reference
from lingprobe_kernels.design.reference import Design

Array = numpy.ndarray

# A row's unit is such that no span of its columns has a norm above `LONGEST`, which bounds the int32 sums.
SPAN, LONGEST = 2 * LANES, 32700.0
_ROWS_PER_SUM = 16  # in fp32, before they are added up in fp64


def variances(features: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
    if not simd_readable(features, centre):
        return reference.variances(features, rows, centre)
    sums = numpy.zeros((torch.get_num_threads(), 2, len(centre), -(-centre.shape[1] // LANES) * LANES))
    launch(_run_sums, row_addresses(features, rows), features.stride(1) * FLOAT, centre.contiguous().numpy(), sums)
    means, squares = torch.from_numpy(sums.sum(0))[..., : centre.shape[1]] / len(rows)
    return squares - means.square()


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
