"""Every back end's steering operations against the reference, on ragged shapes."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lingprobe_kernels import operations
from lingprobe_kernels.blocks.reference import Norm
from lingprobe_kernels.cache_attention.reference import Scoring, window_positions
from lingprobe_kernels.steering.reference import Bags, StepRule

REFERENCE = operations("reference", torch.device("cpu"))
pytestmark = pytest.mark.usefixtures("guarded_buffers")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SCORINGS = st.sampled_from([Scoring(0.3), Scoring(0.3, sliding_window=4), Scoring(0.5, 70, softcap=2.0)])


@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(0, 90), min_size=2, max_size=3),
    group=st.integers(1, 3),
    width=st.integers(1, 90),
    size=st.integers(1, 91),
    recent=st.booleans(),
    scoring=SCORINGS,
)
@example(lengths=[0, 150, 3], group=2, width=64, size=151, recent=False, scoring=Scoring(0.125))
@example(lengths=[40, 17], group=1, width=256, size=5, recent=True, scoring=Scoring(0.1, 3))
def test_cache_attention(backend, device, lengths, group, width, size, recent, scoring):
    torch.manual_seed(width)
    rows, capacity = len(lengths), max(*lengths, size - 1) + 1
    query, upstream = torch.randn(2, rows, 2 * group, width).to(device)
    key, value = torch.randn(2, rows, 2, width).to(device)
    whole, lengths = torch.randn(2, rows + 1, 2, capacity, width).to(device), torch.tensor(lengths, device=device)
    filled = (window_positions(lengths, size, recent) < lengths[:, None])[:-1, None, :, None]

    def results(ops):
        stored, window = whole.clone(), whole.new_full((2, rows - 1, 2, size, width), 7.0)
        out = ops.cache_attention(query, key, value, stored[:, 1:], lengths, scoring)
        gradients = ops.cache_attention_backward(query, upstream, stored[:, 1:], lengths, scoring, window, recent)
        return out, stored, gradients, window * filled

    assert_close(results(operations(backend, device)), results(REFERENCE), rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cache_attention_to_slices_in_16_bits(backend, device, dtype):
    torch.manual_seed(0)
    query, upstream, key, value = torch.randn(2, 12, 11).to(device, dtype)[..., :10].split([4, 4, 2, 2], 1)
    cache, lengths = torch.randn(2, 2, 2, 9, 10).to(device), torch.tensor([8, 3], device=device)

    def results(ops, cast):
        stored, window, scoring = cache.clone(), torch.zeros_like(cache[:, :, :, :3]), Scoring(0.3)
        out = ops.cache_attention(cast(query), cast(key), cast(value), stored, lengths, scoring)
        gradients = ops.cache_attention_backward(cast(query), cast(upstream), stored, lengths, scoring, window, False)
        return [out, *gradients], [stored, window]

    (narrow, wide), expected = results(operations(backend, device), lambda x: x), results(REFERENCE, torch.Tensor.float)
    assert_close(narrow, [part.to(dtype) for part in expected[0]])
    assert_close(wide, expected[1])


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@settings(max_examples=12)
@given(width=st.integers(2, 300), dtype=DTYPES, switches=st.tuples(*[st.booleans()] * 4))
def test_add_norm(backend, device, width, dtype, switches):
    torch.manual_seed(width)
    adds, centred, has_bias, offset = switches
    x, residual, to_normed, to_total = (torch.randn(2, 4, 2, width) + 1).to(device, dtype).unbind(1)
    weight, bias = torch.randn(2, width).to(device, dtype)
    norm = Norm(weight, bias if has_bias else None, 1e-2, centred, float(offset))

    def results(ops):
        forward = ops.add_norm(x, residual if adds else None, norm)
        return forward, ops.add_norm_backward(x, to_normed, to_total if adds else None, norm)

    rounding = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert_close(results(operations(backend, device)), results(REFERENCE), rtol=rounding, atol=rounding)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@settings(max_examples=10)
@given(pairs=st.integers(1, 40), rest=st.integers(0, 30), group=st.integers(1, 3), dtype=DTYPES, back=st.booleans())
def test_rotate(backend, device, pairs, rest, group, dtype, back):
    torch.manual_seed(pairs)
    query, key = torch.randn(2, 2 * group + 2, 2 * pairs + rest).to(device, dtype).split([2 * group, 2], 1)
    arguments = query, key, *torch.randn(2, 2, 2 * pairs).to(device, dtype)[..., :pairs], back
    assert_close(operations(backend, device).rotate(*arguments), REFERENCE.rotate(*arguments))


@settings(max_examples=10)
@given(
    vocabulary=st.integers(8, 700),
    sizes=st.lists(st.integers(1, 8), max_size=3),
    avoid=st.booleans(),
    kl=st.floats(0, 2),
)
@example(vocabulary=9001, sizes=[1200, 3], avoid=True, kl=0.01)
def test_steering_loss(backend, device, vocabulary, sizes, avoid, kl):
    torch.manual_seed(vocabulary)
    logits = (4 * torch.randn(3, vocabulary + 5) - 100).to(device)[:, :-5]  # GPT-2's lie near -100
    plain = (logits + torch.randn_like(logits)).log_softmax(1)
    tokens = torch.full((len(sizes), max(sizes, default=1)), -1)
    log_weights = torch.full((3, *tokens.shape), -torch.inf)
    for bag, size in enumerate(sizes):
        tokens[bag, :size] = torch.randperm(vocabulary)[:size]
        log_weights[:, bag, size // 2 : size] = torch.randn(3, size - size // 2)  # the first half is not live
    arguments = (
        logits,
        plain,
        Bags(tokens.to(device), log_weights.to(device), torch.rand(3, len(sizes)).to(device), avoid and bool(sizes)),
        kl,
    )
    assert_close(
        operations(backend, device).steering_loss(*arguments), REFERENCE.steering_loss(*arguments), rtol=1e-5, atol=1e-4
    )


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    width=st.integers(1, 70),
    size=st.integers(1, 41),
    gamma=st.sampled_from([0, 1, 1.5]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
@example(lengths=[40, 5, 6], width=64, size=5, gamma=1.5, switches=(True, True, True))
@example(lengths=[40, 0], width=80, size=41, gamma=1, switches=(False, False, False))
def test_kv_step(backend, device, lengths, width, size, gamma, switches):
    torch.manual_seed(width)
    samples = len(lengths)
    whole, gradient = (
        torch.randn(2, 2, rows, 3, entries, width) for rows, entries in ((samples + 1, 41), (samples, size))
    )
    scales, stepsizes = torch.rand(2, 2, 3) * torch.tensor([1, 0, 2]), torch.tensor([0.5, 3, 0][:samples])
    rule, norms = StepRule(scales.to(device), stepsizes.to(device), gamma, *switches), 30 * torch.rand(2, samples)

    def results(ops):
        stored, updated = whole.to(device, copy=True), norms.to(device, copy=True)
        ops.kv_step(stored[:, :, :-1], gradient.to(device), torch.tensor(lengths, device=device), updated, rule)
        return stored, updated

    stepped = results(operations(backend, device))
    assert_close(stepped, results(REFERENCE), rtol=1e-5, atol=2e-5)
    assert torch.equal(stepped[0][:, :, :, 1].cpu(), whole[:, :, :, 1])


def test_a_bag_with_no_probability_left_still_pulls(backend, device):
    logits = torch.tensor([[0.0, -500.0, 0.0]], device=device)
    bags = Bags(
        torch.tensor([[1]], device=device), torch.zeros(1, 1, 1, device=device), torch.ones(1, 1, device=device), False
    )
    loss, gradient = operations(backend, device).steering_loss(logits, logits.log_softmax(1), bags, 1.0)
    assert_close((loss.tolist(), gradient.tolist()), ([500.6931], [[0.5, -1.0, 0.5]]), rtol=0, atol=1e-3)


@given(
    rows=st.integers(1, 23),
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 200),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    transposed=st.booleans(),
)
def test_frozen_product(rows, inputs, outputs, dtype, transposed):
    torch.manual_seed(inputs)
    weight = (torch.randn(inputs, outputs).T if transposed else torch.randn(outputs, inputs)).to(dtype)
    x, bias = torch.randn(rows, 1, inputs), None if transposed else torch.randn(outputs).to(dtype)
    product = operations("numba", x.device).frozen_product(weight, bias)
    expected = x.to(dtype).double() @ weight.double().T + (0 if bias is None else bias.double())
    assert_close(product(x), expected.float(), rtol=0, atol=1e-4)
    assert torch.equal(product(x)[-1:], product(x[-1:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_product_of_zero_rows_and_nan(dtype):
    weight, bias, x = torch.randn(70, 33).to(dtype), torch.randn(70), torch.zeros(6, 33)
    x[1, 32], x[3] = 2, torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # a NaN with every bit set
    product = operations("numba", x.device).frozen_product(weight, bias)
    assert_close(product(x), x @ weight.float().T + bias, equal_nan=True)
    assert torch.equal(product(x[4:]), bias.expand(2, -1))


@given(count=st.integers(1, 300), spread=st.sampled_from([0.1, 3.0, 1e4]))
def test_gelu(count, spread):
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(count)).T * spread
    expected = [part.float() for part in REFERENCE.gelu(x.double())]
    assert_close(list(operations("numba", x.device).gelu(x)), expected, rtol=1e-6, atol=5e-7)
