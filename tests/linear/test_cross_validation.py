"""`l2="auto"` on few rows: its folds, its choice, and its score."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_softmax_optimal, host
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler

from lingprobe import RidgeProbe, SoftmaxProbe
from lingprobe.linear import grid
from lingprobe.linear.folds import assign_folds
from lingprobe.linear.grid import Features, GramCache, SolverSettings
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax


def activations(rows, width, classes=2, strengths=(0.0, 0.5, 1.0, 6.0)):
    """Correlated cells, from one that knows nothing of the labels to one that separates them."""
    torch.manual_seed(0)
    labels, mixing = torch.arange(rows) % classes, torch.randn(40, width) / torch.arange(1, 41)[:, None] ** 0.7
    signal = torch.randn(classes, 1, 40)[labels] * torch.tensor(strengths)[:, None] / 4
    X = (torch.randn(rows, len(strengths), 40) + signal) @ mixing
    return X + 0.2 * torch.randn_like(X), labels


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=2), st.integers(0, 99))
def test_folds_keep_groups_whole_and_are_never_empty(rows, seed):
    groups, labels = torch.tensor([*rows, (31, 0)]).T
    folds = assign_folds(groups, seed, labels)
    assert len(torch.stack([groups, folds]).unique(dim=1).T) == len(groups.unique())
    assert folds.unique().tolist() == list(range(min(len(groups.unique()), 5)))


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes_are_spread_evenly(seed):
    labels = torch.tensor([0] * 200 + [1] * 10 + [2] * 5)[torch.randperm(215)]
    folds = assign_folds(torch.arange(215), seed, labels)
    assert [labels[folds == fold].bincount().tolist() for fold in range(5)] == [[40, 2, 1]] * 5


@pytest.mark.parametrize("kind", [SoftmaxProbe, RidgeProbe])
@pytest.mark.parametrize(("rows", "width"), [(200, 300), (400, 60)])
def test_the_choice_is_stable_between_seeds(kind, rows, width):
    X, labels = activations(rows, width)
    chosen = torch.stack([kind(random_state=seed).fit(X, labels).l2_ for seed in range(4)]).log10()
    assert (chosen.amax(0) - chosen.amin(0) < 1.01).all(), chosen


@pytest.mark.parametrize("kind", [SoftmaxProbe, RidgeProbe])
def test_a_cell_chooses_the_same_penalty_alone(kind):
    X, labels = activations(200, 300, 3)
    assert kind().fit(X, labels).l2_.tolist() == [kind().fit(cell, labels).l2_.item() for cell in X.unbind(1)]


@pytest.mark.parametrize(("rows", "width", "classes"), [(150, 200, 2), (400, 50, 3)])
def test_the_accuracy_is_that_of_scikit_learn_on_the_same_folds(rows, width, classes):
    (X, labels), groups = activations(rows, width, classes, strengths=[1.5]), torch.arange(rows) // 3
    probes = fit_softmax(Features.of(X), labels, classes, groups, SolverSettings())
    Z, y, right = StandardScaler().fit_transform(host(X[:, 0])), labels.numpy(), 0
    for held in (assign_folds(groups, 0, labels) == torch.arange(5)[:, None]).numpy():
        fit = LogisticRegression(C=(2 if classes == 2 else 1) / (~held).sum() / probes.l2.item(), max_iter=1000)
        right += (fit.fit(Z[~held], y[~held]).predict(Z[held]) == y[held]).sum()
    assert probes.validation.item() == pytest.approx(right / rows, abs=0.02)


@pytest.mark.parametrize(("rows", "width"), [(60, 90), (300, 20), (200, 300), (600, 150)])
def test_ridge_is_near_the_best_on_the_same_weighted_folds(rows, width):
    """By a decomposition and by conjugate gradients, each with fewer rows than features and with more."""
    (X, _), groups = activations(rows, width, strengths=[0.0]), torch.arange(rows) // 2
    target, weights = X[:, 0, :9].sum(1).double() + 2 * torch.randn(rows), torch.randint(1, 4, (rows,)).double()
    probes = fit_ridge(Features(X, torch.arange(rows), weights), target[:, None], groups, SolverSettings())
    y, w = host(target), host(weights)
    Z = StandardScaler().fit(host(X[:, 0]), sample_weight=w).transform(host(X[:, 0]))

    def score(l2):
        predicted = numpy.empty(rows)
        for held in (assign_folds(groups, 0) == torch.arange(5)[:, None]).numpy():
            predicted[held] = Ridge(w[~held].sum() * l2).fit(Z[~held], y[~held], w[~held]).predict(Z[held])
        return r2_score(y, predicted, sample_weight=w)

    own = score(probes.l2.item())
    assert own > max(map(score, numpy.logspace(-3, 2, 6))) - 0.01
    assert own - 0.05 < probes.validation.item() < own + 0.005  # lower where the folds disagree on the penalty


@pytest.mark.parametrize("l2", ["auto", 1e-2, 1e-5])
@pytest.mark.parametrize("classes", [2, 3])
def test_wide_cells_with_outliers_and_repeated_rows_reach_the_optimum(classes, l2):
    X, labels = activations(60, 150, classes, strengths=[0.0, 1.0, 6.0, 1.0])
    X[..., 0] *= 3000
    X[::20, 1] *= 100
    X[:, 3] = X[torch.arange(60) % 7, 3]
    assert_softmax_optimal(X, labels, SoftmaxProbe(l2).fit(X, labels))


@pytest.mark.parametrize(("l2", "classes", "rows"), [("auto", 3, 601), ("auto", 2, 261), (1e-3, 2, 401)])
def test_the_same_optimum_on_any_number_of_threads(l2, classes, rows):
    (X, labels), threads = activations(rows, 270, classes, strengths=[0.5, 6.0, 2.0]), torch.get_num_threads()
    X[..., 0] += 10_000
    try:
        torch.set_num_threads(1)
        alone = SoftmaxProbe(l2).fit(X, labels)
        torch.set_num_threads(2)
        assert SoftmaxProbe(l2).fit(X, labels).coef_.equal(alone.coef_)
    finally:
        torch.set_num_threads(threads)
    assert_softmax_optimal(X, labels, alone)


def test_label_columns_share_a_gram_matrix_only_for_the_same_rows(monkeypatch):
    (X, labels), made, multiply = activations(60, 150), [], grid.row_products
    monkeypatch.setattr(grid, "row_products", lambda rows: made.append(1) or multiply(rows))

    def fit_all(settings):
        return [
            fit_softmax(Features(X, torch.arange(50)), labels[:50], 2, torch.arange(50), settings),
            fit_softmax(Features(X, torch.arange(50)), torch.arange(50) % 3, 3, torch.arange(50), settings),
            fit_ridge(Features(X, torch.arange(50)), X[:50, 0, :1].double(), torch.arange(50), settings),
            fit_softmax(Features(X, torch.arange(10, 60)), labels[:50], 2, torch.arange(50), settings),
        ]

    shared = fit_all(SolverSettings(grams=GramCache()))
    assert len(made) == 2
    assert all(own.coef.equal(alone.coef) for own, alone in zip(shared, fit_all(SolverSettings()), strict=True))


def test_constant_features_score_about_the_majority():
    labels = (torch.arange(100) % 4 == 0).long()
    probes = fit_softmax(Features.of(torch.ones(100, 1, 200)), labels, 2, torch.arange(100), SolverSettings())
    assert (probes.validation.item(), probes.converged.item()) == (pytest.approx(0.75), True)
