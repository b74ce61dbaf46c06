"""Every back end reaches the optimum that float64 scikit-learn finds."""

from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_ridge_optimal, assert_softmax_optimal, host
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lingprobe import RidgeProbe, SoftmaxProbe
from lingprobe.linear.grid import Features, SolverSettings, accuracy, hold_out, r2, spearman
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax

pytestmark = pytest.mark.usefixtures("quick_interpreter")
CASES = "plain", "constant", "duplicate", "far mean", "wide", "separable", "seen once", "binary", "outliers", "99 to 1"
IN_THE_INTERPRETER = "constant", "wide", "binary"


def make_case(name, seed=0):
    """Features [rows, 2, width] in fp32, class numbers, and a regression target."""
    torch.manual_seed(seed)
    rows, width = (30, 50) if name == "wide" else (120, 9)
    labels = torch.arange(rows) % (2 if name == "binary" else 4)
    if name == "seen once":
        labels[7] = 4
    if name == "99 to 1":
        labels = (torch.arange(rows) == 5).long()
    X = torch.randn(rows, 2, width) + torch.randn(5, 2, width)[labels] * (8 if name == "separable" else 0.7)
    target = X[:, 0, 0] + X[:, 1, 1] + torch.randn(rows)
    if name == "constant":
        X[:, 0, 2], X[:, 1] = 0.1, 1234.567
    if name == "duplicate":
        X[..., 3], X[..., 4] = X[..., 0], -3 * X[..., 0]
    if name == "far mean":
        X += 10_000
    if name == "outliers":
        X[::17] *= 300
    return X, labels, target


@pytest.mark.parametrize("l2", [1e-2, pytest.param(1e-5, marks=pytest.mark.exhaustive_in_interpreter)])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.exhaustive_in_interpreter] * (case not in IN_THE_INTERPRETER))
        for case in CASES
    ],
)
def test_hard_cases(backend, device, case, l2):
    X, labels, target = make_case(case)
    assert_softmax_optimal(X, labels, SoftmaxProbe(l2, backend).fit(X.to(device), labels))
    assert_ridge_optimal(X, target, RidgeProbe(l2, backend).fit(X.to(device), target))


@pytest.mark.parametrize("l2", [1e-2, 1e-5])
@pytest.mark.parametrize("case", CASES)
def test_hard_cases_that_the_cpu_would_not_give_to_lbfgs(case, l2, monkeypatch):
    monkeypatch.setattr("lingprobe.linear.softmax._in_the_span", lambda *_: False)
    X, labels, _ = make_case(case)
    assert_softmax_optimal(X, labels, SoftmaxProbe(l2).fit(X, labels))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_every_input_dtype(backend, device, dtype):
    X, labels, target = make_case("plain")
    X = (X * (70_000 if dtype == torch.bfloat16 else 5000)).to(dtype)  # the squares overflow fp16
    assert_softmax_optimal(X, labels, SoftmaxProbe(1e-3, backend).fit(X.to(device), labels))
    assert_ridge_optimal(X, target, RidgeProbe(1e-3, backend).fit(X.to(device), target))


def test_auto_ends_at_the_optimum_for_the_penalty_it_chose(backend, device):
    X, labels, target = make_case("seen once")
    assert_softmax_optimal(X, labels, SoftmaxProbe(backend=backend).fit(X.to(device), labels))
    assert_ridge_optimal(X, target, RidgeProbe(backend=backend).fit(X.to(device), target))


def test_a_penalty_too_weak_for_fp16(backend, device):
    X, labels, _ = make_case("plain")
    assert_softmax_optimal(X, labels, SoftmaxProbe(1e-7, backend).fit(X.to(device), labels))


@pytest.mark.parametrize("rows", [30, 300, 1100])
def test_wide_correlated_cells(rows):
    """Too wide for every eigenvector: with fewer rows than features, and with more."""
    torch.manual_seed(0)
    X = (torch.randn(rows, 400) / torch.arange(1, 401)) @ torch.randn(400, 400)
    labels = (X[:, :3] + torch.randn(rows, 3)).argmax(1)
    assert_softmax_optimal(X[:, None], labels, SoftmaxProbe(1e-3).fit(X[:, None], labels))
    assert_ridge_optimal(X[:, None], X[:, 0], RidgeProbe().fit(X[:, None], X[:, 0]))


