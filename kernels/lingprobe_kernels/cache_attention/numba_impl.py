"""Cache attention on a CPU: one call, and no work past each row's length."""

import numba
import numpy
from torch import Tensor

from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.cpu.loops import inner, launch, numeric, parallel, share_of
from lingprobe_kernels.cpu.simd import (
    FLOAT,
    LANES,
    VECTOR,
    address,
    exp,
    lane_sum,
    load,
    load_up_to,
    maximum,
    multiply_add,
    splat,
    store,
)

Array = numpy.ndarray

_MIN_LOG_ODDS = numpy.float32(-60)


def cache_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring
) -> Tensor:
    out = query.new_empty(*query.shape)
    # These are often slices of one projection, which need no copy.
    new = (tensor.detach().numpy() if tensor.stride(2) == 1 else _arrays(tensor)[0] for tensor in (query, key, value))
    launch(_forward, *new, *_arrays(lengths, out), *_halves(cache), *scoring)
    return out


def cache_attention_backward(
    query: Tensor, out_gradient: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring, window: Tensor, recent: bool
) -> tuple[Tensor, Tensor, Tensor]:
    to_query, to_new = query.new_empty(*query.shape), query.new_zeros(2, len(query), cache.shape[2], query.shape[2])
    arrays = _arrays(query, out_gradient, lengths, to_query, to_new)
    launch(_backward, *arrays, *_halves(cache), *_halves(window), recent, *scoring)
    return to_query, to_new[0], to_new[1]


def _arrays(*tensors: Tensor) -> list[Array]:
    """Any copy is made by torch, so that a graph has it."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _halves(pair: Tensor) -> tuple[Array, Array]:
    """Keys and values, each contiguous even where the pair is a slice of rows."""
    keys, values = pair.numpy()
    return keys, values


@inner
def _workspace(keys: Array) -> Array:
    """Three numbers for each entry, with room for a last, partial vector."""
    return numpy.zeros((3, keys.shape[2] + LANES), numpy.float32)


@parallel
def _forward(
    workers: int,
    query: Array,
    key: Array,
    value: Array,
    lengths: Array,
    out: Array,
    keys: Array,
    values: Array,
    scale: float,
    sliding_window: int,
    softcap: float,
) -> None:
    for length in lengths:  # not `max`, which Numba would share among threads
        if length >= keys.shape[2]:
            raise ValueError("the cache is full")
    count = keys.shape[0] * keys.shape[1]
    if workers == 1:
        odds, tasks = _workspace(keys), share_of(0, 1, count)
        _attend(tasks, query, key, value, lengths, out, keys, values, odds, scale, sliding_window, softcap)
    else:
        for worker in numba.prange(workers):
            odds, tasks = _workspace(keys), share_of(worker, workers, count)
            _attend(tasks, query, key, value, lengths, out, keys, values, odds, scale, sliding_window, softcap)


@numeric
def _attend(
    tasks: range,
    query: Array,
    key: Array,
    value: Array,
    lengths: Array,
    out: Array,
    keys: Array,
    values: Array,
    odds: Array,
    scale: float,
    sliding_window: int,
    softcap: float,
) -> None:
    kv_heads, group = keys.shape[1], query.shape[1] // keys.shape[1]
    for task in tasks:
        row, kv_head = task // kv_heads, task % kv_heads
        new = lengths[row]
        for d in range(keys.shape[3]):
            keys[row, kv_head, new, d], values[row, kv_head, new, d] = key[row, kv_head, d], value[row, kv_head, d]
        seen = slice(max(new + 1 - sliding_window, 0) if sliding_window else 0, new + 1)
        for head in range(kv_head * group, (kv_head + 1) * group):
            _probabilities(query[row, head], keys[row, kv_head][seen], scale, softcap, odds)
            _mix(odds[0], values[row, kv_head][seen], out[row, head], odds[2])


@parallel
def _backward(
    workers: int,
    query: Array,
    to_out: Array,
    lengths: Array,
    to_query: Array,
    to_new: Array,
    keys: Array,
    values: Array,
    to_keys: Array,
    to_values: Array,
    recent: bool,
    scale: float,
    sliding_window: int,
    softcap: float,
) -> None:
    count = keys.shape[0] * keys.shape[1]
    if workers == 1:
        odds, tasks = _workspace(keys), share_of(0, 1, count)
        inputs, outputs = (query, to_out, lengths, keys, values), (to_query, to_new, to_keys, to_values)
        _differentiate(tasks, inputs, outputs, odds, recent, scale, sliding_window, softcap)
    else:
        for worker in numba.prange(workers):
            odds, tasks = _workspace(keys), share_of(worker, workers, count)
            inputs, outputs = (query, to_out, lengths, keys, values), (to_query, to_new, to_keys, to_values)
            _differentiate(tasks, inputs, outputs, odds, recent, scale, sliding_window, softcap)


@numeric
def _differentiate(
    tasks: range,
    inputs: tuple[Array, ...],
    outputs: tuple[Array, ...],
    odds: Array,
    recent: bool,
    scale: float,
    sliding_window: int,
    softcap: float,
) -> None:
    (query, to_out, lengths, keys, values), (to_query, to_new, to_keys, to_values) = inputs, outputs
    kv_heads, group, size = keys.shape[1], query.shape[1] // keys.shape[1], to_keys.shape[2]
    for task in tasks:
        row, kv_head = task // kv_heads, task % kv_heads
        new = lengths[row]
        first = max(new + 1 - sliding_window, 0) if sliding_window else 0
        start = max(new - size, 0) if recent else 0
        stop = min(start + size, new) if row < len(to_keys) else start
        for slot in range(stop - start):
            _clear(to_keys[row, kv_head, slot])
            _clear(to_values[row, kv_head, slot])
        for head in range(kv_head * group, (kv_head + 1) * group):
            q, upstream, seen = query[row, head], to_out[row, head], slice(first, new + 1)
            _probabilities(q, keys[row, kv_head][seen], scale, softcap, odds)
            _score_gradients(upstream, values[row, kv_head][seen], odds)
            _mix(odds[1], keys[row, kv_head][seen], to_query[row, head], odds[2])
            _add(to_new[0, row, kv_head], odds[1, new - first], q)
            _add(to_new[1, row, kv_head], odds[0, new - first], upstream)
            for entry in range(max(start, first), stop):
                _add(to_keys[row, kv_head, entry - start], odds[1, entry - first], q)
                _add(to_values[row, kv_head, entry - start], odds[0, entry - first], upstream)


@numeric
def _probabilities(query: Array, keys: Array, scale: float, softcap: float, odds: Array) -> None:
    """Fill `odds[0]` with the attention weights, and `odds[1]` with each score's slope in query · key."""
    weights, slopes, count = odds[0], odds[1], len(keys)
    _dots(query, keys, weights)
    top, total = numpy.float32(-3e38), numpy.float32(0)
    for entry in range(count):
        score, slope = weights[entry] * scale, scale
        if softcap:
            squashed = numpy.tanh(score / softcap)
            score, slope = softcap * squashed, scale * (1 - squashed * squashed)
        weights[entry], slopes[entry] = score, slope
        top = max(top, weights[entry])
    for start in range(address(weights), address(weights) + count * FLOAT, VECTOR):
        store(start, exp(maximum(splat(_MIN_LOG_ODDS), load(start) - splat(top))))
    for entry in range(count):
        total += weights[entry]
    for entry in range(count):
        weights[entry] /= total


