"""Vectors that are added to some rows' activations act as hooks on the model would."""

import pytest
import torch
from tiny_models import tiny_model
from tiny_steering import PROMPT, token_ids
from torch.testing import assert_close

from bench.sweep import tiny
from lingprobe.decoding.base import steerable_copy
from lingprobe.decoding.general import GeneralDecoder
from lingprobe.decoding.model import make_decoder
from lingprobe.decoding.shift import Shift
from lingprobe_kernels import indexed, operations

TEXTS = [[0, *token_ids(PROMPT)], [0, *token_ids(PROMPT)], [0, 9, 17, 40]]
SCALES = [1.0, -0.5, 2.0]
PLACES = ("residual", 0), ("residual", 1), ("residual", 2), ("heads", 2)
VECTORS = dict(zip(PLACES, torch.randn(4, 24, generator=torch.Generator().manual_seed(0)), strict=True))


@torch.no_grad()
def hooked_logits(tokens, scale):
    model = tiny_model("llama")
    blocks, weights = model.model.layers, scale * (torch.arange(len(tokens)) > 0)[:, None]
    blocks[0].register_forward_pre_hook(lambda _, args: args[0] + weights * VECTORS["residual", 0])
    blocks[0].register_forward_hook(lambda *parts: parts[2] + weights * VECTORS["residual", 1])
    blocks[1].register_forward_hook(lambda *parts: parts[2] + weights * VECTORS["residual", 2])
    blocks[1].self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] + weights * VECTORS["heads", 2])
    return model(torch.tensor([tokens])).logits[0]


def assert_shifts_as_hooks_do(decoder):
    vectors = {place: vector.to(decoder.device) for place, vector in VECTORS.items()}
    shift = Shift(vectors, torch.tensor(SCALES, device=decoder.device))
    cache = decoder.new_cache([len(text) - 1 for text in TEXTS], 12, shift)
    decoder.prefill(cache, TEXTS)
    last = torch.tensor([text[-1] for text in TEXTS], device=decoder.device)
    found = torch.cat([decoder.step(last[rows], cache.rows(rows)).logits for rows in (slice(1), slice(1, None))])
    expected = [hooked_logits(text, scale) for text, scale in zip(TEXTS, SCALES, strict=True)]
    assert_close(found.cpu(), torch.stack([own[-1] for own in expected]), rtol=0, atol=1e-4)
    whole = decoder.text_log_probabilities(TEXTS[0], vectors, first=2)
    assert_close(whole.cpu(), expected[0][1:].log_softmax(1), rtol=0, atol=1e-4)
    plain = hooked_logits(TEXTS[0], 0).log_softmax(1)
    assert_close(decoder.text_log_probabilities(TEXTS[0]).cpu(), plain, rtol=0, atol=1e-4)


def test_the_fused_decoder_shifts_as_hooks_do(backend, device):
    decoder = make_decoder(tiny_model("llama"), indexed(device), None, operations(backend, indexed(device)))
    assert decoder.kind == "fused"
    assert_shifts_as_hooks_do(decoder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_general_decoder_shifts_as_hooks_do(dtype):
    host = torch.device("cpu")
    assert_shifts_as_hooks_do(
        GeneralDecoder(steerable_copy(tiny_model("llama"), host, dtype), operations("torch", host))
    )


def test_parallel_residual_streams_each_take_their_part_of_a_vector():
    model, host, tokens = tiny.tiny_model("gemma3n_text"), torch.device("cpu"), [50, 51, 52, 53]
    decoder = make_decoder(model, host, None, operations("torch", host))
    vector = torch.linspace(-2, 2, decoder.site_width("residual"))
    found = decoder.text_log_probabilities(tokens, {("residual", 2): vector})
    added = vector.view(-1, 1, 1, tiny.WIDTH) * (torch.arange(4) > 0)[:, None]
    model.model.layers[1].register_forward_hook(lambda *parts: parts[2] + added)
    assert_close(found, model(torch.tensor([tokens])).logits[0].log_softmax(1), rtol=0, atol=1e-4)
