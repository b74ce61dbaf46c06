import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy
import pandas
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from lingprobe import InputError, RidgeProbe, SoftmaxProbe, fit_probe

RANDOM = numpy.random.default_rng(0)
Y = numpy.arange(90) % 3
X = (RANDOM.normal(size=(90, 2, 4, 5)) + 2 * RANDOM.normal(size=(3, 2, 4, 5))[Y]).astype(numpy.float32)
FLAT = X[:, 0, 0]
BOTH = pytest.mark.parametrize("kind", [SoftmaxProbe, RidgeProbe])


@pytest.mark.parametrize("convert", [numpy.asarray, torch.tensor])
def test_softmax_shapes_and_kinds(convert):
    features = convert(X)
    probe = SoftmaxProbe().fit(features, convert(Y > 0))
    outputs = {
        (2, 4, 2, 5): [probe.coef_],
        (2, 4, 2): [probe.intercept_],
        (2,): [probe.classes_],
        (2, 4): [probe.l2_, probe.n_iter_, probe.converged_, probe.score(features, Y > 0)],
        (90, 2, 4): [probe.predict(features)],
        (90, 2, 4, 2): [probe.predict_proba(features)],
    }
    for shape, arrays in outputs.items():
        assert all(type(array) is type(features) and array.shape == shape for array in arrays)
    logits = numpy.einsum("nlhd,lhcd->nlhc", X, probe.coef_) + numpy.asarray(probe.intercept_)
    numpy.testing.assert_allclose(torch.tensor(logits).softmax(-1), probe.predict_proba(features), atol=1e-5)


def test_ridge_with_several_targets_matches_scikit_learn():
    targets, wide = RANDOM.normal(size=(90, 3)) * [1, 100, 0.01] + [0, 1e6, 0], X.astype(float)
    probe = RidgeProbe(0.1).fit(wide, targets)
    exact = make_pipeline(StandardScaler(), Ridge(9)).fit(wide[:, 1, 2], targets)
    assert (probe.coef_.shape, probe.intercept_.shape) == ((2, 4, 3, 5), (2, 4, 3))
    numpy.testing.assert_allclose(probe.predict(wide)[:, 1, 2], exact.predict(wide[:, 1, 2]), rtol=1e-9)
    assert probe.score(wide, targets)[1, 2] == pytest.approx(exact.score(wide[:, 1, 2], targets))


def test_probabilities_match_scikit_learn():
    exact = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 9, tol=1e-8)).fit(FLAT, Y)
    probe = SoftmaxProbe(0.1).fit(FLAT, Y)
    numpy.testing.assert_allclose(probe.predict_proba(FLAT), exact.predict_proba(FLAT), atol=3e-3)
    assert type(probe.score(FLAT, Y)) is float


@pytest.mark.parametrize(
    "names", [["b", "a", "c"], [-5, 10**12, 7], [0.5, 1.5, -2.0], [("a", 1), ("a", 2), ("b", 1)], [1, "1", None]]
)
@pytest.mark.parametrize("container", [list, pandas.Series])
def test_labels_of_any_type(names, container):
    labels = [names[number] for number in Y]
    probe, numbered = SoftmaxProbe(0.1).fit(FLAT, container(labels)), SoftmaxProbe(0.1).fit(FLAT, Y)
    assert probe.predict(FLAT).tolist() == [names[number] for number in numbered.predict(FLAT)]
    assert probe.score(FLAT, labels) == numbered.score(FLAT, Y)


@BOTH
def test_awkward_arrays_give_the_same_answer(kind, tmp_path):
    expected = kind(0.1).fit(X, Y).coef_
    numpy.save(tmp_path / "x.npy", X)
    awkward = [
        numpy.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        numpy.load(tmp_path / "x.npy", mmap_mode="r"),
        torch.tensor(X, requires_grad=True),
    ]
    for features in awkward:
        numpy.testing.assert_allclose(kind(0.1).fit(features, Y).coef_, expected, atol=1e-6)
    with torch.inference_mode():
        numpy.testing.assert_allclose(kind(0.1).fit(torch.tensor(X), Y).coef_, expected, atol=1e-6)


LAYOUTS = {
    "transposed": ("f4", lambda array: array.swapaxes(1, 2)),
    "reversed": ("f2", lambda array: array[::-1]),
    "big-endian": (">f4", lambda array: array),
    "int8": ("i1", lambda array: array),
    "uint16": ("u2", lambda array: array),
    "bool": ("?", lambda array: array),
}


