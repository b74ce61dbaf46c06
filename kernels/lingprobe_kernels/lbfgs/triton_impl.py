"""One program for each cell, which walks its parameters a few times. A barrier parts each write from the next read."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import on_device_of
from lingprobe_kernels.lbfgs import reference
from lingprobe_kernels.lbfgs.reference import LbfgsState

# Beyond this, one multiprocessor would take longer over a cell than torch's many launches do.
_MAX_PARAMETERS = 2**18
_MEMORY = tl.constexpr(reference.MEMORY)
_SLOTS = tl.constexpr(triton.next_power_of_2(reference.MEMORY))
_SUFFICIENT_DECREASE = tl.constexpr(reference.SUFFICIENT_DECREASE)
_LOSS_NOISE = tl.constexpr(reference.LOSS_NOISE)
_MIN_CURVATURE = tl.constexpr(reference.MIN_CURVATURE)
_BLOCK_CLASSES = tl.constexpr(16)
# Neither a grid's shape nor the alignment that follows from it may cause a compilation.
_UNSPECIALISED = [*LbfgsState._fields, "classes", "columns", "loss", "new_gradient", "max_iter"]


def lbfgs_record(state: LbfgsState, loss: Tensor, gradient: Tensor) -> None:
    if state.steps.shape[2] > _MAX_PARAMETERS:
        return reference.lbfgs_record(state, loss, gradient)
    return _launch(_record, state, loss=loss.contiguous(), new_gradient=gradient.contiguous())


def lbfgs_propose(state: LbfgsState, tolerance: float, max_iter: int) -> None:
    if state.steps.shape[2] > _MAX_PARAMETERS:
        return reference.lbfgs_propose(state, tolerance, max_iter)
    return _launch(_propose, state, tolerance=float(tolerance), max_iter=int(max_iter))


def _launch(kernel: Any, state: LbfgsState, **arguments: object) -> None:
    count, classes, columns = state.point.shape
    warps = 8 if classes * columns <= 8192 else 16
    used = {name: own for name, own in state._asdict().items() if name in kernel.arg_names}
    with on_device_of(state.point):
        kernel[(count,)](
            **used,
            **arguments,
            classes=classes,
            columns=columns,
            BLOCK=64 * warps,
            num_warps=warps,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _record(
    loss: tl.tensor,
    new_gradient: tl.tensor,
    cells: tl.tensor,
    l2: tl.tensor,
    point: tl.tensor,
    gradient: tl.tensor,
    step: tl.tensor,
    trial: tl.tensor,
    centres: tl.tensor,
    diagonal: tl.tensor,
    steps: tl.tensor,
    changes: tl.tensor,
    curvatures: tl.tensor,
    inverse: tl.tensor,
    value: tl.tensor,
    scale: tl.tensor,
    step_length: tl.tensor,
    iterations: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cell, size = tl.program_id(0).to(tl.int64), classes * columns
    if tl.load(cells + cell) < 0:
        return
    own, penalty, iteration = cell * size, tl.load(l2 + cell), tl.load(iterations + cell) + 1
    earlier_value, length, slot = tl.load(value + cell), tl.load(step_length + cell), iteration % _MEMORY
    steps, change = steps + own * _MEMORY, changes + own * _MEMORY + slot * size

    squares, slopes, final_slopes = _zeros(BLOCK), _zeros(BLOCK), _zeros(BLOCK)
    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        penalised = tl.load(trial + own + p, (p < size) & (p % columns != columns - 1), 0.0)
        tried = tl.load(step + own + p, p < size, 0.0)
        squares += penalised * penalised
        slopes += tl.load(gradient + own + p, p < size, 0.0) * tried
        final_slopes += (tl.load(new_gradient + own + p, p < size, 0.0) + penalty * penalised) * tried
    new_value = tl.load(loss + cell) + (penalty / 2 * tl.sum(squares)).to(tl.float64)
    rise, slope, final_slope = (new_value - earlier_value).to(tl.float32), tl.sum(slopes), tl.sum(final_slopes)
    accepted = (rise <= _SUFFICIENT_DECREASE * slope) | ((rise <= _LOSS_NOISE) & (final_slope <= -0.8 * slope))
    tl.debug_barrier()

    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        moved = p < tl.where(accepted, size, 0)  # a rejected step is remembered as zeros
        reached = tl.load(trial + own + p, moved, 0.0)
        found = tl.load(new_gradient + own + p, moved, 0.0) + tl.where(p % columns != columns - 1, penalty * reached, 0)
        tl.store(steps + slot * size + p, tl.load(step + own + p, moved, 0.0), p < size)
        tl.store(change + p, found - tl.load(gradient + own + p, moved, 0.0), p < size)
        tl.store(gradient + own + p, found, moved)
        tl.store(point + own + p, reached, moved)
    tl.debug_barrier()

    expected = _zeros(BLOCK)  # change · preconditioner · change
    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        intercepts = tl.load(change + p - p % columns + columns - 1, p < size, 0.0)
        centred = tl.load(change + p, p < size, 0.0) - intercepts * tl.load(centres + own + p, p < size, 0.0)
        expected += centred * centred * tl.load(diagonal + own + p, p < size, 0.0)
    overlaps, here = _dots(steps, change, size, BLOCK), tl.arange(0, _SLOTS) == slot
    curvature = tl.sum(tl.where(here, overlaps, 0.0))
    usable = curvature > _MIN_CURVATURE
    reciprocal = tl.where(usable, 1 / tl.where(usable, curvature, 1.0), 0.0)
    places, inside = _triangle(inverse, cell)
    kept = tl.where(here[:, None] | here[None, :], 0.0, tl.load(places, inside, 0.0))
    column = tl.where(here, 1.0, -tl.sum(kept * overlaps[None, :], 1)) * reciprocal
    tl.debug_barrier()

    tl.store(places, tl.where(here[None, :], column[:, None], kept), inside)
    tl.store(curvatures + cell * _MEMORY + slot, curvature)
    tl.store(scale + cell, curvature / tl.where(usable, tl.sum(expected), 1.0), usable)
    tl.store(value + cell, new_value, accepted)
    tl.store(iterations + cell, iteration)
    parabola_minimum = slope / (2 * (slope - rise))
    shortened = length * tl.where(parabola_minimum > 0.05, tl.minimum(parabola_minimum, 0.5), 0.05)
    tl.store(step_length + cell, tl.where(accepted, 1.0, shortened))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _propose(
    cells: tl.tensor,
    point: tl.tensor,
    gradient: tl.tensor,
    step: tl.tensor,
    trial: tl.tensor,
    centres: tl.tensor,
    diagonal: tl.tensor,
    steps: tl.tensor,
    changes: tl.tensor,
    curvatures: tl.tensor,
    inverse: tl.tensor,
    scale: tl.tensor,
    step_length: tl.tensor,
    gap: tl.tensor,
    iterations: tl.tensor,
    earlier_iterations: tl.tensor,
    converged: tl.tensor,
    tolerance: tl.tensor,
    max_iter: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Until the last pass, `step` and `trial` serve as scratch."""
    cell, size, m = tl.program_id(0).to(tl.int64), classes * columns, tl.arange(0, _SLOTS)
    if tl.load(cells + cell) < 0:
        return
    own, earlier_gap, length = cell * size, tl.load(gap + cell), tl.load(step_length + cell)
    gradient, step, trial = gradient + own, step + own, trial + own
    steps, changes = steps + own * _MEMORY, changes + own * _MEMORY
    places, inside = _triangle(inverse, cell)
    triangle = tl.load(places, inside, 0.0)

    shares = tl.sum(triangle * _dots(steps, gradient, size, BLOCK)[None, :], 1)
    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        rest = tl.load(gradient + p, p < size, 0.0) - tl.sum(shares[:, None] * _history(changes, p, size), 0)
        tl.store(trial + p, rest, p < size)
    tl.debug_barrier()
    _precondition(trial, step, centres + own, diagonal + own, tl.load(scale + cell), classes, columns, BLOCK)
    tl.debug_barrier()

    wanted = shares * tl.load(curvatures + cell * _MEMORY + m, m < _MEMORY, 0.0) - _dots(changes, trial, size, BLOCK)
    corrections, slopes = tl.sum(wanted[:, None] * triangle, 0), _zeros(BLOCK)
    tl.debug_barrier()
    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        ascent = tl.load(trial + p, p < size, 0.0) + tl.sum(corrections[:, None] * _history(steps, p, size), 0)
        slopes += tl.load(gradient + p, p < size, 0.0) * ascent
        tl.store(step + p, -length * ascent, p < size)
        tl.store(trial + p, tl.load(point + own + p, p < size, 0.0) - length * ascent, p < size)

    iteration = tl.load(iterations + cell)
    spent = (tl.load(earlier_iterations + cell) + iteration).to(tl.float32)
    estimate = tl.abs(tl.sum(slopes)) / 2 * (40 + 3 * spent)
    floor = earlier_gap * tl.minimum(1 - 30 / tl.maximum(spent, 30.0), 0.8)
    bound = tl.where(floor > estimate, floor, estimate)  # a NaN estimate stays, and never converges
    tl.store(gap + cell, bound)
    tl.store(converged + cell, bound < tolerance)
    tl.store(cells + cell, -1, (bound < tolerance) | (iteration >= max_iter))


