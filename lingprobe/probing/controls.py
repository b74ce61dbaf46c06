"""What a probe's score is compared with.

A baseline uses no activations, and the ceiling is the most that the tokenizer allows.
Controls check that a score reflects the trained model, and not the probe's own power or the layer's width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.grid import SolverSettings
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.dataset import TokenizedDataset
from lingprobe.probing.registry import Task
from lingprobe.probing.statistics import Bootstrap, Cell, Outcome, Score
from lingprobe.probing.study import Extraction, Fit, Fitted, Grid, Study
from lingprobe.probing.tasks import Examples, RowTask
from lingprobe_kernels import HOST, full_precision, linear, piece_size

_CODE_BLOCK_ENDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
# A penalty that was chosen with the labels has to be sent too. It is one of fewer than 32.
_PENALTY_BITS = 5


def baseline_scores(task: Task, bootstrap: Bootstrap) -> Iterator[Score]:
    for name, own in task.baselines(bootstrap).items():
        yield from Outcome([Cell()], own).scores(task.name, name)


def ceiling_scores(
    tasks: Sequence[Task], dataset: TokenizedDataset, bootstrap: Bootstrap, unknown_alike: bool = False
) -> Iterator[Score]:
    """The best possible score of each task that tests words that share a token or are unknown.

    Rows that are the same tokens of the same input have the same activations, so they get one answer.
    With `unknown_alike`, so do all rows that are nothing but the unknown token, as if their context told nothing.
    """
    text, training_rows = dataset.text, dataset.training_rows

    def in_test(rows: list[int]) -> Tensor:
        return torch.tensor([row - training_rows for row in rows if row >= training_rows], device=HOST).long()

    unknown = in_test(text.unknown_rows)
    obscured = unknown if unknown_alike else torch.cat([in_test(text.sharing_rows), unknown])
    if not len(obscured):
        return
    kinds = _kinds(text, training_rows)
    if unknown_alike:
        kinds[unknown] = kinds.max() + 1
    for task in tasks:
        if torch.isin(task.test_rows, obscured).any():
            yield from Outcome([Cell()], task.ceiling(kinds, bootstrap)).scores(task.name, "ceiling")


def _kinds(text: EncodedText, training_rows: int) -> Tensor:
    """For each test row, a number that only rows with the same activations share."""
    inputs: dict[tuple[int, ...], int] = {}
    places: list[tuple[int, ...]] = [()] * (len(text.sources) - training_rows)
    for token_ids, rows, spans in (window for window in text.windows if window.rows[0] >= training_rows):
        number = inputs.setdefault(tuple(token_ids), len(inputs))
        for row, span in zip(rows, spans, strict=True):
            places[row - training_rows] += (number, span.start, span.stop)
    numbers: dict[tuple[int, ...], int] = {}
    return torch.tensor([numbers.setdefault(own, len(numbers)) for own in places], device=HOST)


class Control(NamedTuple):
    """One that needs only the intact activations. `measure` gives None where it does not apply."""

    measure: Callable[[Study, Task, Grid, Fit], Outcome | None]
    scores: Callable[[Fitted, Outcome], Iterator[Score]]


def _control_task_outcome(study: Study, task: Task, grid: Grid, real: Fit) -> Outcome | None:
    if (control := task.control_task(study.random())) is None:
        return None
    return study.probe(control, grid, real).outcome


def _selectivity_scores(fitted: Fitted, control: Outcome) -> Iterator[Score]:
    """Hewitt and Liang: the score on the task, less the same probe's on labels that can only be memorised."""
    task, _, real = fitted
    yield from control.scores(task.name, "control-task", real)
    leads = {metric: draws - control.draws[metric] for metric, draws in real.draws.items()}
    yield from Outcome(real.cells, leads).scores(task.name, "selectivity")


