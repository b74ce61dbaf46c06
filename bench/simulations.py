"""Seeded simulations of what the intervals and the tests of heads promise."""

from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from lingprobe.data.sentence import Word
from lingprobe.linear.grid import SolverSettings
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.registry import TaskOptions, build_task
from lingprobe.probing.statistics import Bootstrap, Cell, Outcome, Score, interval

METRICS = ("accuracy", "balanced accuracy", "R²", "Spearman", "paired difference")
_WORDS = 8


class Rows(NamedTuple):
    sentences: Tensor
    classes: Tensor
    right: Tensor  # [rows, 2]: whether each of two classifiers is
    truth: Tensor
    predicted: Tensor


def simulated(sentences: int, seed: int) -> Rows:
    """Errors go together within a sentence, so that treating rows as independent would fail."""
    random = numpy.random.default_rng(seed)
    numbers = numpy.arange(sentences).repeat(random.integers(2, 15, sentences))

    def noise(*shape: int) -> numpy.ndarray:
        return random.normal(size=(sentences, *shape))[numbers] + random.normal(size=(len(numbers), *shape))

    classes, truth = random.choice(3, len(numbers), p=[0.6, 0.3, 0.1]), noise(1).round()
    right = noise(1) + noise(2) / 2 + [1.0, 1.3] > classes[:, None] / 2
    return Rows(*map(torch.from_numpy, (numbers, classes, right, truth, (truth + noise(1)) * 0.6)))


def all_draws(bootstrap: Bootstrap, rows: Rows) -> Tensor:
    """A column for each of `METRICS`."""
    accuracy = bootstrap.mean(rows.right, rows.sentences)
    columns = [
        accuracy[:, :1],
        bootstrap.balanced_mean(rows.right[:, :1], rows.sentences, rows.classes),
        bootstrap.r2(rows.predicted, rows.truth, rows.sentences),
        bootstrap.spearman(rows.predicted, rows.truth, rows.sentences),
        accuracy[:, 1:] - accuracy[:, :1],
    ]
    return torch.cat(columns, dim=1)


def times_covered(runs: int, sentences: int, resamples: int) -> Tensor:
    """How many test sets' intervals hold each metric's value on a very large one."""
    truth = all_draws(Bootstrap(200_000, 0, 0), simulated(200_000, runs))[0]
    draws = (all_draws(Bootstrap(sentences, resamples, seed), simulated(sentences, seed)) for seed in range(runs))
    return torch.stack([(low <= truth) & (truth <= high) for low, high in map(interval, draws)]).sum(0)


def scores_of_heads(values: Tensor, labels: Tensor) -> list[Score]:
    """Accuracies, by the study's own path. The last third of the rows test."""
    sources = [RowSource(Word("", 0, 0, str(int(label))), "", 0, row // _WORDS) for row, label in enumerate(labels)]
    split = len(labels) * 2 // 3
    task = build_task("pos", sources[:split], sources[split:], TaskOptions(0.15))
    bootstrap = Bootstrap(len(labels) // 3 // _WORDS, 400, 0)
    probes = task.fit(values[:split], SolverSettings(0.01, "torch", validate=True))
    cells = [Cell(1, head + 1) for head in range(values.shape[1])]
    outcome = Outcome(cells, task.evaluate(probes, values[split:], bootstrap), {"validation": probes.validation})
    scores = outcome.scores("pos", "probe", test=partial(bootstrap.p_values, task.chance(bootstrap)))
    return [score for score in scores if score.metric == "accuracy"]


def false_alarms(runs: int) -> int:
    """In how many studies of 48 heads on shuffled labels any head beats the baseline.

    Two even classes are the hard case: a guess often beats the training majority.
    """
    torch.manual_seed(0)
    studies = (scores_of_heads(torch.randn(720, 48, 4), torch.randperm(720) % 2) for _ in range(runs))
    return sum(any(score.beats_baseline for score in scores) for scores in studies)
