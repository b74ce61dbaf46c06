"""The operations alone, on the default back end and in plain torch, each checked against its reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from bench.rows import OURS, Cases, Row
from bench.timing import shares, timed
from lingprobe_kernels import Operations, operations
from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.steering.reference import Bags, StepRule

_CHECKED_ROWS = 2000
_LEAST_SECONDS = 2e-3  # of one timing: shorter calls are repeated, so that a GPU's queue stays full


class Call(NamedTuple):
    """`run` takes the operations, and how many rows to use."""

    run: Callable[[Operations, int | None], Any]
    flops: float
    bytes_moved: float


def softmax_pass(ops: Operations, device: torch.device, rows: int, cells: int, width: int, classes: int) -> Call:
    design, ones = Design.empty(cells, rows, width, ops.feature_dtype, device), torch.ones(cells, width, device=device)
    values = torch.randn(rows, 1, width, device=device).expand(-1, cells, -1)
    ops.standardise(values, torch.arange(rows, device=device), ones - 1, ones, design)
    labels, every_cell = torch.randint(classes, (rows,), device=device), torch.arange(cells, device=device)
    weights = torch.randn(cells, classes, width + 1, device=device) / width**0.5
    return Call(
        lambda own, n: own.softmax_xent(design[:, :n], labels[:n], weights, every_cell),
        4 * design.values.numel() * classes,
        design.values.nbytes,
    )


def moments(ops: Operations, device: torch.device, rows: int, cells: int, width: int) -> Call:
    values = torch.randn(rows, cells, width, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    chosen, targets, centre = torch.arange(rows, device=device), torch.randn(rows, 2, device=device), values[0].float()
    return Call(
        lambda own, n: own.moments(values, chosen[:n], centre, targets[:n]), values.numel() * width, values.nbytes
    )


def ridge_path(ops: Operations, device: torch.device, cells: int, width: int) -> Call:
    data = torch.randn(cells, 2 * width, width, device=device, dtype=torch.float64)
    gram, cross = data.mT @ data / width, data[:, 0, :, None]
    path = torch.logspace(-5, 2, 15).to(data).expand(cells, -1)
    return Call(lambda own, _: own.ridge_solve(gram, cross, path), 0, gram.nbytes)


def attention(ops: Operations, device: torch.device, samples: int, heads: int, entries: int) -> Call:
    """Forward and backward."""
    query, scoring = torch.randn(samples, heads, 64, device=device), Scoring(0.125)
    cache, window = (torch.randn(2, samples, heads, size, 64, device=device) for size in (entries + 1, 5))
    lengths = torch.full((samples,), entries, device=device)

    def run(own: Operations, _: int | None) -> Any:
        out = own.cache_attention(query, query, query, cache, lengths, scoring)
        return out, own.cache_attention_backward(query, query, cache, lengths, scoring, window, False)

    return Call(run, 5 * cache.numel(), 2 * cache.nbytes)


def kv_step(ops: Operations, device: torch.device, layers: int, samples: int, heads: int, entries: int) -> Call:
    cache, gradient = torch.randn(2, layers, 2, samples, heads, entries, 64, device=device)
    lengths, ones = torch.full((samples,), entries, device=device), partial(torch.ones, device=device)
    rule = StepRule(ones(layers, 2, heads), ones(samples), 1.5, False, False, False)

    def run(own: Operations, checked: int | None) -> Any:
        changed = torch.zeros_like(cache) if checked else cache
        own.kv_step(changed, gradient, lengths, ones(layers, samples), rule)
        return changed

    return Call(run, 4 * cache.numel(), 3 * cache.nbytes)


def steering_loss(ops: Operations, device: torch.device, samples: int, vocabulary: int) -> Call:
    logits, plain = torch.randn(2, samples, vocabulary, device=device).log_softmax(2)
    tokens = torch.arange(150, device=device)[None]
    bags = Bags(tokens, logits.new_zeros(samples, 1, 150), logits.new_ones(samples, 1), False)
    return Call(lambda own, _: own.steering_loss(logits, plain, bags, 0.01), 0, 3 * logits.nbytes)


Sized = tuple[Callable[..., Call], tuple[int, ...]]
_GPT2: list[Sized] = [
    (softmax_pass, (25_000, 144, 64, 17)),
    (softmax_pass, (25_000, 144, 64, 2)),
    (softmax_pass, (11_000, 144, 64, 60)),
    (softmax_pass, (25_000, 4, 768, 17)),
    (moments, (25_000, 48, 64)),
    (moments, (25_000, 2, 768)),
    (ridge_path, (144, 64)),
    (attention, (10, 12, 900)),
    (kv_step, (12, 10, 12, 50)),
    (steering_loss, (10, 50_257)),
]


def cases(device: torch.device) -> Cases:
    return {name_of(sized): partial(measure, sized, device) for sized in _GPT2}


def name_of(sized: Sized) -> str:
    return f"{sized[0].__name__.replace('_', ' ')}, " + " × ".join(f"{size:,}" for size in sized[1])


def measure(sized: Sized, device: torch.device, backend: str = "auto") -> Iterator[Row]:
    for method, ops in {OURS: operations(backend, device), "torch": operations("torch", device)}.items():
        torch.manual_seed(0)
        yield timed_call(name_of(sized), method, sized[0](ops, device, *sized[1]), ops, device)


def timed_call(case: str, method: str, call: Call, ops: Operations, device: torch.device) -> Row:
    """The error is the largest in any result, over that result's largest value."""
    results = (tree_leaves(call.run(own, _CHECKED_ROWS)) for own in (ops, operations("reference", device)))
    error = max(float((ours - exact).abs().max() / exact.abs().max()) for ours, exact in zip(*results, strict=True))
    call.run(ops, None)
    repeats = int(_LEAST_SECONDS / timed(partial(call.run, ops, None), device).seconds) + 1
    total, megabytes, _ = timed(lambda: [call.run(ops, None) is None for _ in range(repeats)], device, 0.3)
    arithmetic, bandwidth = shares(device, total / repeats, call.flops, call.bytes_moved)
    return Row(
        case, method, total / repeats, "", megabytes, error=error, arithmetic=arithmetic or None, bandwidth=bandwidth
    )
