"""Voita and Titov's online code: the bits that it takes to send the training labels to someone who has the features.

Both sides fit a probe to the labels sent so far, and use it to encode the next block.
"""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from lingprobe.probing.grids import Fit, Grid
from lingprobe.probing.scores import Outcome
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Examples, Task
from lingprobe.probing.workbench import Workbench
from lingprobe.solvers.settings import Settings
from lingprobe_kernels import HOST

_BLOCK_ENDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
# A penalty that was chosen with the labels has to be sent too. It is one of fewer than 32.
_PENALTY_BITS = 5


def code_lengths(bench: Workbench, task: Task | TreeTask, grid: Grid, fit: Fit) -> Outcome | None:
    if not (isinstance(task, Task) and task.classes):
        return None
    places = torch.randperm(int(task.train.sentences.max()) + 1, generator=bench.random(), device=HOST)
    shuffled = replace(task, train=task.train.take(places[task.train.sentences].argsort(stable=True)))
    coded = online_code(shuffled, grid.values, fit.probes.l2.to(grid.values.device), bench.settings_for(grid.values))
    bits, converged = (column.cpu() for column in coded)
    bits = bits + _PENALTY_BITS * (bench.plan.settings.l2 == "auto")
    uniform = len(task.train.rows) * math.log2(len(task.classes))
    return Outcome(
        grid.cells, {"code_length": bits[None], "compression": uniform / bits[None]}, {"converged": converged}
    )


def online_code(task: Task, values: Tensor, penalties: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Each cell's bits for the training rows in their order, and whether all its fits converged."""
    count, classes = len(task.train.rows), len(task.classes)
    ends = [_past_copies(task.train, max(round(share * count), 1)) for share in _BLOCK_ENDS]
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
    task: Task, sent: Examples, block: Examples, values: Tensor, penalties: Tensor, settings: Settings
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
