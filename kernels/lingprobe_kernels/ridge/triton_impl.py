"""Moments in one read of the features, and each small system solved in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import Blocks, block_for, load_centred, on_device_of, split_rows
from lingprobe_kernels.ridge import torch_impl

_BLOCK_TARGETS = 16
_ROWS_PER_FP32_SUM = 4096
_MAX_WIDTH = 128
_MAX_TARGETS = 8


def blocks_for() -> Blocks:
    return Blocks(rows=32, warps=4, stages=2)


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if centre.dtype != torch.float32 or not has_triton_products(centre.device):
        return torch_impl.moments(features, rows, centre, targets)
    (cells, width), count = centre.shape, targets.shape[1]
    block, blocks = block_for(width, 64), blocks_for()
    tiles = triton.cdiv(width, block)
    # Past the first block of targets, which rides along with the diagonal tiles, each takes a column of programs.
    columns = tiles + triton.cdiv(count, _BLOCK_TARGETS) - 1
    # Wide cells get longer splits, or the partial sums would outgrow the activations.
    splits, split_size = split_rows(
        len(rows), cells * tiles * columns, blocks.rows, max(256, 4 * width), max(_ROWS_PER_FP32_SUM, 16 * width)
    )
    gram, cross = centre.new_empty(cells, splits, width, width), centre.new_empty(cells, splits, width, count)
    with on_device_of(features):
        _moments[(cells * tiles * columns, splits)](
            features,
            *features.stride(),
            rows=rows.contiguous(),
            centre=centre.contiguous(),
            targets=targets.contiguous(),
            gram=gram,
            cross=cross,
            row_count=len(rows),
            split_size=split_size,
            target_count=count,
            columns=columns,
            WIDTH=width,
            BLOCK=block,
            BLOCK_ROWS=blocks.rows,
            BLOCK_TARGETS=_BLOCK_TARGETS,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            enable_fp_fusion=True,
        )
    return gram.sum(1, dtype=torch.float64), cross.sum(1, dtype=torch.float64)


@triton.jit(do_not_specialize=["rows", "targets", "row_count", "split_size", "target_count", "columns"])
def _moments(
    features: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    feature_stride: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    targets: tl.tensor,
    gram: tl.tensor,
    cross: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    target_count: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TARGETS: tl.constexpr,
) -> None:
    """One tile of one cell's sums over one split of the rows. Tiles below the diagonal are mirror images."""
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program, split = tl.program_id(0), tl.program_id(1)
    cell = (program // (TILES * columns)).to(tl.int64)
    tile_row, tile_column = program // columns % TILES, program % columns
    i = tile_row * BLOCK + tl.arange(0, BLOCK)
    j = tile_column * BLOCK + tl.arange(0, BLOCK)
    k = tl.maximum(tile_column - TILES + 1, 0) * BLOCK_TARGETS + tl.arange(0, BLOCK_TARGETS)
    features += cell * cell_stride
    centre += cell * WIDTH
    first, stop = split * split_size, tl.minimum((split + 1) * split_size, row_count)
    out_row = (cell * tl.num_programs(1) + split) * WIDTH
    products = tl.zeros((BLOCK, BLOCK), tl.float32)

    if tile_column == tile_row or tile_column >= TILES:
        with_targets = tl.zeros((BLOCK, BLOCK_TARGETS), tl.float32)
        for start in range(first, stop, BLOCK_ROWS):
            n = start + tl.arange(0, BLOCK_ROWS)
            x = load_centred(features, row_stride, feature_stride, rows, centre, n, stop, i, WIDTH)  # [rows, BLOCK]
            wanted = (n < stop)[:, None] & (k < target_count)[None, :]
            y = tl.load(targets + n.to(tl.int64)[:, None] * target_count + k[None, :], wanted, 0.0)
            products = tl.dot(tl.trans(x), x, products, input_precision="tf32x3")
            with_targets = tl.dot(tl.trans(x), y, with_targets, input_precision="tf32x3")
        inside = (i < WIDTH)[:, None] & (k < target_count)[None, :]
        tl.store(cross + (out_row + i)[:, None] * target_count + k[None, :], with_targets, inside)
    elif tile_column > tile_row:
        for start in range(first, stop, BLOCK_ROWS):
            n = start + tl.arange(0, BLOCK_ROWS)
            left = load_centred(features, row_stride, feature_stride, rows, centre, n, stop, i, WIDTH)
            right = load_centred(features, row_stride, feature_stride, rows, centre, n, stop, j, WIDTH)
            products = tl.dot(tl.trans(left), right, products, input_precision="tf32x3")

    in_gram = (i < WIDTH)[:, None] & (j < WIDTH)[None, :]
    if tile_column >= tile_row:
        tl.store(gram + (out_row + i)[:, None] * WIDTH + j[None, :], products, in_gram)
    if tile_column > tile_row:
        tl.store(gram + (out_row + j)[None, :] * WIDTH + i[:, None], products, in_gram)


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    (cells, width, targets), count = cross.shape, penalties.shape[1]
    # Each target has programs of its own, which is quickest for a few and wasteful for many.
    if width > _MAX_WIDTH or targets > _MAX_TARGETS:
        return torch_impl.ridge_solve(gram, cross, penalties)
    block = block_for(width, _MAX_WIDTH)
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
