import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import block_for, load_centred, load_rows, on_device_of
from lingprobe_kernels.projection import reference

_BLOCK_ROWS, _BLOCK_OUTPUTS = 64, 32


def project(features: Tensor, rows: Tensor, centre: Tensor, slopes: Tensor) -> Tensor:
    if not (slopes.dtype == centre.dtype == torch.float32 and has_triton_products(centre.device)):
        return reference.project(features, rows, centre, slopes)
    cells, count, width = slopes.shape
    outputs = slopes.new_empty(cells, count, len(rows))
    with on_device_of(features):
        _project[(cells * triton.cdiv(len(rows), _BLOCK_ROWS) * triton.cdiv(count, _BLOCK_OUTPUTS),)](
            features,
            *features.stride(),
            rows=rows.contiguous(),
            centre=centre.contiguous(),
            slopes=slopes.contiguous(),
            outputs=outputs,
            row_count=len(rows),
            output_count=count,
            WIDTH=width,
            BLOCK_ROWS=_BLOCK_ROWS,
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
