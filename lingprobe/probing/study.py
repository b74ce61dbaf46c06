"""The whole job: read the text with the model once, then fit and score every task on every cell."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lingprobe.corpus.sentence import Sentence
from lingprobe.errors import InputError
from lingprobe.models.capture import Activations, capture
from lingprobe.models.encoding import RowSource, encode
from lingprobe.models.language_model import LanguageModel
from lingprobe.probing.baselines import baseline_scores
from lingprobe.probing.scores import Score, measure
from lingprobe.probing.tasks import Task, TaskOptions, UnfitTask, build_task
from lingprobe.solvers.features import Features
from lingprobe.solvers.ridge import fit_ridge
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.softmax import fit_softmax

# Opens a stage of the work, given its name and size, and yields a function to call with each advance.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
Cell = tuple[int, int | None]  # layer, head


@dataclass(frozen=True)
class Plan:
    tasks: list[str]
    options: TaskOptions
    layers: Sequence[int] | None  # None for all
    heads: bool
    pool: str
    settings: Settings


@dataclass(frozen=True)
class Findings:
    scores: list[Score]
    rows: dict[str, tuple[int, int]]  # for each task, how many trained and how many tested
    skipped: dict[str, str]  # task -> why
    words_without_tokens: int


def run_study(
    model: LanguageModel, train: list[Sentence], test: list[Sentence], plan: Plan, progress: Progress
) -> Findings:
    layers = _layers(plan.layers, len(model.anatomy.blocks))
    text = encode(train + test, model.tokenizer, model.anatomy, plan.pool)
    training_rows = sum(source.sentence < len(train) for source in text.sources)
    tasks, skipped = _tasks(plan, text.sources, training_rows)
    with progress("reading the text", len(text.sources)) as advance:
        activations = capture(model.network, model.anatomy, text, layers, plan.heads, training_rows, advance=advance)
    grids = _grids(activations)
    scores: list[Score] = []
    for task in tasks:
        scores += baseline_scores(task)
        with progress(f"probing {task.name}", sum(values[0].numel() for values, _ in grids)) as advance:
            for values, cells in grids:
                # A wide cell is that much more work, so progress counts features.
                settings = replace(plan.settings, advance=_scaled(advance, values.shape[2]))
                scores += _probe_scores(task, values, cells, settings)
    rows = {task.name: (len(task.train.rows), len(task.test.rows)) for task in tasks}
    return Findings(scores, rows, skipped, text.words_without_tokens)


def _layers(wanted: Sequence[int] | None, blocks: int) -> list[int]:
    """Always with layer 0, which the gains are measured from."""
    if wanted is None:
        return list(range(blocks + 1))
    for layer in wanted:
        if layer not in range(blocks + 1):
            raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {blocks}")
    return sorted({0, *map(int, wanted)})


def _tasks(plan: Plan, sources: list[RowSource], training_rows: int) -> tuple[list[Task], dict[str, str]]:
    tasks, skipped = [], {}
    for name in plan.tasks:
        try:
            tasks.append(build_task(name, sources, training_rows, plan.options))
        except UnfitTask as reason:
            skipped[name] = str(reason)
    if not tasks:
        raise InputError("no task can run. " + "; ".join(f"{name}: {why}" for name, why in skipped.items()))
    return tasks, skipped


def _grids(activations: Activations) -> list[tuple[Tensor, list[Cell]]]:
    """The layers, then the heads, each as [rows, cells, width] with the cells' names."""
    layers: list[Cell] = [(layer, None) for layer in activations.layer_numbers]
    numbers = range(1, activations.heads.shape[2] + 1)
    heads: list[Cell] = [(layer, head) for layer in activations.head_layer_numbers for head in numbers]
    grids = [(activations.layers, layers), (activations.heads.flatten(1, 2), heads)]
    return [(values, cells) for values, cells in grids if cells]


def _scaled(advance: Callable[[int], None], factor: int) -> Callable[[int], None]:
    return lambda count: advance(count * factor)


def _probe_scores(task: Task, values: Tensor, cells: list[Cell], settings: Settings) -> Iterator[Score]:
    device = values.device
    train, test = Features(values, task.train.rows.to(device)), Features(values, task.test.rows.to(device))
    sentences = torch.tensor([source.sentence for source in task.train.sources], device=device)
    if task.classes:
        probes = fit_softmax(train, task.train.targets.to(device), task.classes, sentences, settings)
        predicted = probes.top_classes(test)
    else:
        probes = fit_ridge(train, task.train.targets.to(device), sentences, settings)
        predicted = probes.outputs(test)
    for metric, results in measure(task, predicted).items():
        columns = cells, results, probes.l2.tolist(), probes.converged.tolist()
        for (layer, head), value, l2, converged in zip(*columns, strict=True):
            yield Score(task.name, "probe", layer, head, metric, value, l2, converged)
