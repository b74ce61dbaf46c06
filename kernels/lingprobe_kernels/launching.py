"""What the Triton kernels and their launchers share."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Several programs for each multiprocessor of the largest cards, so that the last wave is mostly full.
_ENOUGH_PROGRAMS = 2048
# Two for each of an H100's 132. Fewer would leave the card partly idle, which costs more than short splits do.
_MIN_PROGRAMS = 264


class Blocks(NamedTuple):
    """What `python -m bench.gpu blocks` sweeps."""

    rows: int
    warps: int
    stages: int


def block_for(size: int, most: int) -> int:
    """A block that covers `size` if it can; tensor cores need at least 16."""
    return min(max(int(triton.next_power_of_2(size)), 16), most)


def split_rows(rows: int, programs: int, block: int, min_rows: int, max_rows: int) -> tuple[int, int]:
    """(splits, rows in each), so that `programs` per split fill the card. `min_rows` and `max_rows` bound the rows."""
    min_rows = min(min_rows, max(rows * programs // _MIN_PROGRAMS // block, 1) * block)
    wanted = min(max(triton.cdiv(rows * programs, _ENOUGH_PROGRAMS), min_rows), max_rows)
    each = triton.cdiv(wanted, block) * block
    return triton.cdiv(rows, each), each


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever one its arguments are on."""
    return torch.cuda.device(tensor.device.index if tensor.is_cuda else -1)


@triton.jit
def load_rows(matrix: tl.tensor, n: tl.tensor, stop: tl.tensor, d: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    inside = (n < stop)[:, None] & (d < WIDTH)[None, :]
    return tl.load(matrix + n.to(tl.int64)[:, None] * WIDTH + d[None, :], inside, 0.0)


@triton.jit
def load_centred(
    features: tl.tensor,
    row_stride: tl.tensor,
    feature_stride: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    n: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    inside = (n < stop)[:, None] & (columns < WIDTH)[None, :]
    offsets = tl.load(rows + n, n < stop, 0)[:, None] * row_stride + columns.to(tl.int64)[None, :] * feature_stride
    values = tl.load(features + offsets, inside, 0.0).to(tl.float32)
    return tl.where(inside, values - tl.load(centre + columns, columns < WIDTH, 0.0)[None, :], 0.0)
