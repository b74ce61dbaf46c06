"""Checks that a score reflects the trained model, and not the probe's own power or the layer's width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from lingprobe.probing.scores import Outcome, Score
from lingprobe.probing.tasks import Examples, Task
from lingprobe.probing.workbench import Fitted, Grid, Workbench
from lingprobe_kernels.matmul import full_precision, linear

# Identity is such a task already, and a whole text has no type that recurs.
_WITHOUT_CONTROL_TASK = ("identity", "label")


def selectivity_scores(bench: Workbench, grids: Sequence[Grid], intact: Sequence[Fitted]) -> Iterator[Score]:
    """Hewitt and Liang: the score on the task, less the same probe's on labels that can only be memorised."""
    for fitted in intact:
        task, real = fitted.task, fitted.outcome
        if isinstance(task, Task) and task.name not in _WITHOUT_CONTROL_TASK:
            control = bench.probe(f"control {task.name}", control_task(task, bench.random()), grids, fitted).outcome
            yield from control.scores(task.name, "control-task", real)
            leads = {metric: draws - control.draws[metric] for metric, draws in real.draws.items()}
            yield from Outcome(real.cells, leads).scores(task.name, "selectivity")


def control_task(task: Task, random: torch.Generator) -> Task:
    """Each word type gets one label, drawn from those of the training rows."""
    types = dict.fromkeys(source.type for source in task.train.sources + task.test.sources)
    drawn = torch.randint(len(task.train.rows), (len(types),), generator=random)
    model_rows = dict(zip(types, drawn.tolist(), strict=True))

    def relabelled(examples: Examples) -> Examples:
        return replace(examples, targets=task.train.targets[[model_rows[source.type] for source in examples.sources]])

    return replace(task, train=relabelled(task.train), test=relabelled(task.test))


def random_projection_scores(bench: Workbench, layers: Grid, intact: Sequence[Fitted]) -> Iterator[Score]:
    """What any directions of a layer would score, as many as a head has."""
    anatomy, (values, cells) = bench.model.anatomy, layers
    dtype = torch.promote_types(values.dtype, torch.float32)
    directions = torch.linalg.qr(torch.randn(len(cells), anatomy.width, anatomy.head_width, generator=bench.random())).Q
    with full_precision(values.device):
        pairs = zip(values.unbind(1), directions.to(values.device, dtype), strict=True)
        projected = torch.stack([linear(layer.to(dtype).contiguous(), own.T) for layer, own in pairs], dim=1)
    yield from _compared(bench, "random-projection", "projected", [Grid(projected, cells)], intact)


def random_weights_scores(bench: Workbench, intact: Sequence[Fitted]) -> Iterator[Score]:
    """What the architecture gives before any training."""
    untrained = bench.model.with_random_weights(int(bench.plan.settings.seed) + 1)
    grids = bench.read("reading it untrained", untrained, bench.layers)
    yield from _compared(bench, "random-weights", "untrained", grids, intact)


def _compared(
    bench: Workbench, condition: str, stage: str, grids: Sequence[Grid], intact: Sequence[Fitted]
) -> Iterator[Score]:
    for task, _, real in intact:
        outcome = bench.probe(f"{stage} {task.name}", task, grids).outcome
        yield from outcome.scores(task.name, condition, real.at(outcome.cells))
