"""A few vectors times each cell's rows, or times their Gram matrix: all that an iteration in the rows' span reads."""

from torch import Tensor

from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import batched_product


def row_outputs(design: Design, vectors: Tensor, cells: Tensor | None = None) -> Tensor:
    """Each vector's product with each row: from [cells, k, width] to [cells, k, rows].

    cells: int64 indices into `design`, or None for all
    """
    return batched_product(vectors, (design if cells is None else design[cells]).floats().mT)


def row_combinations(design: Design, shares: Tensor, cells: Tensor | None = None) -> Tensor:
    """The sums of the rows, each times its share: from [cells, k, rows] to [cells, k, width]."""
    return batched_product(shares, (design if cells is None else design[cells]).floats())
