"""Four rows at a time meet every vector while they are in cache. BLAS, made for more vectors, takes twice as long."""

import math

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu.loops import launch, numeric, parallel, share_of
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.span import reference

Array = numpy.ndarray
Float = numpy.float32

_MIN_NUMBERS = 2**16  # in a cell of floats. Fewer are not worth loading compiled code for
_COLUMNS_TOGETHER = 64  # so that each is summed by the same instructions, whatever the number of threads


def row_outputs(design: Design, vectors: Tensor, cells: Tensor | None = None) -> Tensor:
    _, rows, width = design.values.shape
    is_suited = design.values.dtype == torch.float32 and rows * width >= _MIN_NUMBERS
    if design.units is None and not is_suited:
        return reference.row_outputs(design, vectors, cells)
    given, (values, chosen) = vectors.contiguous().numpy(), _arrays(design, cells)
    if given.shape[::2] != (len(chosen), width):
        raise ValueError("the vectors do not fit the design")
    outputs = numpy.empty((*given.shape[:2], rows), Float)
    launch(_run_outputs, values, chosen, given, outputs)
    if design.units is not None:
        outputs *= design.units.numpy()[chosen, None]
    return torch.from_numpy(outputs)


def row_combinations(design: Design, shares: Tensor, cells: Tensor | None = None) -> Tensor:
    if design.units is None:
        return reference.row_combinations(design, shares, cells)
    values, chosen = _arrays(design, cells)
    if shares.shape[::2] != (len(chosen), values.shape[1]):
        raise ValueError("the shares do not fit the design")
    scaled = numpy.multiply(shares.numpy(), design.units.numpy()[chosen, None], order="C")
    sums, threads = numpy.zeros((*scaled.shape[:2], values.shape[2]), Float), torch.get_num_threads()
    launch(_run_combinations, values, chosen, scaled, sums, threads // math.gcd(threads, len(chosen)))
    return torch.from_numpy(sums)


def _arrays(design: Design, cells: Tensor | None) -> tuple[Array, Array]:
    values = design.values.contiguous().numpy()
    every_cell = numpy.arange(len(values))
    return values, every_cell if cells is None else every_cell[cells.numpy()]


@parallel
def _run_outputs(workers: int, values: Array, cells: Array, vectors: Array, outputs: Array) -> None:
    tasks = len(cells) * ((values.shape[1] + 3) // 4)
    if workers == 1:
        _outputs(share_of(0, 1, tasks), values, cells, vectors, outputs)
    else:
        for worker in numba.prange(workers):
            _outputs(share_of(worker, workers, tasks), values, cells, vectors, outputs)


@numeric
def _outputs(tasks: range, values: Array, cells: Array, vectors: Array, outputs: Array) -> None:
    (_, rows, width), count = values.shape, vectors.shape[1]
    for task in tasks:
        cell, i = divmod(task, (rows + 3) // 4)
        matrix, (j, k, m) = values[cells[cell]], _other_rows(i, rows)
        first, second, third, fourth = matrix[i], matrix[j], matrix[k], matrix[m]
        for number in range(0, count - 1, 2):
            left, right, out = vectors[cell, number], vectors[cell, number + 1], outputs[cell, number:]
            a = b = c = d = e = f = g = h = Float(0)
            for column in range(width):
                w, x, y, z = Float(first[column]), Float(second[column]), Float(third[column]), Float(fourth[column])
                u, v = left[column], right[column]
                a, b, c, d = a + w * u, b + x * u, c + y * u, d + z * u
                e, f, g, h = e + w * v, f + x * v, g + y * v, h + z * v
            out[0, i], out[0, j], out[0, k], out[0, m] = a, b, c, d
            out[1, i], out[1, j], out[1, k], out[1, m] = e, f, g, h
        if count % 2:
            left, last = vectors[cell, count - 1], outputs[cell, count - 1]
            a = b = c = d = Float(0)
            for column in range(width):
                w, x, y, z = Float(first[column]), Float(second[column]), Float(third[column]), Float(fourth[column])
                u = left[column]
                a, b, c, d = a + w * u, b + x * u, c + y * u, d + z * u
            last[i], last[j], last[k], last[m] = a, b, c, d


@parallel
def _run_combinations(workers: int, values: Array, cells: Array, shares: Array, sums: Array, parts: int) -> None:
    if workers == 1:
        _combinations(share_of(0, 1, len(cells)), 1, values, cells, shares, sums)
    else:
        for worker in numba.prange(workers):
            _combinations(share_of(worker, workers, len(cells) * parts), parts, values, cells, shares, sums)


@numeric
def _combinations(tasks: range, parts: int, values: Array, cells: Array, shares: Array, sums: Array) -> None:
    """A task is a part of one cell's columns."""
    (_, rows, width), count = values.shape, shares.shape[1]
    step = (width + parts * _COLUMNS_TOGETHER - 1) // (parts * _COLUMNS_TOGETHER) * _COLUMNS_TOGETHER
    for task in tasks:
        cell, part = divmod(task, parts)
        matrix, own = values[cells[cell]], slice(part * step, (part + 1) * step)
        for i in range((rows + 3) // 4):
            j, k, m = _other_rows(i, rows)
            first, second = matrix[i][own], matrix[j][own]
            third, fourth = matrix[k][own], matrix[m][own]
            for number in range(0, count - 1, 2):
                a, b, c, d = _four_shares(shares[cell, number], i)
                e, f, g, h = _four_shares(shares[cell, number + 1], i)
                left, right = sums[cell, number][own], sums[cell, number + 1][own]
                for column in range(len(left)):
                    w, x, y, z = (
                        Float(first[column]),
                        Float(second[column]),
                        Float(third[column]),
                        Float(fourth[column]),
                    )
                    left[column] += w * a + x * b + y * c + z * d
                    right[column] += w * e + x * f + y * g + z * h
            if count % 2:
                (a, b, c, d), left = _four_shares(shares[cell, count - 1], i), sums[cell, count - 1][own]
                for column in range(len(left)):
                    w, x, y, z = (
                        Float(first[column]),
                        Float(second[column]),
                        Float(third[column]),
                        Float(fourth[column]),
                    )
                    left[column] += w * a + x * b + y * c + z * d


@numeric
def _other_rows(i: int, rows: int) -> tuple[int, int, int]:
    """One from each later quarter, since the processor fetches long runs best. Past the end, row `i` stands in."""
    quarter = (rows + 3) // 4
    j, k, m = i + quarter, i + 2 * quarter, i + 3 * quarter
    return j if j < rows else i, k if k < rows else i, m if m < rows else i


@numeric
def _four_shares(shares: Array, i: int) -> tuple[Float, Float, Float, Float]:
    (j, k, m), none = _other_rows(i, len(shares)), Float(0)
    return shares[i], shares[j] if j != i else none, shares[k] if k != i else none, shares[m] if m != i else none
