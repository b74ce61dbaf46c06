import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import block_for, on_device_of
from lingprobe_kernels.ridge import tuned

_WIDEST_IN_REGISTERS = 128
_MOST_TARGETS = 8


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    (cells, width, targets), count = cross.shape, penalties.shape[1]
    # Each target has programs of its own, which is quickest for a few and wasteful for many.
    if width > _WIDEST_IN_REGISTERS or targets > _MOST_TARGETS:
        return tuned.ridge_solve(gram, cross, penalties)
    block = block_for(width, _WIDEST_IN_REGISTERS)
    solutions = gram.new_empty(cells, count, width, targets)
    with on_device_of(gram):
        _ridge_solve[(cells * count, targets)](
            gram=gram.contiguous(),
            cross=cross.contiguous(),
            penalties=penalties.contiguous(),
            solutions=solutions,
            penalty_count=count,
            target_count=targets,
            WIDTH=width,
            HALF=block // 2,
            num_warps=block // 16,
            enable_fp_fusion=True,
        )
    return solutions


@triton.jit(do_not_specialize=["penalty_count", "target_count"])
def _ridge_solve(
    gram: tl.tensor,
    cross: tl.tensor,
    penalties: tl.tensor,
    solutions: tl.tensor,
    penalty_count: tl.tensor,
    target_count: tl.tensor,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Gauss-Jordan elimination of one system in registers. A positive definite one needs no pivoting.

    The matrix is held as three quarters, since the fourth mirrors `corner` and would not fit.
    """
    system = tl.program_id(0).to(tl.int64)
    gram += system // penalty_count * WIDTH * WIDTH
    cross += system // penalty_count * WIDTH * target_count
    solutions += system * WIDTH * target_count
    top = tl.arange(0, HALF)
    bottom, k = HALF + top, tl.program_id(1)
    ridge = tl.where(top[:, None] == top[None, :], tl.load(penalties + system), 0.0)
    upper = _quarter(gram, top, top, WIDTH) + ridge
    corner = _quarter(gram, top, bottom, WIDTH)
    lower = _quarter(gram, bottom, bottom, WIDTH) + ridge
    upper_side = tl.load(cross + top * target_count + k, top < WIDTH, 0.0)
    lower_side = tl.load(cross + bottom * target_count + k, bottom < WIDTH, 0.0)
    upper_scale, lower_scale = tl.zeros_like(upper_side), tl.zeros_like(upper_side)

    for step in range(min(HALF, WIDTH)):
        here = top == step
        row = tl.sum(tl.where(here[:, None], corner, 0.0), 0)
        upper, upper_side, multiples, reciprocal, side = _eliminate(upper, upper_side, here)
        corner -= multiples[:, None] * row[None, :]
        lower -= (row * reciprocal)[:, None] * row[None, :]
        lower_side -= row * reciprocal * side
        upper_scale = tl.where(here, reciprocal, upper_scale)
    for step in range(WIDTH - HALF):
        here = top == step
        lower, lower_side, multiples, reciprocal, side = _eliminate(lower, lower_side, here)
        lower_scale = tl.where(here, reciprocal, lower_scale)

    lower_side *= lower_scale
    upper_side = (upper_side - tl.sum(corner * lower_side[None, :], 1)) * upper_scale
    tl.store(solutions + top * target_count + k, upper_side, top < WIDTH)
    tl.store(solutions + bottom * target_count + k, lower_side, bottom < WIDTH)


@triton.jit
def _quarter(gram: tl.tensor, i: tl.tensor, j: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(gram + i[:, None] * WIDTH + j[None, :], (i < WIDTH)[:, None] & (j < WIDTH)[None, :], 0.0)


@triton.jit
def _eliminate(matrix: tl.tensor, sides: tl.tensor, here: tl.tensor) -> tuple[tl.tensor, ...]:
    """Clear the column marked `here`. What is left of the matrix is symmetric, so it serves as the row too."""
    column = tl.sum(tl.where(here[None, :], matrix, 0.0), 1)
    pivot, side = tl.sum(tl.where(here, column, 0.0)), tl.sum(tl.where(here, sides, 0.0))
    reciprocal = 1.0 / tl.where(pivot > 0, pivot, float("nan"))
    multiples = tl.where(here, 0.0, column * reciprocal)
    return matrix - multiples[:, None] * column[None, :], sides - multiples * side, multiples, reciprocal, side
