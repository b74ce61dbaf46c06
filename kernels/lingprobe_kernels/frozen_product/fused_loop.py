"""Decoding on a CPU is bound by reading the weights. Laid out in the order of use, they stream at memory's speed."""

from collections.abc import Callable
from typing import Any

import numba
import torch
from numba.core.cgutils import voidptr_t
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR, load, store
from lingprobe_kernels.cpu.threads import inner, launch, share_of
from lingprobe_kernels.cpu.tile_product import multiply, multiply_bf16
from lingprobe_kernels.frozen_product import reference
from lingprobe_kernels.memory import allocate

_TILE_DEPTH = 64
_TILES_AHEAD = 1
_ALL_BUT_THE_SIGN = 0x7FFFFFFF


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    return numba.types.voidptr(address), lambda context, builder, _, operands: builder.inttoptr(*operands, voidptr_t)


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """fp32 or bf16 weights are copied into panels of `LANES` outputs. Rows are rounded to match; sums are fp32."""
    outputs, inputs = weight.shape
    pair = FLOAT // weight.itemsize
    if weight.dtype not in (torch.float32, torch.bfloat16):
        return reference.frozen_product(weight, bias)
    if odd := inputs % pair:
        weight = functional.pad(weight, (0, 1))
    whole, spare = divmod(outputs, LANES)
    panels = allocate((whole + bool(spare), (inputs + odd) // pair, LANES, pair), weight.dtype, weight.device)
    by_output = panels.permute(0, 2, 1, 3)
    by_output[:whole] = weight[: whole * LANES].unflatten(0, (whole, LANES)).unflatten(2, (-1, pair))
    if spare:
        by_output[whole] = functional.pad(weight[-spare:], (0, 0, 0, LANES - spare)).unflatten(1, (-1, pair))
    starts = torch.zeros(len(panels) * LANES, dtype=torch.float32)
    if bias is not None:
        starts[:outputs] = bias

    def product(x: Tensor) -> Tensor:
        if x.shape[-1] != inputs or not x.is_cpu:
            raise ValueError(f"expected rows of {inputs} numbers on the CPU")
        rows = (functional.pad(x, (0, 1)) if odd else x).to(panels.dtype).contiguous()
        out = starts.new_empty(*x.shape[:-1], len(starts))
        addresses = out.data_ptr(), rows.data_ptr(), panels.data_ptr(), starts.data_ptr()
        launch(_run, *addresses, x.numel() // inputs, panels.shape[1], len(panels), pair)
        out = out[..., :outputs] if spare else out
        return out if x.dtype == out.dtype else out.to(x.dtype)

    return product


@numba.njit(parallel=True, cache=True)
def _run(
    workers: int, out: int, x: int, weights: int, bias: int, rows: int, inputs: int, panels: int, pair: int
) -> None:
    """`inputs` counts 4-byte words, each of `pair` numbers."""
    live = _up_to_last_nonzero(x, rows, inputs)
    for worker in numba.prange(workers):
        for panel in share_of(worker, workers, panels):
            own, column = weights + panel * inputs * VECTOR, panel * VECTOR
            for row in range(rows):
                store(out + column + row * panels * VECTOR, load(bias + column))
            if live:
                _panel(out + column, panels * VECTOR, x, own, live, inputs, pair)


@inner
def _up_to_last_nonzero(x: int, rows: int, inputs: int) -> int:
    """Rows that ride along in a forward pass have no gradient, and cost the backward pass nothing."""
    words = numba.carray(_pointer(x), rows * inputs, numba.int32)
    end = len(words)
    while end and not words[end - 1] & _ALL_BUT_THE_SIGN:
        end -= 1
    return -(-end // inputs)


@inner
def _panel(out: int, out_stride: int, x: int, weights: int, rows: int, inputs: int, pair: int) -> None:
    for start in range(0, inputs, _TILE_DEPTH):
        depth = min(_TILE_DEPTH, inputs - start)
        left, tile = x + start * FLOAT, weights + start * VECTOR
        ahead = tile + _TILES_AHEAD * _TILE_DEPTH * VECTOR
        if pair == 1:
            multiply(out, out_stride, left, inputs * FLOAT, tile, rows, depth, ahead, depth * VECTOR)
        else:
            multiply_bf16(out, out_stride, left, inputs * FLOAT, tile, rows, depth, ahead, depth * VECTOR)