@BOTH
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_grid_read_in_blocks_gives_the_same_answer(kind, layout, monkeypatch):
    dtype, arrange = LAYOUTS[layout]
    features = arrange((X * 3).clip(0).astype(dtype))
    expected = kind(0.1, "torch").fit(features.astype("f4", order="C"), Y)
    monkeypatch.setattr("lingprobe.linear.arrays._MAX_NUMBERS_COPIED", 1000)
    probe = kind(0.1, "torch").fit(features, Y)
    numpy.testing.assert_allclose(probe.coef_, expected.coef_, atol=1e-4)
    numpy.testing.assert_allclose(probe.predict(features), expected.predict(features), atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("layout", ["transposed", "big-endian", "int8"])
def test_a_memory_map_is_never_copied_whole(layout, tmp_path):
    (dtype, arrange), shape = LAYOUTS[layout], (8192, 24, 24, 16)
    stored = numpy.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, shape)
    stored[:] = RANDOM.integers(-99, 99, (8192, 1, 1, 16))
    features, targets = arrange(numpy.load(tmp_path / "x.npy", mmap_mode="r")), RANDOM.normal(size=8192)
    RidgeProbe(0.1).fit(features[:, :1], targets)  # loads the compiled code
    with ThreadPoolExecutor(1) as pool:
        readings = [anonymous_bytes()]
        job = pool.submit(lambda: RidgeProbe(0.1).fit(features, targets).predict(features[:100]))
        while wait([job], timeout=0.002).not_done:
            readings.append(anonymous_bytes())
    assert job.result().shape == (100, 24, 24)
    assert max(readings) - readings[0] < stored.size * 4 / 2


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def test_numpy_bfloat16():
    rounded = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    probe = RidgeProbe(backend="torch")  # which sums both dtypes in one order
    numpy.testing.assert_array_equal(probe.fit(rounded, Y).coef_, probe.fit(rounded.astype("f4"), Y).coef_)


@pytest.fixture
def cupy(monkeypatch):
    """CuPy on a GPU. Elsewhere a stand-in that, like it, converts only through DLPack or `get`."""
    if torch.cuda.is_available():
        return pytest.importorskip("cupy")

    class Array:
        def __init__(self, values):
            self.values, self.strides = values, values.strides
            self.get, self.__dlpack__, self.__dlpack_device__ = values.copy, values.__dlpack__, values.__dlpack_device__

        def __getitem__(self, index):
            return Array(self.values[index])

    stand_in = types.SimpleNamespace(ndarray=Array, asarray=Array, from_dlpack=lambda x: Array(numpy.from_dlpack(x)))
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    return stand_in


@BOTH
def test_cupy_in_and_out(kind, cupy):
    features, labels = cupy.asarray(X), cupy.asarray(Y)
    probe = kind(0.1).fit(features, labels)
    assert all(isinstance(array, cupy.ndarray) for array in (probe.coef_, probe.predict(features)))
    numpy.testing.assert_allclose(probe.score(features, labels).get(), kind(0.1).fit(X, Y).score(X, Y), atol=1e-4)


@BOTH
def test_scikit_learn_tools(kind):
    groups = numpy.arange(90) // 9
    scores = cross_val_score(kind(), FLAT, Y, groups=groups, cv=GroupKFold(3), params={"groups": groups})
    assert scores.min() > 0.5
    pipeline = make_pipeline(StandardScaler(), clone(kind(l2=0.5))).fit(pandas.DataFrame(FLAT), Y)
    assert pickle.loads(pickle.dumps(pipeline)).score(FLAT, Y) == pytest.approx(kind(0.5).fit(FLAT, Y).score(FLAT, Y))
    with pytest.raises(NotFittedError):
        kind().predict(FLAT)


def repeated_rows_differ(probe):
    """scikit-learn wants 1e-7. `test_a_weight_counts_as_that_many_rows` checks this at our own tolerance."""
    if probe.l2 == "auto" or isinstance(probe, SoftmaxProbe):
        return {"check_sample_weight_equivalence_on_dense_data": "other rows are held out, or the fit stops at 1e-4"}
    return {}


@estimator_checks.parametrize_with_checks(
    [SoftmaxProbe(), RidgeProbe(), RidgeProbe(0.1)], expected_failed_checks=repeated_rows_differ
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@BOTH
def test_columns_are_checked_by_name(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(0.1))
    frame = pandas.DataFrame(FLAT, columns=list("abcde"))
    probe = kind(0.1).fit(frame, Y)
    with pytest.raises(InputError, match="same order"):
        probe.score(frame[list("edcba")], Y)
    assert not hasattr(probe.fit(X, Y), "feature_names_in_")


@BOTH
def test_every_kind_of_random_state(kind):
    first, second = (kind(random_state=numpy.random.RandomState(3)).fit(X, Y).l2_ for _ in range(2))
    numpy.testing.assert_array_equal(first, second)
    assert kind(random_state=None).fit(FLAT, Y).score(FLAT, Y) > 0.5


def test_class_weights_are_weights_of_rows():
    labels, own = numpy.array(["rare", "common"])[(numpy.arange(90) % 9 > 0) * 1], RANDOM.uniform(1, 2, 90)
    totals = {name: own[labels == name].sum() for name in ("rare", "common")}
    for class_weight, factors in [
        ({"rare": 5}, {"rare": 5, "common": 1}),
        ("balanced", {k: 1 / v for k, v in totals.items()}),
    ]:
        found = SoftmaxProbe(0.1, class_weight=class_weight).fit(FLAT, labels, own)
        expected = SoftmaxProbe(0.1).fit(FLAT, labels, own * [factors[name] for name in labels])
        numpy.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-5)


