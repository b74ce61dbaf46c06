"""Each operation is one read of the raw features."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.design import reference
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import block_for, load_centred, load_rows, on_device_of, split_rows

_BLOCK_ROWS, _MAX_BLOCK = 32, 64
_ROWS_PER_FP32_SUM = 4096
_PROJECTED_ROWS, _BLOCK_OUTPUTS = 64, 32


def variances(features: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
    if centre.dtype != torch.float32:
        return reference.variances(features, rows, centre)
    cells, width = centre.shape
    block = block_for(width, _MAX_BLOCK)
    programs = cells * triton.cdiv(width, block)
    splits, split_size = split_rows(len(rows), programs, _BLOCK_ROWS, 256, _ROWS_PER_FP32_SUM)
    sums = centre.new_empty(splits, cells, 2, width)
    with on_device_of(features):
        _sums[(programs, splits)](
            features,
            *features.stride(),
            rows=rows.contiguous(),
            centre=centre.contiguous(),
            sums=sums,
            row_count=len(rows),
            split_size=split_size,
            WIDTH=width,
            BLOCK=block,
            BLOCK_ROWS=_BLOCK_ROWS,
            enable_fp_fusion=True,
        )
    means, squares = sums.sum(0, dtype=torch.float64).div_(len(rows)).unbind(1)
    return torch.addcmul(squares, means, means, value=-1)


def standardise(features: Tensor, rows: Tensor, centre: Tensor, scale: Tensor, design: Design) -> None:
    (cells, width), out = centre.shape, design.values
    if centre.dtype != torch.float32 or not out.is_floating_point():
        return reference.standardise(features, rows, centre, scale, design)
    if not out[0].is_contiguous() or out.shape != (cells, len(rows), width) or scale.shape != centre.shape:
        raise ValueError("each cell's design must be contiguous, and it and the scale must fit the features")
    block = block_for(width, _MAX_BLOCK)
    with on_device_of(features):
        _standardise[(cells * triton.cdiv(width, block) * triton.cdiv(len(rows), _BLOCK_ROWS),)](
            features,
            *features.stride(),
            rows=rows.contiguous(),
            centre=centre.contiguous(),
            scale=scale.contiguous(),
            out=out,
            out_stride=out.stride(0),
            row_count=len(rows),
            WIDTH=width,
            BLOCK=block,
            BLOCK_ROWS=_BLOCK_ROWS,
            enable_fp_fusion=True,
        )
    return None


@triton.jit(do_not_specialize=["rows", "row_count", "split_size"])
def _sums(
    features: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    feature_stride: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Of some of one cell's centred features and of their squares, over one split of the rows."""
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    cell, split = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(1)
    d = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    features += cell * cell_stride
    centre += cell * WIDTH
    totals, squares = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32), tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    stop = tl.minimum((split + 1) * split_size, row_count)
    for start in range(split * split_size, stop, BLOCK_ROWS):
        x = load_centred(
            features, row_stride, feature_stride, rows, centre, start + tl.arange(0, BLOCK_ROWS), stop, d, WIDTH
        )
        totals += x
        squares += x * x
    sums += (split.to(tl.int64) * (tl.num_programs(0) // TILES) + cell) * 2 * WIDTH
    tl.store(sums + d, tl.sum(totals, 0), d < WIDTH)
    tl.store(sums + WIDTH + d, tl.sum(squares, 0), d < WIDTH)


@triton.jit(do_not_specialize=["rows", "row_count"])
def _standardise(
    features: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    feature_stride: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program, row_tiles = tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS)
    cell = (program // (TILES * row_tiles)).to(tl.int64)
    n, d = (
        program // TILES % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS),
        program % TILES * BLOCK + tl.arange(0, BLOCK),
    )
    features += cell * cell_stride
    x = load_centred(features, row_stride, feature_stride, rows, centre + cell * WIDTH, n, row_count, d, WIDTH)
    x *= tl.load(scale + cell * WIDTH + d, d < WIDTH, 0.0)[None, :]
    inside = (n < row_count)[:, None] & (d < WIDTH)[None, :]
    tl.store(out + cell * out_stride + n.to(tl.int64)[:, None] * WIDTH + d[None, :], x, inside)


def project(features: Tensor, rows: Tensor, centre: Tensor, slopes: Tensor) -> Tensor:
    if not (slopes.dtype == centre.dtype == torch.float32 and has_triton_products(centre.device)):
        return reference.project(features, rows, centre, slopes)
    cells, count, width = slopes.shape
    outputs = slopes.new_empty(cells, count, len(rows))
    with on_device_of(features):
        _project[(cells * triton.cdiv(len(rows), _PROJECTED_ROWS) * triton.cdiv(count, _BLOCK_OUTPUTS),)](
            features,
            *features.stride(),
            rows=rows.contiguous(),
            centre=centre.contiguous(),
            slopes=slopes.contiguous(),
            outputs=outputs,
            row_count=len(rows),
            output_count=count,
            WIDTH=width,
            BLOCK_ROWS=_PROJECTED_ROWS,
            BLOCK_WIDTH=block_for(width, 32),
            BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
            num_stages=2,
            enable_fp_fusion=True,
        )
    return outputs


@triton.jit(do_not_specialize=["rows", "row_count", "output_count"])
def _project(
    features: tl.tensor,
    row_stride: tl.tensor,
    cell_stride: tl.tensor,
    feature_stride: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    slopes: tl.tensor,
    outputs: tl.tensor,
    row_count: tl.tensor,
    output_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Some of one cell's outputs, for one tile of the rows."""
    program, row_tiles, output_tiles = (
        tl.program_id(0),
        tl.cdiv(row_count, BLOCK_ROWS),
        tl.cdiv(output_count, BLOCK_OUTPUTS),
    )
    cell = (program // (row_tiles * output_tiles)).to(tl.int64)
    n = program // output_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    k = program % output_tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    features += cell * cell_stride
    tile = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    for first_feature in range(0, WIDTH, BLOCK_WIDTH):
        d = first_feature + tl.arange(0, BLOCK_WIDTH)
        x = load_centred(features, row_stride, feature_stride, rows, centre + cell * WIDTH, n, row_count, d, WIDTH)
        own = load_rows(slopes + cell * output_count * WIDTH, k, output_count, d, WIDTH)
        tile = tl.dot(x, tl.trans(own), tile, input_precision="tf32x3")
    inside = (n < row_count)[:, None] & (k < output_count)[None, :]
    tl.store(outputs + (cell * output_count + k)[None, :] * row_count + n[:, None], tile, inside)