def _projected_outcome(study: Study, task: Task, grid: Grid, real: Fit) -> Outcome | None:
    """What any directions of a layer would score, as many as a head has."""
    if not grid.of_layers:
        return None
    spec, (values, cells, _) = study.model.spec, grid
    dtype = torch.promote_types(values.dtype, torch.float32)
    drawn = torch.randn(len(study.layers), values.shape[2], spec.head_width, generator=study.random(), device=HOST)
    directions = torch.linalg.qr(drawn[[study.layers.index(cell.layer or 0) for cell in cells]]).Q
    projected = values.new_empty(len(values), len(cells), directions.shape[2], dtype=dtype)
    step = max(piece_size(values.device) // values.shape[2], 1)  # so that no whole layer is copied
    with full_precision(values.device):
        for cell, own in enumerate(directions.to(values.device, dtype)):
            for part, result in zip(values[:, cell].split(step), projected[:, cell].split(step), strict=True):
                result.copy_(linear(part.to(dtype).contiguous(), own.T))
    return study.probe(task, Grid(projected, cells)).outcome


def random_weights_scores(study: Study, intact: Sequence[Fitted]) -> Iterator[Score]:
    """What the architecture gives before any training."""
    untrained = study.model.with_random_weights(int(study.config.settings.seed) + 1)
    outcomes = study.outcomes(Extraction("it untrained", untrained, study.layers))
    for fitted, outcome in zip(intact, outcomes, strict=True):
        yield from _compared("random-weights", fitted, outcome)


def _compared(condition: str, fitted: Fitted, outcome: Outcome) -> Iterator[Score]:
    return outcome.scores(fitted.task.name, condition, fitted.outcome.at(outcome.cells))


def code_lengths(study: Study, task: Task, grid: Grid, fit: Fit) -> Outcome | None:
    if not (isinstance(task, RowTask) and task.classes):
        return None
    places = torch.randperm(int(task.train.sentences.max()) + 1, generator=study.random(), device=HOST)
    shuffled = replace(task, train=task.train.take(places[task.train.sentences].argsort(stable=True)))
    coded = online_code(shuffled, grid.values, fit.probes.l2.to(grid.values.device), study.settings_for(grid.values))
    bits, converged = (column.cpu() for column in coded)
    bits = bits + _PENALTY_BITS * (study.config.settings.l2 == "auto")
    uniform = len(task.train.rows) * math.log2(len(task.classes))
    return Outcome(
        grid.cells, {"code_length": bits[None], "compression": uniform / bits[None]}, {"converged": converged}
    )


ON_INTACT_ACTIVATIONS = {
    "selectivity": Control(_control_task_outcome, _selectivity_scores),
    "code-length": Control(code_lengths, lambda fitted, coded: coded.scores(fitted.task.name, "online-code")),
    "random-projection": Control(_projected_outcome, partial(_compared, "random-projection")),
}


def online_code(task: RowTask, values: Tensor, penalties: Tensor, settings: SolverSettings) -> tuple[Tensor, Tensor]:
    """Each cell's bits for the training rows in their order, and whether all its fits converged.

    Voita and Titov's code sends the labels to someone who has the features. Both sides fit a probe to the labels sent
    so far, and use it to encode the next block.
    """
    count, classes = len(task.train.rows), len(task.classes)
    ends = [_past_copies(task.train, max(round(share * count), 1)) for share in _CODE_BLOCK_ENDS]
    bits = torch.full_like(penalties, ends[0] * math.log2(classes))
    converged = torch.ones_like(penalties, dtype=torch.bool)
    rows = torch.arange(count, device=HOST)
    for start, stop in pairwise(ends):
        sent, block = task.train.take(rows[:start]), task.train.take(rows[start:stop])
        # Scaled so that every fit has the prior on its weights that the full fit has.
        chances, finished = _chances(task, sent, block, values, penalties * count / start, settings)
        # Laplace's rule, so that a class not yet seen can still be sent.
        bits -= ((start * chances.double() + 1) / (start + classes)).log2().sum(0)
        converged &= finished
    return bits, converged


def _past_copies(train: Examples, end: int) -> int:
    """Where a block ends so that no text is coded by a probe that was fitted to a copy of it. Copies are adjacent."""
    rows = (train.sentences == train.sentences[end - 1]).nonzero()[:, 0].tolist()
    return end if train.sources[rows[0]].sentence == train.sources[rows[-1]].sentence else rows[-1] + 1


def _chances(
    task: RowTask, sent: Examples, block: Examples, values: Tensor, penalties: Tensor, settings: SolverSettings
) -> tuple[Tensor, Tensor | bool]:
    """What a probe of the rows sent gives to each label of the block, [rows, cells], and whether it converged."""
    seen, labels = sent.targets.unique(return_inverse=True)
    known = torch.isin(block.targets, seen)[:, None].to(values.device)
    if len(seen) < 2 or not len(known):
        return known, True
    so_far = replace(task, classes=[task.classes[number] for number in seen], train=replace(sent, targets=labels))
    probes = so_far.fit(values, settings, penalties)
    truth = torch.searchsorted(seen, block.targets).clamp_max(len(seen) - 1).to(values.device)
    return probes.probabilities(block.features(values), truth, settings.backend) * known, probes.converged
