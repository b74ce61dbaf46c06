"""One stage, in its own process: `python -m bench.gpu.stages STAGE ROWS.csv [toy]`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from bench.rows import OURS, Cases, Row, run_cases
from bench.suites import kernels, machine
from bench.suites.kernels import Sized, attention, kv_step, moments, ridge_path, softmax_pass, steering_loss
from bench.timing import timed
from lingprobe.utils.devices import resolve_device
from lingprobe_kernels import operations

# 32 layers of 32 heads, and GPT-2 medium.
_ROWS, _CELLS, _WIDTH = 50_000, 1024, 128
_KERNELS: list[Sized] = [
    (softmax_pass, (_ROWS, _CELLS, _WIDTH, 17)),
    (softmax_pass, (_ROWS, 12, 64, 60)),
    (softmax_pass, (_ROWS, 25, 1024, 17)),
    (moments, (_ROWS, _CELLS, _WIDTH)),
    (moments, (_ROWS, 12, 64)),
    (ridge_path, (_CELLS, _WIDTH)),
    (attention, (10, 16, 900)),
    (kv_step, (24, 10, 16, 50)),
    (steering_loss, (10, 50_257)),
]
_TOY_KERNELS: list[Sized] = [
    (softmax_pass, (70, 1, 16, 3)),
    (moments, (70, 1, 16)),
    (ridge_path, (1, 2)),
    (attention, (1, 2, 9)),
    (kv_step, (1, 1, 2, 3)),
    (steering_loss, (1, 200)),
]


def kernel_cases(device: torch.device, toy: bool) -> Cases:
    sizes = _TOY_KERNELS if toy else _KERNELS
    return {kernels.name_of(sized): partial(kernels.measure, sized, device, "triton") for sized in sizes}


def block_cases(device: torch.device, toy: bool) -> Cases:
    from lingprobe_kernels.ridge import triton_impl as moments_kernel
    from lingprobe_kernels.softmax_xent import triton_impl as one_pass

    xent, gram = _TOY_KERNELS[:2] if toy else (_KERNELS[0], _KERNELS[3])
    return {
        kernels.name_of(xent): partial(
            _sweep, xent, one_pass, [(64, 4, 2)] if toy else product((64, 128), (4, 8), (2, 3, 4)), device
        ),
        kernels.name_of(gram): partial(
            _sweep, gram, moments_kernel, [(64, 4, 2)] if toy else product((32, 64), (4, 8), (2, 3)), device
        ),
    }


def _sweep(sized: Sized, module: Any, choices: Iterable[tuple[int, ...]], device: torch.device) -> Iterator[Row]:
    from triton.runtime.errors import OutOfResources

    from lingprobe_kernels.launching import Blocks

    ops, case = operations("triton", device), kernels.name_of(sized)
    call = sized[0](ops, device, *sized[1])
    yield replace(kernels.timed_call(case, OURS, call, ops, device), note="the default")
    for blocks in map(Blocks._make, choices):
        with patch.object(module, "blocks_for", return_value=blocks):
            try:
                yield kernels.timed_call(case, f"{OURS}, {blocks}", call, ops, device)
            except OutOfResources as error:
                print(f"{blocks} does not fit: {error}")


def grid_cases(classes: int, device: torch.device, toy: bool) -> Cases:
    from bench.contest import contest, peers_for
    from bench.problems import Shape, synthetic

    def race(shape: Shape) -> Iterator[Row]:
        problem = synthetic(shape, device, torch.bfloat16)
        return contest(str(shape), problem, peers_for(problem), 0 if toy else 1.5, "triton")

    large, medium = Shape(_ROWS, _CELLS, _WIDTH, classes), Shape(25_000, 24 * 16, 64, classes)
    shapes = [large, medium, medium._replace(cells=25, width=1024), medium._replace(l2="auto")]
    return {str(shape): partial(race, shape) for shape in ([Shape(60, 2, 8, min(classes, 3))] if toy else shapes)}


def steering_cases(device: torch.device, toy: bool) -> Cases:
    from bench.random_models import VOCABULARY, made_up_bag, random_model, word_tokenizer
    from bench.steering_contest import PUBLISHED, STRENGTH, Steering
    from lingprobe.steering import generation

    layers, width, length, samples, vocabulary = (1, 64, 3, 1, 512) if toy else (24, 1024, 50, 10, VOCABULARY)
    model, bag = random_model("gpt2", layers, width, device, vocabulary), ["the"] if toy else made_up_bag()
    steering = Steering(model, word_tokenizer(vocabulary), "The river", bag, length)
    eager = partial(patch.object, generation, "replayable", lambda step, *_: step)

    def speed(case: str) -> Iterator[Row]:
        yield steering.ours(case, "fp32", samples, PUBLISHED)
        yield steering.published(case, samples)
        yield from (steering.ours(case, "bf16", samples, rule) for rule in (PUBLISHED, STRENGTH))
        yield steering.batched(case, samples)
        with eager():
            yield steering.ours(case, "fp32", samples, PUBLISHED, f"{OURS}, fp32, no graph")

    def replay(case: str) -> Iterator[Row]:
        """The error is the largest in any loss."""
        for name, rule in {"stepsize": PUBLISHED, "strength": STRENGTH, "the default": {}}.items():
            generate = partial(steering.generate, "fp32", samples, length=min(length, 12), **rule)
            with eager():
                expected = generate()
            found = generate()
            if [own.token_ids for own in found] != [own.token_ids for own in expected]:
                raise AssertionError(f"with {name}, replay gives other tokens than eager steps do")
            losses = (torch.tensor([own.loss for own in part]) for part in (found, expected))
            yield Row(case, f"{OURS}, {name}", error=float(torch.sub(*losses).abs().max()), note="the same tokens")

    return {case: partial(own, case) for case, own in {"replay against eager": replay, "10 samples": speed}.items()}


def job_cases(device: torch.device, toy: bool) -> Cases:
    """`probe` with its defaults, on the built-in sample and a GPT-2 with random weights."""
    from bench.random_models import random_model, word_tokenizer
    from lingprobe import probe
    from lingprobe.data.conllu import SAMPLE_CORPUS

    pair = random_model("gpt2", *((1, 64) if toy else (12, 768)), device), word_tokenizer()
    options: dict[str, Any] = {"tasks": "depth", "layers": [], "l2": 1, "resamples": 0} if toy else {}

    def measure(case: str) -> Iterator[Row]:
        with TemporaryDirectory() as folder:
            sentences = SAMPLE_CORPUS.read_text(encoding="utf-8").split("\n\n")[: 20 if toy else None]
            (data := Path(folder, "sample.conllu")).write_text("\n\n".join(sentences), encoding="utf-8")
            for method, backend in {f"{OURS}, first call": "triton", OURS: "triton", "backend torch": "torch"}.items():
                seconds, megabytes, report = timed(partial(probe, pair, data, backend=backend, **options), device)
                scores = report.table.query("condition == 'probe' and metric in ('accuracy', 'r2')")["value"]
                yield Row(case, method, seconds, megabytes=megabytes, score=scores.mean())

    return {"the default job": partial(measure, "the default job")}


STAGES: dict[str, Callable[[torch.device, bool], Cases]] = {
    "machine": lambda device, toy: machine.cases(device),
    "job": job_cases,
    "kernels": kernel_cases,
    "blocks": block_cases,
    "steering": steering_cases,
    "softmax": partial(grid_cases, 17),
    "ridge": partial(grid_cases, 0),
}


if __name__ == "__main__":
    stage, path, device = sys.argv[1], Path(sys.argv[2]), resolve_device(None)
    sys.exit(not run_cases(stage, STAGES[stage](device, "toy" in sys.argv[3:]), path, device))
