"""Decoding on a CPU is bound by reading the weights. Laid out in the order of use, they stream at memory's speed."""

import math
from collections.abc import Callable

import numba
import numpy
import torch
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.blocks import reference
from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.loops import inner, launch, numeric, parallel, share_of
from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR, address, exp, keep, load, load_up_to, maximum, splat, store
from lingprobe_kernels.cpu.tiles import multiply, multiply_bf16
from lingprobe_kernels.memory import allocate

_TILE_DEPTH = 64
_TILES_AHEAD = 1
_PAIR_WORDS = 1 if simd.HAS_BF16_PRODUCTS else 2  # that two rounded inputs take
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 8.0  # beyond this the sigmoid is 1, or too small to matter


def frozen_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The weights are copied into panels of `LANES` outputs. Sums are fp32.

    With bf16 weights the rows are rounded to match. fp16 weights are widened, since few processors multiply them.
    """
    if weight.dtype == torch.float64:
        return reference.frozen_product(weight, bias)
    outputs, inputs = weight.shape
    pair, stored = (2, torch.bfloat16) if weight.dtype == torch.bfloat16 else (1, torch.float32)
    if odd := inputs % pair:
        weight = functional.pad(weight, (0, 1))
    whole, spare = divmod(outputs, LANES)
    panels = allocate((whole + bool(spare), (inputs + odd) // pair, LANES, pair), stored, weight.device)
    by_output = panels.permute(0, 2, 1, 3)
    by_output[:whole] = weight[: whole * LANES].unflatten(0, (whole, LANES)).unflatten(2, (-1, pair))
    if spare:
        by_output[whole] = functional.pad(weight[-spare:], (0, 0, 0, LANES - spare)).unflatten(1, (-1, pair))
    starts = torch.zeros(len(panels) * LANES, dtype=torch.float32, device=weight.device)
    if bias is not None:
        starts[:outputs] = bias

    def product(x: Tensor) -> Tensor:
        if x.shape[-1] != inputs or not x.is_cpu:
            raise ValueError(f"expected rows of {inputs} numbers on the CPU")
        bits = x.detach().float().contiguous().view(-1, inputs).numpy().view(numpy.uint32)
        out = starts.new_empty(*x.shape[:-1], len(starts))
        launch(_run, out.data_ptr(), bits, panels.data_ptr(), starts.data_ptr(), len(panels), pair)
        out = out[..., :outputs] if spare else out
        return out if x.dtype == out.dtype else out.to(x.dtype)

    return product


@parallel
def _run(workers: int, out: int, x: numpy.ndarray, weights: int, bias: int, panels: int, pair: int) -> None:
    """`x` holds the bits of fp32 rows. A word of the weights has `pair` numbers."""
    live = _up_to_last_nonzero(x)
    if workers == 1:
        _work(share_of(0, 1, panels), out, x, weights, bias, panels, pair, live)
    else:
        for worker in numba.prange(workers):
            _work(share_of(worker, workers, panels), out, x, weights, bias, panels, pair, live)


@inner
def _work(share: range, out: int, x: numpy.ndarray, weights: int, bias: int, panels: int, pair: int, live: int) -> None:
    rows, words = len(x), -(-x.shape[1] // pair)
    scratch = numpy.zeros(live * (pair - 1) * _PAIR_WORDS * words, numpy.float32)
    _round_to_bf16(x, scratch.view(numpy.uint16).reshape(live * (pair - 1), 2 * _PAIR_WORDS * words))
    left = address(x) if pair == 1 else address(scratch)
    for panel in share:
        own, column = weights + panel * words * VECTOR, panel * VECTOR
        for row in range(rows):
            store(out + column + row * panels * VECTOR, load(bias + column))
        if live:
            _panel(out + column, panels * VECTOR, left, own, live, words, pair)
    keep(scratch)


@numeric
def _up_to_last_nonzero(x: numpy.ndarray) -> int:
    """Rows that ride along in a forward pass have no gradient, and cost the backward pass nothing."""
    for row in range(len(x), 0, -1):
        found = numpy.uint32(0)
        for column in range(x.shape[1]):
            found |= x[row - 1, column]
        if found & 0x7FFFFFFF:
            return row
    return 0


@numeric
def _round_to_bf16(x: numpy.ndarray, rounded: numpy.ndarray) -> None:
    """To the nearest, and ties to even. NaN stays NaN. Where a number takes a whole word, it is its upper half."""
    for row in range(len(rounded)):
        for column in range(x.shape[1]):
            bits = x[row, column]
            nearest = numpy.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            rounded[row, (column + 1) * _PAIR_WORDS - 1] = 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else nearest


@inner
def _panel(out: int, out_stride: int, x: int, weights: int, rows: int, inputs: int, pair: int) -> None:
    for start in range(0, inputs, _TILE_DEPTH):
        depth = min(_TILE_DEPTH, inputs - start)
        left, tile = x + start * FLOAT, weights + start * VECTOR
        ahead = tile + _TILES_AHEAD * _TILE_DEPTH * VECTOR
        if pair == 1:
            multiply(out, out_stride, left, inputs * FLOAT, tile, rows, depth, ahead, depth * VECTOR)
        else:
            left, stride = x + start * _PAIR_WORDS * FLOAT, inputs * _PAIR_WORDS * FLOAT
            multiply_bf16(out, out_stride, left, stride, tile, rows, depth, ahead, depth * VECTOR)


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    """torch spends longer on one tanh than this does on both results: GELU is x times a sigmoid."""
    if x.dtype != torch.float32:
        return reference.gelu(x)
    dense, count = x.contiguous(), x.numel()
    values, slopes = (x.new_empty(count + LANES) for _ in range(2))
    launch(_run_gelu, dense.data_ptr(), values.data_ptr(), slopes.data_ptr(), count)
    return values[:count].view(x.shape), slopes[:count].view(x.shape)


@parallel
def _run_gelu(workers: int, inputs: int, values: int, slopes: int, count: int) -> None:
    vectors = -(-count // LANES)
    if workers == 1:
        _gelu_rows(share_of(0, 1, vectors), inputs, values, slopes, count)
    else:
        for worker in numba.prange(workers):
            _gelu_rows(share_of(worker, workers, vectors), inputs, values, slopes, count)


@inner
def _gelu_rows(vectors: range, inputs: int, values: int, slopes: int, count: int) -> None:
    for vector in vectors:
        start, one, zero, limit = vector * LANES, splat(1.0), splat(0.0), splat(-_SATURATED)
        x = load_up_to(inputs + start * FLOAT, min(count - start, LANES))
        negated = maximum(zero - maximum(x, limit), limit)
        square = negated * negated
        odds = exp(negated * (splat(_LINEAR) + splat(_CUBIC) * square))
        share = one / (one + odds)
        store(values + start * FLOAT, x * share)
        steepness = negated * (splat(_LINEAR) + splat(3 * _CUBIC) * square)
        store(slopes + start * FLOAT, share * (one - steepness * odds * share))
