"""Ridge systems solved in fp32, and then corrected once by residuals that come from the features themselves."""

from collections.abc import Callable

from torch import Tensor

from lingprobe_kernels import factorised, solved

# The correction is as inexact as the solution was, so what remains is about the square of this.
_LARGEST_CORRECTION = 0.03


def refined_solution(
    matrix: Tensor, l2: Tensor, sides: Tensor, residual: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """(matrix + l2 · I)⁻¹ sides in fp64, and for each cell whether it is accurate. `matrix` is overwritten.

    `residual(x)` is sides - matrix · x, without the rounding that the matrix holds.
    """
    factor = factorised(matrix, l2)
    rough = solved(factor, sides)
    correction = solved(factor, residual(rough) - l2[:, None, None] * rough)
    return rough + correction, (correction.norm(dim=1) <= _LARGEST_CORRECTION * rough.norm(dim=1)).all(1)