def test_a_long_run_takes_fewer_iterations_with_each_class_s_own_curvature(monkeypatch):
    """Each class is spread along directions of its own, which no one basis suits."""
    torch.manual_seed(0)
    labels, shapes = torch.arange(1500) % 12, torch.randn(12, 16, 16) * 0.3 ** torch.arange(16.0)[:, None]
    X = torch.randn(1500, 1, 16) @ shapes[labels] + 0.5 * torch.randn(12, 1, 16)[labels]
    probe = SoftmaxProbe(1e-5).fit(X, labels)
    assert_softmax_optimal(X, labels, probe)
    monkeypatch.setattr("lingprobe.linear.lbfgs._MAX_BLOCK_ENTRIES", 0)
    assert probe.n_iter_ < 0.8 * SoftmaxProbe(1e-5).fit(X, labels).n_iter_


def test_rounding_noise_is_not_fitted():
    """Few rows of low rank under a weak penalty: in 16 bits, the directions that they lack would seem to tell."""
    torch.manual_seed(0)
    X, labels = (torch.randn(40, 2) @ torch.randn(2, 3 * 200)).view(40, 3, 200), torch.arange(40) % 3
    assert_softmax_optimal(X, labels, SoftmaxProbe(1e-5).fit(X, labels))


@pytest.mark.exhaustive_in_interpreter
def test_a_class_only_in_the_test_rows_counts_as_missed(backend, device):
    X, labels, _ = make_case("separable")
    X = X.to(device)
    probe = SoftmaxProbe(1e-3, backend).fit(X[labels < 3], labels[labels < 3])
    assert probe.score(X, labels).tolist() == [0.75, 0.75]


@given(seed=st.integers(0, 10**6), case=st.sampled_from(CASES), exponent=st.floats(-5, 1))
def test_random_problems(seed, case, exponent):
    X, labels, target = make_case(case, seed)
    assert_softmax_optimal(X, labels, SoftmaxProbe(10**exponent).fit(X, labels))
    assert_ridge_optimal(X, target, RidgeProbe(10**exponent).fit(X, target))


@pytest.mark.parametrize("l2", [1e-3, 1e-9])
@pytest.mark.parametrize("rows", [200, 900])
def test_wide_ridge_weights_are_exact_to_a_thousandth(rows, l2):
    torch.manual_seed(0)
    X, target = (torch.randn(rows, 300) / torch.arange(1, 301)) @ torch.randn(300, 300), torch.randn(rows)
    exact = Ridge(rows * l2, solver="svd").fit(StandardScaler().fit_transform(host(X)), host(target)).coef_
    ours = host(RidgeProbe(l2).fit(X, target).coef_) * host(X).std(0)
    assert numpy.linalg.norm(ours - exact) < 1e-3 * numpy.linalg.norm(exact)


def test_ridge_predictions_survive_a_nearly_singular_system(backend, device):
    X, _, target = make_case("wide")
    unseen = make_case("wide", seed=1)[0]
    predicted = RidgeProbe(1e-8, backend).fit(X.to(device), target).predict(unseen.to(device))
    exact = make_pipeline(StandardScaler(), Ridge(30e-8, solver="svd")).fit(host(X[:, 0]), host(target))
    numpy.testing.assert_allclose(host(predicted[:, 0]), exact.predict(host(unseen[:, 0])), atol=1e-4)


@pytest.mark.parametrize("kind", [SoftmaxProbe, RidgeProbe])
def test_auto_penalises_each_cell_by_its_own_needs(kind):
    torch.manual_seed(0)
    X = torch.randn(1000, 2, 200)
    signal = X[:, 0, 0].clone()
    X[:, 0, 0] = X[:, 0, 1] + 0.1 * signal  # only large, opposed weights recover it
    X[:, 1, :] += 0.07 * signal[:, None]  # faint and spread out, so that a weak penalty overfits
    l2 = kind().fit(X, signal > 0 if kind is SoftmaxProbe else signal).l2_
    assert l2[0] < 1e-2 < l2[1]


def test_ridge_auto_on_many_rows_is_the_held_out_best():
    torch.manual_seed(0)
    X, counts = torch.randn(2100, 1, 150), torch.randint(1, 4, (2100,))
    target, groups, path = (
        X[:, 0, :9].sum(1) + 9 * torch.randn(2100),
        torch.arange(2100) // 6,
        numpy.logspace(-5, 2, 15),
    )
    (kept, held), y, w = hold_out(groups, 0.2, 0), host(target), host(counts)
    Z = StandardScaler().fit(host(X[:, 0]), sample_weight=w).transform(host(X[:, 0]))
    scores = [Ridge(w[kept].sum() * l2).fit(Z[kept], y[kept], w[kept]).score(Z[held], y[held], w[held]) for l2 in path]
    assert RidgeProbe().fit(X, target, counts, groups=groups).l2_[0] == pytest.approx(path[numpy.argmax(scores)])


