"""The bootstrap against brute force, and its promises in seeded simulations."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, spearmanr
from sklearn.metrics import r2_score, recall_score

from lingprobe.corpus.sentence import Word
from lingprobe.models.encoding import RowSource
from lingprobe.probing.bootstrap import ERROR_RATE, Bootstrap, interval
from lingprobe.probing.labels import TaskOptions
from lingprobe.probing.scores import Cell, Outcome
from lingprobe.probing.tasks import build_task
from lingprobe.solvers.settings import Settings

WORDS = 8


def simulated(sentences, seed):
    """Rows whose errors go together within a sentence, so that treating them as independent would fail."""
    random = numpy.random.default_rng(seed)
    numbers = numpy.arange(sentences).repeat(random.integers(2, 15, sentences))

    def noise(*shape):
        return random.normal(size=(sentences, *shape))[numbers] + random.normal(size=(len(numbers), *shape))

    classes, truth = random.choice(3, len(numbers), p=[0.6, 0.3, 0.1]), noise(1).round()
    right = noise(1) + noise(2) / 2 + [1.0, 1.3] > classes[:, None] / 2
    return (*map(torch.from_numpy, (numbers, classes, right, truth, (truth + noise(1)) * 0.6)),)


def all_draws(bootstrap, numbers, classes, right, truth, predicted):
    accuracy = bootstrap.mean(right, numbers)
    columns = [
        accuracy[:, :1],
        bootstrap.balanced_mean(right[:, :1], numbers, classes),
        bootstrap.r2(predicted, truth, numbers),
        bootstrap.spearman(predicted, truth, numbers),
        accuracy[:, 1:] - accuracy[:, :1],
    ]
    return torch.cat(columns, dim=1)


@given(st.integers(0, 1000))
def test_each_draw_is_the_score_of_that_resample(seed):
    numbers, classes, right, truth, predicted = data = simulated(300, seed)
    bootstrap = Bootstrap(300, 3, seed)
    copies = bootstrap.sums(torch.eye(300), torch.arange(300)).long()
    assert copies.sum(1).tolist() == [300] * 4
    for draw, counts in zip(all_draws(bootstrap, *data), copies, strict=True):
        rows = torch.arange(len(numbers)).repeat_interleave(counts[numbers])
        answers = torch.where(right[rows, 0], classes[rows], -1)
        balanced = recall_score(classes[rows], answers, labels=[0, 1, 2], average="macro")
        expected = [right[rows, 0].double().mean().item(), balanced, r2_score(truth[rows], predicted[rows])]
        assert draw[:3].tolist() == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_spearmans_resamples_are_exact_to_first_order(seed):
    numbers, _, _, truth, predicted = simulated(20, seed)
    predicted, bootstrap, fine = predicted.round(decimals=1), Bootstrap(20, 2, seed), 300
    draws = bootstrap.spearman(predicted, truth, numbers)[:, 0]
    assert draws[0].item() == pytest.approx(spearmanr(predicted, truth).statistic)
    for draw, counts in zip(draws[1:], bootstrap.sums(torch.eye(20), torch.arange(20)).long()[1:], strict=True):
        # A small step toward the resample, and one away from it.
        steps = [torch.arange(len(numbers)).repeat_interleave(fine + way * (counts[numbers] - 1)) for way in (1, -1)]
        toward, away = (spearmanr(predicted[rows], truth[rows]).statistic for rows in steps)
        assert (draw - draws[0]).item() == pytest.approx((toward - away) * fine / 2, abs=1e-5)


def test_intervals_reach_their_coverage():
    truth, runs = all_draws(Bootstrap(100_000, 0, 0), *simulated(100_000, 10_000))[0], 500
    bounds = [interval(all_draws(Bootstrap(200, 400, seed), *simulated(200, seed))) for seed in range(runs)]
    covered = sum(((low <= truth) & (truth <= high)).long() for low, high in bounds)
    fewest, most = binom.interval(0.998, runs, 1 - ERROR_RATE)
    assert ((fewest <= covered) & (covered <= most)).all(), covered / runs


def scores_of_heads(values, labels):
    """Through the study's own path. The last third of the rows test."""
    sources = [RowSource(Word("", 0, 0, str(int(label))), "", 0, row // WORDS) for row, label in enumerate(labels)]
    split = len(labels) * 2 // 3
    task = build_task("pos", sources[:split], sources[split:], TaskOptions(0.15))
    bootstrap = Bootstrap(len(labels) // 3 // WORDS, 400, 0)
    probes = task.fit(values[:split], Settings(0.01, "torch", validate=True))
    cells = [Cell(1, head + 1) for head in range(values.shape[1])]
    outcome = Outcome(cells, task.evaluate(probes, values[split:], bootstrap), {"validation": probes.validation})
    return [s for s in outcome.scores("pos", "probe", chance=task.chance(bootstrap)) if s.metric == "accuracy"]


def test_shuffled_labels_stay_within_the_error_rate():
    """Even classes are the hard case: a guess often beats the training majority."""
    torch.manual_seed(0)
    runs = [scores_of_heads(torch.randn(720, 48, 4), torch.randperm(720) % 2) for _ in range(100)]
    assert sum(any(score.beats_baseline for score in run) for run in runs) <= ERROR_RATE * len(runs)


def test_a_weak_signal_is_found_in_its_head_alone():
    torch.manual_seed(0)
    values, labels = torch.randn(2400, 48, 4), torch.randperm(2400) % 2
    values[:, 6, 0] += 0.8 * labels
    scores = scores_of_heads(values, labels)
    assert [score.head for score in scores if score.beats_baseline] == [7]
    best = max(scores, key=lambda score: score.validation)
    assert (best.head, best.ci_low < 0.655 < best.ci_high) == (7, True)  # the Bayes accuracy


def test_one_test_sentence_proves_nothing():
    bootstrap, sentences = Bootstrap(1, 200, 0), torch.zeros(5, dtype=torch.long)
    outcome = Outcome([Cell(1, 1)], {"accuracy": bootstrap.mean(torch.ones(5, 1), sentences)})
    (score,) = outcome.scores("pos", "probe", chance=bootstrap.mean(torch.zeros(5, 1), sentences))
    assert (score.p_value, score.beats_baseline) == (1, False)
