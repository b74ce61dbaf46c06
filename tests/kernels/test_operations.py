"""Every back end's operations against the reference. Triton runs on a GPU, or else in its interpreter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lingprobe_kernels import BackendError, operations
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.lbfgs.reference import LbfgsState

REFERENCE = operations("reference", torch.device("cpu"))
pytestmark = pytest.mark.usefixtures("guarded_buffers")


@settings(max_examples=10)
@given(
    rows=st.integers(1, 150),
    cells=st.integers(1, 3),
    width=st.integers(1, 70),
    targets=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
)
@example(rows=600, cells=2, width=64, targets=2, dtype=torch.float32)
@example(rows=70, cells=1, width=130, targets=35, dtype=torch.bfloat16)
@example(rows=90, cells=2, width=150, targets=1, dtype=torch.float32)
@example(rows=50, cells=1, width=300, targets=1, dtype=torch.float64)
@example(rows=4200, cells=1, width=33, targets=2, dtype=torch.float32)
def test_moments(backend, device, rows, cells, width, targets, dtype):
    torch.manual_seed(rows)
    features = (torch.randn(cells, 2 * rows, width + 1) + 50).to(device, dtype).transpose(0, 1)[..., 1:]
    precision = torch.promote_types(dtype, torch.float32)
    chosen = torch.randperm(2 * rows)[:rows].to(device)
    arguments = features, chosen, features[0].to(precision), torch.randn(rows, targets).to(device, precision)
    error = rows * (1e-13 if dtype == torch.float64 else 5e-6)
    assert_close(operations(backend, device).moments(*arguments), REFERENCE.moments(*arguments), rtol=0, atol=error)


@settings(max_examples=6)
@given(width=st.integers(1, 40), targets=st.integers(1, 2), penalties=st.integers(1, 2))
@example(width=64, targets=1, penalties=1)
@example(width=80, targets=1, penalties=1)
@example(width=128, targets=1, penalties=1)
@example(width=150, targets=3, penalties=7)
@example(width=200, targets=2, penalties=7)
@example(width=5, targets=1, penalties=7)
@example(width=5, targets=20, penalties=2)
def test_ridge_solve(backend, device, width, targets, penalties):
    torch.manual_seed(width)
    data = torch.randn(2, width // 2 + 1, width).double().to(device)
    gram, cross = data.mT @ data / width, torch.randn(2, width, targets).to(data)
    l2 = 10 ** (-5 * torch.rand(2, penalties)).to(data)
    solved = operations(backend, device).ridge_solve(gram, cross, l2)
    assert_close(gram[:, None] @ solved + l2[..., None, None] * solved, cross[:, None].expand_as(solved))


@pytest.mark.parametrize("penalties", [1, 7])
def test_an_indefinite_system_gives_nan_and_spares_the_others(backend, device, penalties):
    gram = torch.tensor([[[1.0, 2.0], [2.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]]]).double().to(device)
    solved = operations(backend, device).ridge_solve(gram, gram.new_ones(2, 2, 1), gram.new_full((2, penalties), 0.25))
    assert solved[0].isnan().all()
    assert_close(solved[1], torch.full_like(solved[1], 0.8))


def design_of(ops, features, dtype):
    """From [cells, rows, width], as some rows of a larger one whose other rows would spoil any result."""
    cells, rows, width = features.shape
    design = Design.empty(cells, rows + 5, width, dtype, features.device)
    design.values.fill_(torch.nan if dtype.is_floating_point else -32768)
    zeros, every_row = features.new_zeros(cells, width), torch.arange(rows, device=features.device)
    ops.standardise(features.transpose(0, 1), every_row, zeros, zeros + 1, design[:, 2:-3])
    return design[:, 2:-3]


@settings(max_examples=10)
@given(rows=st.integers(1, 40), width=st.integers(1, 150), count=st.integers(1, 5), picks=st.booleans())
@example(rows=259, width=259, count=3, picks=True)
@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_products_with_the_rows(dtype, rows, width, count, picks):
    torch.manual_seed(rows)
    ops, cells = operations("numba", torch.device("cpu")), torch.tensor([2, 0]) if picks else None
    design = design_of(ops, torch.randn(3, rows, width), dtype)
    for name, size in ("row_outputs", width), ("row_combinations", rows):
        arguments = design, torch.randn(3 - picks, count, size), cells
        assert_close(getattr(ops, name)(*arguments), getattr(REFERENCE, name)(*arguments), rtol=0, atol=2e-4)


@given(
    rows=st.integers(1, 150),
    width=st.integers(1, 300),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8]),
)
def test_standardising(backend, device, rows, width, dtype):
    torch.manual_seed(rows)
    ops, chosen = operations(backend, device), torch.randperm(2 * rows)[:rows].to(device)
    features = (torch.randn(2, 2 * rows, width + 1) * 9 + 50).to(device, dtype).transpose(0, 1)[..., 1:]
    centre = features[0].to(torch.promote_types(dtype, torch.float32))
    exact = features[chosen].double() - centre
    assert_close(ops.variances(features, chosen, centre), exact.var(0, correction=0), rtol=0, atol=1e-3)
    design, scale = Design.empty(2, rows, width, ops.feature_dtype, device), torch.rand_like(centre)
    ops.standardise(features, chosen, centre, scale, design)
    exact = (exact * scale).transpose(0, 1)
    assert ((design.floats() - exact).norm(dim=2) <= (3 * design.rounding + 1e-6) * exact.norm(dim=2)).all()


@given(rows=st.integers(1, 150), cells=st.integers(1, 20), width=st.integers(1, 140), outputs=st.integers(1, 12))
@example(rows=70, cells=2, width=1100, outputs=1)
def test_projection(backend, device, rows, cells, width, outputs):
    torch.manual_seed(rows)
    features = (torch.randn(cells, 2 * rows, width + 1) + 50).to(device).transpose(0, 1)[..., 1:]
    chosen, slopes = torch.randperm(2 * rows)[:rows].to(device), torch.randn(cells, outputs, width).to(device)
    exact = torch.einsum("ckd,ncd->ckn", slopes.double(), (features[chosen] - features[0]).double())
    found = operations(backend, device).project(features, chosen, features[0], slopes)
    assert_close(found.double(), exact, rtol=0, atol=1e-5 * width**0.5)


def check_xent(ops, design, classes, spread):
    (_, rows, width), device = design.values.shape, design.values.device
    labels, cells = torch.randint(classes, (rows,)).to(device), torch.tensor([2, 0]).to(device)
    weights = (torch.randn(2, classes, width + 1) * spread / width**0.5).to(device, design.dtype)
    loss, gradient = ops.softmax_xent(design, labels, weights, cells)
    true_loss, true_gradient = REFERENCE.softmax_xent(design, labels, weights.double(), cells)
    # With int16 features the weights are rounded too, which moves each logit by about this much.
    noise = design.rounding * spread if design.units is not None else 0
    assert_close(loss, true_loss, rtol=2e-6, atol=2e-6 * spread + 4 * noise / rows**0.5)
    # With 16-bit features each residual is rounded, to 11 bits or so, before the rows are averaged.
    error = 2e-3 / rows**0.5 if design.rounding else 2e-6 * spread
    assert_close(gradient.double(), true_gradient, rtol=0, atol=error + noise / rows**0.5)
    row_weights = torch.rand(rows).to(weights)
    loss, gradient = ops.softmax_xent(design, labels, weights, cells, row_weights)
    true_loss, true_gradient = REFERENCE.softmax_xent(design, labels, weights.double(), cells, row_weights.double())
    assert_close(loss, true_loss, rtol=2e-6, atol=2e-6 * spread + 4 * noise / rows**0.5)
    assert_close(gradient.double(), true_gradient, rtol=0, atol=error + noise / rows**0.5)
    shares = torch.rand(3, rows).to(weights) / rows
    doubt, true_doubt = (own.doubt_moments(design, shares, weights, cells) for own in (ops, REFERENCE))
    assert_close(doubt, true_doubt, rtol=0, atol=(1e-5 * spread + 30 * design.rounding) * (1 + float(true_doubt.max())))
    margins = REFERENCE.margins(design, labels, weights.double(), cells)
    assert_close(ops.margins(design, labels, weights, cells).double(), margins, rtol=0, atol=1e-5 * spread + 10 * noise)


@settings(max_examples=12)
@given(rows=st.integers(1, 200), width=st.integers(1, 140), classes=st.integers(2, 70), spread=st.sampled_from([1, 60]))
@example(rows=1100, width=64, classes=17, spread=1)
@example(rows=130, width=128, classes=64, spread=1)
@example(rows=600, width=200, classes=2, spread=1)
@example(rows=70, width=80, classes=1000, spread=1)
@example(rows=40, width=4096, classes=3, spread=1)
def test_softmax_xent(backend, device, rows, width, classes, spread):
    torch.manual_seed(rows)
    ops = operations(backend, device)
    check_xent(ops, design_of(ops, torch.randn(3, rows, width).to(device), ops.feature_dtype), classes, spread)


@pytest.mark.parametrize("width", [1, 128, 300])
def test_int16_sums_hold_the_worst_case(width):
    """Every row alike, every weight in line with it, and every residual as large as can be."""
    pytest.importorskip("numba")
    ops, weights = operations("numba", torch.device("cpu")), torch.ones(1, 3, width + 1)
    weights[:, 1:] = -1
    design = design_of(ops, torch.full((1, 200, width), 9.0), torch.int16)
    arguments = design, torch.ones(200, dtype=torch.long), weights, torch.tensor([0])
    assert_close(ops.softmax_xent(*arguments), REFERENCE.softmax_xent(*arguments), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("size", "asked"), [(9, False), (1, True)])
def test_weights_are_not_rounded_to_int16_if_they_are_long_or_on_request(size, asked):
    pytest.importorskip("numba")
    torch.manual_seed(0)
    ops = operations("numba", torch.device("cpu"))
    design, weights = design_of(ops, torch.randn(1, 99, 200), torch.int16), size * torch.randn(1, 5, 201)
    arguments = replace(design, exact_weights=asked), torch.randint(5, (99,)), weights, torch.tensor([0])
    assert_close(ops.margins(*arguments), REFERENCE.margins(*arguments), rtol=0, atol=3e-5 * size)


@pytest.mark.parametrize(("rows", "width", "classes"), [(150, 64, 17), (70, 70, 40)])
def test_softmax_xent_takes_fp32_features(backend, device, rows, width, classes):
    torch.manual_seed(0)
    check_xent(operations(backend, device), Design(torch.randn(3, rows, width).to(device)), classes, spread=1)


def test_torch_xent_in_pieces():
    torch.manual_seed(0)
    check_xent(operations("torch", torch.device("cpu")), Design(torch.randn(3, 5000, 768)), 17, spread=1)


@pytest.mark.parametrize(("classes", "width", "max_iter"), [(2, 7, 3), (19, 30, 9), (3, 600, 3)])
def test_lbfgs_iterations(backend, device, classes, width, max_iter):
    """On a quadratic, with a preconditioner so rough that steps are rejected. Each starts as the reference."""
    torch.manual_seed(width)
    ops, shape = operations(backend, device), (3, classes, width + 1)
    optimum, sharpness = torch.randn(shape).to(device), (0.5 + torch.rand(shape)).to(device)
    cells, l2, earlier = (torch.tensor(own).to(device) for own in ([4, -1, 0], [0.1, 1, 0.5], [0, 0, 50]))
    state, rejections = LbfgsState.starting_at(torch.zeros_like(optimum), cells, l2, earlier), 0
    state.diagonal.copy_(5 + torch.rand(shape))
    state.centres[..., :-1] = 0.1 * torch.randn(3, classes, width).to(device)
    while (running := state.cells >= 0).any():
        ours, offset = state.select(torch.arange(3).to(device)), state.trial - optimum
        for own_ops, own in [(ops, ours), (REFERENCE, state)]:
            own_ops.lbfgs_record(own, (sharpness * offset**2).double().sum((1, 2)) / 2, sharpness * offset)
            own_ops.lbfgs_propose(own, 1e-4, max_iter)
        rejections += int((state.step_length[running] < 1).sum())
        for name, found, expected in zip(state._fields[:-1], ours, state, strict=False):
            kept = slice(None) if name in ("cells", "point", "iterations", "converged", "value") else running
            error = 1e-4 * float(expected[running].double().abs().max()) * expected.is_floating_point()
            assert_close(found[kept], expected[kept], rtol=0, atol=error, msg=lambda text, name=name: f"{name}: {text}")
    assert rejections
    assert state.iterations[1] == -1
    assert (state.converged | (state.iterations == max_iter))[::2].all()


def test_the_reference_gradient_is_autograds():
    torch.manual_seed(0)
    features, labels = torch.randn(1, 30, 4).double(), torch.randint(3, (30,))
    weights = torch.randn(1, 3, 5).double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(features[0] @ weights[0, :, :4].T + weights[0, :, 4], labels)
    loss, gradient = REFERENCE.softmax_xent(Design(features), labels, weights.detach(), torch.tensor([0]))
    assert_close((loss[0], gradient), (expected, *torch.autograd.grad(expected, weights)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_triton_addresses_more_than_2_to_the_31_elements():
    ops, rows = operations("triton", torch.device("cuda")), 2**24 + 1
    features = torch.zeros(3, rows, 64, dtype=torch.float16, device="cuda")
    features[2, -1] = 2
    labels, last = torch.zeros(rows, dtype=torch.long, device="cuda"), torch.tensor([2], device="cuda")
    _, gradient = ops.softmax_xent(Design(features), labels, torch.zeros(1, 2, 65, device="cuda"), last)
    assert_close(gradient[0, 1, :64] * rows, torch.ones(64, device="cuda"))
    centre, ones = torch.zeros(3, 64, device="cuda"), torch.ones(1, 1, device="cuda")
    gram, _ = ops.moments(features.transpose(0, 1), labels[:1] + rows - 1, centre, ones)
    assert (gram[2] == 4).all()


def test_a_backend_that_cannot_run_is_an_error(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(BackendError, match="needs a GPU"):
        operations("triton", torch.device("cpu"))
    with pytest.raises(BackendError, match="numba backend"):
        operations("numba", torch.device("cuda:0"))
