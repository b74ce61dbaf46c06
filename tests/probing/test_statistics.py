"""The bootstrap against brute force, and its promises in seeded simulations."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, spearmanr
from sklearn.metrics import r2_score, recall_score

from bench.simulations import all_draws, false_alarms, scores_of_heads, simulated, times_covered
from lingprobe.probing import statistics
from lingprobe.probing.statistics import ERROR_RATE, Bootstrap


@given(st.integers(0, 1000))
def test_each_draw_is_the_score_of_that_resample(seed):
    numbers, classes, right, truth, predicted = data = simulated(300, seed)
    bootstrap = Bootstrap(300, 3, seed)
    copies = bootstrap.sums(torch.eye(300), torch.arange(300)).long()
    assert copies.sum(1).tolist() == [300] * 4
    for draw, counts in zip(all_draws(bootstrap, data), copies, strict=True):
        rows = torch.arange(len(numbers)).repeat_interleave(counts[numbers])
        answers = torch.where(right[rows, 0], classes[rows], -1)
        balanced = recall_score(classes[rows], answers, labels=[0, 1, 2], average="macro")
        expected = [right[rows, 0].double().mean().item(), balanced, r2_score(truth[rows], predicted[rows])]
        assert draw[:3].tolist() == pytest.approx(expected)


@given(st.integers(0, 1000), st.integers(1, 2000))
def test_draws_do_not_depend_on_the_pieces_in_which_they_are_made(seed, size):
    data = simulated(40, seed)
    expected = all_draws(Bootstrap(40, 30, seed), data)
    with patch.multiple(statistics, piece_size=lambda device: size, _RANKS_AT_ONCE=size):
        torch.testing.assert_close(all_draws(Bootstrap(40, 30, seed), data), expected)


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
    covered = times_covered(runs=500, sentences=200, resamples=400)
    fewest, most = binom.interval(0.998, 500, 1 - ERROR_RATE)
    assert ((fewest <= covered) & (covered <= most)).all(), covered


def test_shuffled_labels_stay_within_the_error_rate():
    assert false_alarms(100) <= ERROR_RATE * 100


def test_a_weak_signal_is_found_in_its_head_alone():
    torch.manual_seed(0)
    values, labels = torch.randn(2400, 48, 4), torch.randperm(2400) % 2
    values[:, 6, 0] += 0.8 * labels
    scores = scores_of_heads(values, labels)
    assert [score.head for score in scores if score.beats_baseline] == [7]
    best = max(scores, key=lambda score: score.validation)
    assert (best.head, best.ci_low < 0.655 < best.ci_high) == (7, True)  # the Bayes accuracy


@pytest.mark.parametrize("sentences", [1, 2, 3, 5, 10, 20])
def test_a_few_sentences_that_agree_by_luck_prove_nothing(sentences):
    torch.manual_seed(0)
    bootstrap, numbers = Bootstrap(sentences, 1000, 0), torch.arange(sentences)
    chance = bootstrap.mean(torch.zeros(sentences, 1), numbers)
    studies = (bootstrap.p_values(chance, bootstrap.mean(torch.randn(sentences, 48), numbers)) for _ in range(400))
    assert sum(p_values.min() <= ERROR_RATE for p_values in studies) <= ERROR_RATE * 400


def test_r2_ignores_an_offset_as_large_as_a_timestamp():
    truth = torch.arange(100.0, dtype=torch.float64)[:, None]
    predicted, bootstrap, rows = truth + 15 * truth.sin(), Bootstrap(100, 5, 0), torch.arange(100)
    torch.testing.assert_close(
        bootstrap.r2(predicted + 1.7e9, truth + 1.7e9, rows), bootstrap.r2(predicted, truth, rows)
    )
