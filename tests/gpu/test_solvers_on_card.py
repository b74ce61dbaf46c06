"""The estimators on a GPU: the optimum, in few launches, on the back end that the card and the machine allow."""

import gc
from functools import partial

import pytest
import torch
from oracles import assert_ridge_optimal, assert_softmax_optimal

from lingprobe import InputError, RidgeProbe, SoftmaxProbe
from lingprobe.linear import lbfgs, softmax
from lingprobe.linear.grid import Features
from lingprobe_kernels import operations
from lingprobe_kernels.design.reference import Design

CARD = torch.device("cuda")


def problem(rows=60, cells=2, width=6, classes=3):
    torch.manual_seed(0)
    labels = torch.arange(rows) % classes
    return (torch.randn(rows, cells, width) + torch.randn(classes, cells, width)[labels]).to(CARD), labels


@pytest.fixture
def quickly(pretend):
    from count_launches import torch_standing_in

    with torch_standing_in(pretend):
        yield


@pytest.mark.every_card
def test_both_probes_reach_the_optimum_even_as_torchs_default_device():
    X, labels = problem()
    with torch.device("cuda"):
        classifier, regressor = SoftmaxProbe(0.1).fit(X, labels, labels >= 0), RidgeProbe().fit(X, labels)
        assert classifier.predict(X).device == regressor.score(X, labels).device == X.device
    assert_softmax_optimal(X, labels, classifier)
    assert_ridge_optimal(X, labels, regressor)


@pytest.mark.every_card
def test_the_widest_heads_fit_the_cards_shared_memory(pretend, monkeypatch):
    X, labels = problem(rows=120, cells=1, width=128, classes=60)
    monkeypatch.setattr(pretend, "run_kernels", False)
    monkeypatch.setattr(pretend, "_kernel_calls", {})
    ops, design = operations("auto", CARD), Design(X.transpose(0, 1).half())
    ops.softmax_xent(design, labels.to(CARD), X.new_zeros(1, 60, 129), labels[:1].to(CARD))
    compiled = pretend.compile_kernels()
    assert [(row.kernel, row.error) for row in compiled] == [("_one_pass", "")] * (pretend.card.capability >= (8, 0))


@pytest.mark.parametrize("width", [6, 300])
def test_an_iteration_takes_few_operations_and_hardly_waits(pretend, quickly, monkeypatch, width):
    runs, minimize = [], lbfgs.minimize

    def counted(*arguments):
        with pretend.counting() as counts:
            runs.append(counts)
            return minimize(*arguments)

    monkeypatch.setattr(softmax, "minimize", counted)
    X, labels = problem(rows=2 * width + 48, width=width)
    assert_softmax_optimal(X, labels, SoftmaxProbe(1e-3).fit(X, labels))
    iterations = runs[0].kernels["_propose"]
    assert runs[0].launches + runs[0].replayed_launches <= 40 * iterations
    assert runs[0].launches + runs[0].graph_replays <= 4 * iterations
    assert runs[0].syncs <= 0.25 * iterations


@pytest.mark.parametrize("l2", ["auto", 0.01])
def test_few_rows_reach_the_optimum_and_seldom_wait(pretend, quickly, l2):
    X, labels = problem(rows=140, width=200)
    with pretend.counting() as counts, torch.device("cuda"):
        classifier, regressor = SoftmaxProbe(l2).fit(X, labels), RidgeProbe(l2).fit(X, labels)
    assert not counts.kernels["_propose"]
    assert counts.syncs <= (90 if l2 == "auto" else 40)
    assert_softmax_optimal(X, labels, classifier)
    assert_ridge_optimal(X, labels, regressor)


def test_a_long_run_replays_whole_cycles_and_stops_at_its_limit(pretend, quickly, monkeypatch):
    monkeypatch.setattr(softmax, "TOLERANCE", 0.0)
    with pretend.counting() as counts, pytest.warns(match="did not converge"):
        probe = SoftmaxProbe(0.1, max_iter=100).fit(*problem())
    assert (probe.n_iter_.tolist(), counts.graph_replays) == ([100, 100], 64 + 3)


def test_class_counts_of_one_size_share_a_compilation(pretend, monkeypatch):
    monkeypatch.setattr(pretend, "run_kernels", False)
    monkeypatch.setattr(pretend, "_kernel_calls", {})
    ops, design = operations("triton", CARD), Design(torch.zeros(2, 32, 64, dtype=torch.float16, device=CARD))
    labels = torch.zeros(32, dtype=torch.long, device=CARD)
    for classes in (2, 12, 16):
        ops.softmax_xent(design, labels, torch.zeros(2, classes, 65, device=CARD), labels[:2])
    assert len(pretend.compile_kernels()) == 1


@pytest.mark.parametrize(
    ("kind", "assert_optimal"), [(SoftmaxProbe, assert_softmax_optimal), (RidgeProbe, assert_ridge_optimal)]
)
def test_groups_shrink_when_memory_runs_out(kind, assert_optimal, monkeypatch):
    (X, labels), sizes, centre = problem(cells=5), [], Features.centre

    def centre_or_fail(group):
        sizes.append(group.cells)
        torch.empty(2 * torch.cuda.mem_get_info()[1] * (group.cells > 2), dtype=torch.uint8, device=CARD)
        return centre(group)

    monkeypatch.setattr(Features, "centre", centre_or_fail)
    assert_optimal(X, labels, kind(0.1, "torch").fit(X, labels))
    assert sizes == [5, 3, 2, 2, 1]


def test_fits_give_their_memory_back():
    fit = partial(SoftmaxProbe(1.0).fit, *problem(cells=1))
    held = []
    for _ in range(2):
        fit()
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[0] == held[1]


OBSTACLES = {
    "C compiler": lambda patch: patch.setenv("CC", "no-such-compiler"),
    "AMD": lambda patch: patch.setattr(torch.version, "hip", "6.4"),
    "compute capability 7.5": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1)),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_auto_uses_torch_where_triton_cannot_run(obstacle, monkeypatch):
    X, labels = problem()
    assert operations("auto", CARD).name == "triton"
    OBSTACLES[obstacle](monkeypatch)
    assert operations("auto", CARD).name == "torch"
    with pytest.raises(InputError, match=obstacle):
        SoftmaxProbe(0.1, "triton").fit(X, labels)


def test_apples_gpu_gets_torch():
    assert operations("auto", torch.device("mps")).name == "torch"