@triton.jit
def _precondition(
    vector: tl.tensor,
    scratch: tl.tensor,
    centres: tl.tensor,
    diagonal: tl.tensor,
    scale: tl.tensor,
    classes: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`vector`, [classes, columns], in place."""
    BLOCK_COLUMNS: tl.constexpr = BLOCK // 4
    for first_class in range(0, classes, _BLOCK_CLASSES):
        c = first_class + tl.arange(0, _BLOCK_CLASSES)
        last = c * columns + columns - 1
        intercepts = tl.load(vector + last, c < classes, 0.0)
        shifts = tl.zeros((_BLOCK_CLASSES, BLOCK_COLUMNS), tl.float32)
        for first_column in range(0, columns - 1, BLOCK_COLUMNS):
            p, inside = _tile(c, classes, first_column + tl.arange(0, BLOCK_COLUMNS), columns - 1, columns)
            centre = tl.load(centres + p, inside, 0.0)
            own = (tl.load(vector + p, inside, 0.0) - intercepts[:, None] * centre) * tl.load(diagonal + p, inside, 0.0)
            shifts += own * centre
            tl.store(scratch + p, own, inside)
        tl.store(
            scratch + last, intercepts * tl.load(diagonal + last, c < classes, 0.0) - tl.sum(shifts, 1), c < classes
        )
    tl.debug_barrier()
    for first_column in range(0, columns, BLOCK_COLUMNS):
        d, totals = first_column + tl.arange(0, BLOCK_COLUMNS), _zeros(BLOCK_COLUMNS)
        for first_class in range(0, classes, _BLOCK_CLASSES):
            p, inside = _tile(first_class + tl.arange(0, _BLOCK_CLASSES), classes, d, columns, columns)
            totals += tl.sum(tl.load(scratch + p, inside, 0.0), 0)
        for first_class in range(0, classes, _BLOCK_CLASSES):
            p, inside = _tile(first_class + tl.arange(0, _BLOCK_CLASSES), classes, d, columns, columns)
            tl.store(vector + p, (tl.load(scratch + p, inside, 0.0) - totals[None, :] / classes) * scale, inside)


@triton.jit
def _tile(c: tl.tensor, classes: tl.tensor, d: tl.tensor, stop: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    return c[:, None] * columns + d[None, :], (c < classes)[:, None] & (d < stop)[None, :]


@triton.jit
def _triangle(inverse: tl.tensor, cell: tl.tensor) -> tuple[tl.tensor, ...]:
    m = tl.arange(0, _SLOTS)
    places, inside = _tile(m, _MEMORY, m, _MEMORY, _MEMORY)
    return inverse + cell * _MEMORY * _MEMORY + places, inside


@triton.jit
def _history(ring: tl.tensor, p: tl.tensor, size: tl.tensor) -> tl.tensor:
    places, inside = _tile(tl.arange(0, _SLOTS), _MEMORY, p, size, size)
    return tl.load(ring + places, inside, 0.0)


@triton.jit
def _dots(ring: tl.tensor, vector: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of `vector` with each slot of the ring."""
    products = tl.zeros((_SLOTS, BLOCK), tl.float32)
    for start in range(0, size, BLOCK):
        p = start + tl.arange(0, BLOCK)
        products += _history(ring, p, size) * tl.load(vector + p, p < size, 0.0)[None, :]
    return tl.sum(products, 1)


@triton.jit
def _zeros(COUNT: tl.constexpr) -> tl.tensor:
    return tl.zeros((COUNT,), tl.float32)
