"""Checks that a score reflects the trained model, and not the probe's own power or the layer's width."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from lingprobe.probing.code_length import code_lengths
from lingprobe.probing.grids import Fit, Fitted, Grid
from lingprobe.probing.scores import Outcome, Score
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Examples, Task
from lingprobe.probing.workbench import Reading, Workbench
from lingprobe_kernels import HOST, full_precision, linear, piece_size

# Identity is such a task already, and a whole text has no type that recurs.
_WITHOUT_CONTROL_TASK = ("identity", "label")


class Control(NamedTuple):
    """One that needs only the intact activations. `measure` gives None where it does not apply."""

    measure: Callable[[Workbench, Task | TreeTask, Grid, Fit], Outcome | None]
    scores: Callable[[Fitted, Outcome], Iterator[Score]]


def _control_task_outcome(bench: Workbench, task: Task | TreeTask, grid: Grid, real: Fit) -> Outcome | None:
    if not isinstance(task, Task) or task.name in _WITHOUT_CONTROL_TASK:
        return None
    return bench.probe(control_task(task, bench.random()), grid, real).outcome


def _selectivity_scores(fitted: Fitted, control: Outcome) -> Iterator[Score]:
    """Hewitt and Liang: the score on the task, less the same probe's on labels that can only be memorised."""
    task, _, real = fitted
    yield from control.scores(task.name, "control-task", real)
    leads = {metric: draws - control.draws[metric] for metric, draws in real.draws.items()}
    yield from Outcome(real.cells, leads).scores(task.name, "selectivity")


def control_task(task: Task, random: torch.Generator) -> Task:
    """Each word type gets one label, drawn from those of the training rows."""
    types = dict.fromkeys(source.type for source in task.train.sources + task.test.sources)
    drawn = torch.randint(len(task.train.rows), (len(types),), generator=random, device=HOST)
    model_rows = dict(zip(types, drawn.tolist(), strict=True))

    def relabelled(examples: Examples) -> Examples:
        return replace(examples, targets=task.train.targets[[model_rows[source.type] for source in examples.sources]])

    return replace(task, train=relabelled(task.train), test=relabelled(task.test))


def _projected_outcome(bench: Workbench, task: Task | TreeTask, grid: Grid, real: Fit) -> Outcome | None:
    """What any directions of a layer would score, as many as a head has."""
    if not grid.of_layers:
        return None
    anatomy, (values, cells) = bench.model.anatomy, grid
    dtype = torch.promote_types(values.dtype, torch.float32)
    drawn = torch.randn(len(bench.layers), anatomy.width, anatomy.head_width, generator=bench.random(), device=HOST)
    directions = torch.linalg.qr(drawn[[bench.layers.index(cell.layer or 0) for cell in cells]]).Q
    projected = values.new_empty(len(values), len(cells), directions.shape[2], dtype=dtype)
    step = max(piece_size(values.device) // anatomy.width, 1)  # so that no whole layer is copied
    with full_precision(values.device):
        for cell, own in enumerate(directions.to(values.device, dtype)):
            for part, result in zip(values[:, cell].split(step), projected[:, cell].split(step), strict=True):
                result.copy_(linear(part.to(dtype).contiguous(), own.T))
    return bench.probe(task, Grid(projected, cells)).outcome


def random_weights_scores(bench: Workbench, intact: Sequence[Fitted]) -> Iterator[Score]:
    """What the architecture gives before any training."""
    untrained = bench.model.with_random_weights(int(bench.plan.settings.seed) + 1)
    for fitted, outcome in zip(intact, bench.outcomes(Reading("it untrained", untrained, bench.layers)), strict=True):
        yield from _compared("random-weights", fitted, outcome)


def _compared(condition: str, fitted: Fitted, outcome: Outcome) -> Iterator[Score]:
    return outcome.scores(fitted.task.name, condition, fitted.outcome.at(outcome.cells))


ON_INTACT_ACTIVATIONS = {
    "selectivity": Control(_control_task_outcome, _selectivity_scores),
    "code-length": Control(code_lengths, lambda fitted, coded: coded.scores(fitted.task.name, "online-code")),
    "random-projection": Control(_projected_outcome, partial(_compared, "random-projection")),
}