@numeric
def _score_gradients(upstream: Array, values: Array, odds: Array) -> None:
    """Turn `odds[1]` into the gradient of each query · key."""
    _dots(upstream, values, odds[2])
    mean = numpy.float32(0)
    for entry in range(len(values)):
        mean += odds[0, entry] * odds[2, entry]
    for entry in range(len(values)):
        odds[1, entry] *= odds[0, entry] * (odds[2, entry] - mean)


@numeric
def _dots(vector: Array, matrix: Array, out: Array) -> None:
    _clear(out[: len(matrix)])
    for first in range(0, len(vector), LANES):
        count, start = min(len(vector) - first, LANES), address(matrix) + first * FLOAT
        part = load_up_to(address(vector) + first * FLOAT, count)
        for row in range(len(matrix)):
            out[row] += lane_sum(part * load_up_to(start + row * matrix.strides[0], count))


@numeric
def _mix(weights: Array, matrix: Array, out: Array, spare: Array) -> None:
    for first in range(0, len(out), LANES):
        count, start, total = min(len(out) - first, LANES), address(matrix) + first * FLOAT, splat(0.0)
        for row in range(len(matrix)):
            total = multiply_add(splat(weights[row]), load_up_to(start + row * matrix.strides[0], count), total)
        store(address(spare), total)
        for lane in range(count):
            out[first + lane] = spare[lane]


@numeric
def _add(out: Array, weight: numpy.float32, vector: Array) -> None:
    for d in range(len(out)):
        out[d] += weight * vector[d]


@numeric
def _clear(out: Array) -> None:
    for d in range(len(out)):
        out[d] = 0