def test_weighted_scores():
    weights = RANDOM.uniform(size=90)
    for kind, metric in {SoftmaxProbe: accuracy_score, RidgeProbe: r2_score}.items():
        probe = kind(1.0).fit(FLAT[:, :1], Y)
        expected = metric(Y, probe.predict(FLAT[:, :1]), sample_weight=weights)
        assert probe.score(FLAT[:, :1], Y, weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "message"),
    [
        (None, -Y, "negative, NaN or infinite, first in row 1"),
        (None, Y[:5], "X has 90 rows, but sample_weight has shape"),
        (None, Y == 1, "at most one class"),
        ("balance", None, "class_weight must be"),
        ({0: -1}, None, "class_weight must be"),
        ({"0": 2}, None, "names '0'"),
    ],
)
def test_bad_weights(class_weight, sample_weight, message):
    with pytest.raises(InputError, match=message):
        SoftmaxProbe(class_weight=class_weight).fit(X, Y, sample_weight)


@BOTH
def test_cells_fitted_in_several_groups_match_cells_fitted_alone(kind, monkeypatch):
    together = kind(0.1).fit(X, Y).coef_
    monkeypatch.setattr("lingprobe.linear.grid.Features.group_size", lambda *_: 3)
    numpy.testing.assert_allclose(kind(0.1).fit(X, Y).coef_, together, atol=1e-4)
    numpy.testing.assert_allclose(kind(0.1).fit(X[:, 1, 2], Y).coef_, together[1, 2], atol=1e-4)


def test_an_iteration_cap_is_reported():
    with pytest.warns(ConvergenceWarning, match="8 of 8"):
        probe = SoftmaxProbe(1e-4, max_iter=2).fit(X, Y)
    assert (probe.n_iter_ == 2).all()
    assert not probe.converged_.any()


def test_fit_probe():
    features, labels = torch.tensor(FLAT), torch.tensor(Y)
    split = features[:60], labels[:60], features[60:], labels[60:]
    assert fit_probe(*split, 3, "cpu") == SoftmaxProbe().fit(*split[:2]).score(*split[2:])
    exact = make_pipeline(StandardScaler(), Ridge(0.01)).fit(FLAT[:60], Y[:60]).score(FLAT[60:], Y[60:])
    assert fit_probe(*split, 0, torch.device("cpu"), 300, 0.5) == pytest.approx(exact, abs=1e-5)
    with pytest.warns(ConvergenceWarning):
        fit_probe(*split, 3, "cpu", epochs=1)


def spoiled(value):
    features = X.copy()
    features[41, 1, 2, 3] = value
    return features


@BOTH
@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (spoiled(numpy.nan), Y, "NaN, first in row 41"),
        (spoiled(numpy.inf), Y, "infinite value, first in row 41"),
        (spoiled(1e30), Y, "too large"),
        (X * numpy.nan, Y, "NaN, first in row 0"),
        (X, Y[:80], "X has 90 rows, but y has 80"),
        (X, numpy.where(numpy.arange(90) == 4, numpy.nan, Y), "y contains NaN.* row 4"),
        (X[:, 0, 0, 0], Y, r"X must be \[rows"),
        (X[:0], Y[:0], "empty"),
        (X, X, "1d array"),
    ],
)
def test_bad_data(kind, features, labels, message):
    with pytest.raises(InputError, match=message):
        kind().fit(features, labels)


@BOTH
def test_nan_is_caught_on_every_backend(kind, backend, device):
    with pytest.raises(InputError, match="NaN, first in row 41"):
        kind(0.1, backend).fit(torch.tensor(spoiled(numpy.nan)).to(device), Y)


@BOTH
def test_bad_test_data(kind):
    probe = kind(0.1).fit(X, Y)
    with pytest.raises(InputError, match="NaN, first in row 41"):
        probe.score(spoiled(numpy.nan), Y)
    with pytest.raises(InputError, match=r"\(4, 2, 5\), but the probe was fitted on \(2, 4, 5\)"):
        probe.predict(X.swapaxes(1, 2))
    with pytest.raises(InputError, match="y has 3"):
        probe.score(X, Y[:3])


@BOTH
@pytest.mark.parametrize("options", [{"l2": 0}, {"l2": -1}, {"l2": numpy.nan}, {"l2": "best"}, {"backend": "jax"}])
def test_bad_settings(kind, options):
    with pytest.raises(InputError, match=next(iter(options))):
        kind(**options).fit(X, Y)


def test_bad_labels_and_groups():
    with pytest.raises(InputError, match="only one class, 'a'"):
        SoftmaxProbe().fit(X, ["a"] * 90)
    with pytest.raises(InputError, match="continuous"):
        SoftmaxProbe().fit(X, FLAT[:, 0])
    with pytest.raises(InputError, match="groups has 5"):
        SoftmaxProbe().fit(X, Y, groups=range(5))
    with pytest.raises(InputError, match="more than one sample or group"):
        RidgeProbe().fit(X, Y, groups=[0] * 90)
