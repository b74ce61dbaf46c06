import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import Blocks, block_for, load_centred, on_device_of, split_rows
from lingprobe_kernels.moments import tuned

_BLOCK_TARGETS = 16
_ROWS_PER_FP32_SUM = 4096


def blocks_for() -> Blocks:
    return Blocks(rows=32, warps=4, stages=2)


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if centre.dtype != torch.float32 or not has_triton_products(centre.device):
        return tuned.moments(features, rows, centre, targets)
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
