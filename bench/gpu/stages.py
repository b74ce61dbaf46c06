"""One stage, in its own process: `python -m bench.gpu.stages STAGE ROWS.csv DEVICE`. A CPU gets toy sizes."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from bench.rows import OURS, Cases, Row, run_cases
from bench.suites import kernels, machine
from bench.suites.kernels import Sized, attention, kv_step, moments, ridge_path, softmax_pass, steering_loss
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


def kernel_cases(device: torch.device) -> Cases:
    print(*(row for measure in machine.cases(device).values() for row in measure()), sep="\n")
    sizes = _KERNELS if device.type == "cuda" else _TOY_KERNELS
    return {kernels.name_of(sized): partial(kernels.measure, sized, device, "triton") for sized in sizes}


def block_cases(device: torch.device) -> Cases:
    from lingprobe_kernels.moments import kernel as moments_kernel
    from lingprobe_kernels.softmax_xent import one_pass

    xent, gram = (_KERNELS[0], _KERNELS[3]) if device.type == "cuda" else _TOY_KERNELS[:2]
    return {
        kernels.name_of(xent): partial(_sweep, xent, one_pass, (64, 128), device),
        kernels.name_of(gram): partial(_sweep, gram, moments_kernel, (32, 64), device),
    }


def _sweep(sized: Sized, module: Any, block_rows: tuple[int, ...], device: torch.device) -> Iterator[Row]:
    from triton.runtime.errors import OutOfResources

    from lingprobe_kernels.launching import Blocks

    ops, case = operations("triton", device), kernels.name_of(sized)
    call = sized[0](ops, device, *sized[1])
    yield replace(kernels.timed_call(case, OURS, call, ops, device), note="the default")
    for blocks in map(Blocks._make, product(block_rows, (4, 8), (2, 3, 4)) if device.type == "cuda" else [(64, 4, 2)]):
        with patch.object(module, "blocks_for", return_value=blocks):
            try:
                yield kernels.timed_call(case, f"{OURS}, {blocks}", call, ops, device)
            except OutOfResources as error:
                print(f"{blocks} does not fit: {error}")


def grid_cases(classes: int, device: torch.device) -> Cases:
    from bench.contest import contest, peers_for
    from bench.problems import Shape, synthetic

    def race(shape: Shape) -> Iterator[Row]:
        problem = synthetic(shape, device, torch.bfloat16)
        return contest(str(shape), problem, peers_for(problem), 1.5 if on_gpu else 0, "triton")

    on_gpu = device.type == "cuda"
    large, medium = Shape(_ROWS, _CELLS, _WIDTH, classes), Shape(25_000, 24 * 16, 64, classes)
    shapes = [large, medium, medium._replace(cells=25, width=1024), medium._replace(l2="auto")]
    return {str(shape): partial(race, shape) for shape in (shapes if on_gpu else [Shape(60, 2, 8, min(classes, 3))])}


def steering_cases(device: torch.device) -> Cases:
    from bench.random_models import made_up_bag, random_model, word_tokenizer
    from bench.steering_contest import PUBLISHED, STRENGTH, Steering
    from lingprobe.steering import generation

    layers, width, length = (24, 1024, 50) if device.type == "cuda" else (1, 64, 3)
    steering = Steering(
        random_model("gpt2", layers, width, device), word_tokenizer(), "The river", made_up_bag(), length
    )
    eager = partial(patch.object, generation, "replayable", lambda step, *_: step)

    def speed(case: str) -> Iterator[Row]:
        yield steering.ours(case, "fp32", 10, PUBLISHED)
        yield steering.published(case, 10)
        yield from (steering.ours(case, "bf16", 10, rule) for rule in (PUBLISHED, STRENGTH))
        with eager():
            yield steering.ours(case, "fp32", 10, PUBLISHED, f"{OURS}, fp32, no graph")

    def replay(case: str) -> Iterator[Row]:
        """The error is the largest in any loss."""
        for name, rule in {"stepsize": PUBLISHED, "strength": STRENGTH}.items():
            generate = partial(steering.generate, "fp32", 10, length=min(length, 12), **rule)
            with eager():
                expected = generate()
            found = generate()
            if [own.token_ids for own in found] != [own.token_ids for own in expected]:
                raise AssertionError(f"with {name}, replay gives other tokens than eager steps do")
            losses = (torch.tensor([own.loss for own in part]) for part in (found, expected))
            yield Row(case, f"{OURS}, {name}", error=float(torch.sub(*losses).abs().max()), note="the same tokens")

    return {case: partial(own, case) for case, own in {"replay against eager": replay, "10 samples": speed}.items()}


STAGES: dict[str, Callable[[torch.device], Cases]] = {
    "kernels": kernel_cases,
    "blocks": block_cases,
    "steering": steering_cases,
    "softmax": partial(grid_cases, 17),
    "ridge": partial(grid_cases, 0),
}


if __name__ == "__main__":
    stage, path, device = sys.argv[1], Path(sys.argv[2]), torch.device(sys.argv[3])
    sys.exit(not run_cases(stage, STAGES[stage](device), path, device))