@pytest.mark.parametrize("case", ["plain", "wide"])
def test_a_weight_counts_as_that_many_rows(backend, device, case):
    X, labels, target = make_case(case)
    counts = torch.randint(4, (len(X),))
    many = partial(torch.repeat_interleave, repeats=counts, dim=0)
    X[counts == 0] = 1e9
    assert_softmax_optimal(many(X), many(labels), SoftmaxProbe(1e-2, backend).fit(X.to(device), labels, counts))
    assert_ridge_optimal(many(X), many(target), RidgeProbe(1e-2, backend).fit(X.to(device), target, counts))


@settings(max_examples=4)
@given(seed=st.integers(0, 10**6), shape=st.sampled_from([(50, 80), (900, 20), (700, 270)]))
def test_weights_and_copies_have_the_same_optimum_under_auto(seed, shape):
    torch.manual_seed(seed)
    X, counts = torch.randn(shape[0], 1, shape[1]), torch.randint(1, 4, shape[:1])
    target, many = X[:, 0, :9].sum(1) + 3 * torch.randn(len(X)), partial(torch.repeat_interleave, repeats=counts, dim=0)
    probe = RidgeProbe().fit(X, target, counts)
    assert_ridge_optimal(many(X), many(target), probe)
    assert_softmax_optimal(many(X), many(target > 0), SoftmaxProbe().fit(X, target > 0, counts))


@settings(max_examples=2)
@given(seed=st.integers(0, 10**6))
@pytest.mark.parametrize("l2", ["auto", 0.01])
@pytest.mark.parametrize(("rows", "cells", "width"), [(105, 2, 768), (60, 24, 64), (1000, 24, 16)])
def test_labels_independent_of_the_features_score_at_chance(rows, cells, width, l2, seed):
    torch.manual_seed(seed)
    scores = []
    for _ in range(10):
        train, test = (Features.of(torch.randn(rows, cells, width)) for _ in range(2))
        (labels, truth), (targets, values) = torch.randint(2, (2, rows)), torch.randn(2, rows, 1).double()
        options = torch.arange(rows), SolverSettings(l2, validate=True)
        softmax, ridge = fit_softmax(train, labels, 2, *options), fit_ridge(train, targets, *options)
        own = (
            softmax.validation,
            accuracy(softmax.top_classes(test), truth),
            ridge.validation,
            r2(ridge.outputs(test), values),
        )
        scores.append(torch.stack(own).mean(1))
    means, errors = torch.stack(scores).mean(0), torch.stack(scores).std(0) / 10**0.5
    assert (means < torch.tensor([0.5, 0.5, 0, 0]) + 4 * errors).all(), (means, errors)


@pytest.mark.parametrize("shape", [(105, 3, 300), (900, 3, 20)])
def test_held_out_labels_shape_no_fit_that_is_scored_on_them(shape):
    """Turning every one of them round then turns each hit into a miss."""
    torch.manual_seed(0)
    features, labels, groups = Features.of(torch.randn(shape)), torch.randint(2, shape[:1]), torch.arange(shape[0])
    turned = torch.where(torch.isin(groups, hold_out(groups, 0.2, 0)[1]), 1 - labels, labels)
    first, second = (
        fit_softmax(features, own, 2, groups, SolverSettings(0.01, validate=True)) for own in (labels, turned)
    )
    assert (first.validation + second.validation).tolist() == pytest.approx([1, 1, 1])


def test_reduced_precision_settings_of_the_caller_do_not_reach_the_solver():
    X, labels, _ = make_case("wide")
    plain = SoftmaxProbe(1e-4).fit(X, labels).coef_
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(SoftmaxProbe(1e-4).fit(X, labels).coef_, plain)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@given(st.lists(st.integers(0, 30), min_size=2).filter(lambda groups: len(set(groups)) > 1), st.integers(0, 99))
def test_groups_are_held_out_whole(groups, seed):
    groups = torch.tensor(groups)
    kept, held = hold_out(groups, 0.2, seed)
    assert sorted(kept.tolist() + held.tolist()) == list(range(len(groups)))
    assert min(len(kept), len(held)) > 0
    assert not torch.isin(groups[kept], groups[held]).any()


@given(st.integers(0, 10**6))
def test_spearman_with_ties(seed):
    torch.manual_seed(seed)
    predicted, truth = torch.randint(6, (40, 2, 1)).float(), torch.randint(4, (40, 1)).double()
    expected = [spearmanr(predicted[:, cell, 0], truth[:, 0]).statistic for cell in range(2)]
    assert spearman(predicted[..., 0].T, truth.T).tolist() == pytest.approx(expected, abs=1e-6)
