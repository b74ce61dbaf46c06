"""Steering on a GPU: the CPU's tokens, in few launches, whatever the card and the program around it."""

from functools import cache

import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import HEAD, PROMPT, WORDS, bag_ids, token_ids, trained_looking
from torch.testing import assert_close
from transformers import DynamicCache

from lingprobe import Direction, Steerer, perturb_past
from lingprobe.steering.generation import Batch

RULES = {
    "plain": {},
    "strength": {"bag_of_words": [[*WORDS, "high water"]]},
    "published": {"bag_of_words": [WORDS], "stepsize": 0.03, "window_length": 5},
}
BRIEFLY = {"length": 3, "stop_at_eos": False}  # a step that warms up, one that is captured, and one more
WITH_A_HEAD = {"discrim": HEAD, "class_label": 1, "num_iterations": 1}


def small(family):
    """Triton's interpreter takes its time over each head."""
    heads = {"num_attention_heads": 1} if family in ("gpt2", "gpt_neox") else {"num_attention_heads": 2}
    return trained_looking(family, **heads | ({"num_key_value_heads": 1} if heads["num_attention_heads"] > 1 else {}))


@cache
def on_the_host(family):
    return Steerer(small(family), tiny_tokenizer(), backend="reference", device="cpu")


def assert_as_on_the_host(steerer, family, **options):
    (found,), (expected,) = (own.generate(PROMPT, **BRIEFLY | options) for own in (steerer, on_the_host(family)))
    assert found.token_ids == expected.token_ids
    assert_close(torch.tensor(found.loss), torch.tensor(expected.loss), rtol=0, atol=1e-3)


@pytest.mark.every_card
@pytest.mark.parametrize(("family", "rule"), [("gpt2", "plain"), ("gpt2", "published"), ("llama", "strength")])
def test_each_rule_gives_the_hosts_tokens(family, rule):
    steerer = Steerer(small(family), tiny_tokenizer(), device="cuda")
    assert (steerer.backend, steerer.device.type, steerer.dtype) == ("triton", "cuda", torch.float32)
    assert_as_on_the_host(steerer, family, **RULES[rule], num_iterations=1)


@pytest.mark.parametrize("rule", [{}, {"topic": "sea", "avoid": [["of"]]}], ids=["alone", "with a topic"])
def test_a_direction_gives_the_hosts_tokens(rule):
    direction = Direction(torch.eye(24)[0], 1, torch.ones(()), torch.zeros(2), torch.ones(()))
    assert_as_on_the_host(Steerer(small("gpt2"), tiny_tokenizer(), device="cuda"), "gpt2", direction=direction, **rule)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text"])
def test_other_blocks_give_the_hosts_gradients(family):
    steerer = Steerer(small(family), tiny_tokenizer(), device="cuda")
    assert_as_on_the_host(steerer, family, **RULES["published"], **WITH_A_HEAD, length=2)


@pytest.mark.every_card
@torch.no_grad()
def test_perturb_past_follows_the_weights_as_on_the_host():
    def results(device):
        model, tokens = small("llama").to(device), torch.tensor([token_ids(PROMPT)], device=device)
        bag = torch.eye(600, device=device)[torch.tensor(bag_ids(WORDS), device=device)]
        for _ in range(2):
            model.model(tokens[:, :-1], None, None, past := DynamicCache())
            options = {"one_hot_bows_vectors": [bag], "loss_type": 1, "kl_scale": 0, "num_iterations": 1}
            steered, _, _, losses = perturb_past(past, model, tokens[:, -1:], **options)
            yield steered.layers[0].keys.cpu(), float(losses[0])
            for weight in model.parameters():
                weight.data *= 0.8

    assert_close(list(results("cuda")), list(results("cpu")), rtol=0, atol=1e-3)


@pytest.mark.parametrize("rule", ["strength", "published"])
def test_the_torch_backend_with_the_card_as_the_default_device(rule):
    model, options = small("llama"), RULES[rule] | WITH_A_HEAD | {"top_p": 0.9, "repetition_penalty": 1.2}
    on_the_host("llama")
    with torch.device("cuda"):
        steerer = Steerer(model, tiny_tokenizer(), device="cuda", backend="torch")
        (found,), (expected,) = (own.generate(PROMPT, **BRIEFLY, **options) for own in (steerer, on_the_host("llama")))
    assert (steerer.backend, found.token_ids) == ("torch", expected.token_ids)


def test_a_device_map_steers_on_one_card_or_spread():
    from accelerate import dispatch_model

    model = dispatch_model(small("llama"), {"model": 0, "lm_head": 0}, force_hooks=True)
    steerer = Steerer(model, tiny_tokenizer(), device="cuda", backend="torch")
    assert not steerer._decoder.is_customised
    assert_as_on_the_host(steerer, "llama", **RULES["strength"])
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], 0)
    model = dispatch_model(small("llama"), places | {"model.layers.1": "cpu", "lm_head": "cpu"})
    steerer = Steerer(model, tiny_tokenizer(), backend="torch")
    assert steerer.decoder == "general"
    assert_as_on_the_host(steerer, "llama", **RULES["published"], **WITH_A_HEAD)


@pytest.mark.parametrize(("family", "kind"), [("mixtral", "fused"), ("lfm2", "general")])
def test_experts_and_hybrids_steer_as_on_the_host(family, kind):
    from bench.sweep import tiny

    model, tokenizer = tiny.tiny_model(family, num_attention_heads=2), tiny.tiny_tokenizer()
    model.set_experts_implementation("eager")  # the others ask about a real card
    options = RULES["published"] | BRIEFLY | {"num_iterations": 1, "sample": False}
    steerers = [Steerer(model, tokenizer, device=device) for device in ("cuda", "cpu")]
    found, expected = (own.generate(["the of", "to"], **options) for own in steerers)
    assert steerers[0].decoder == kind
    assert [own.token_ids for own in found] == [own.token_ids for own in expected]
    assert_close([own.loss for own in found], [own.loss for own in expected], rtol=0, atol=1e-3)


def test_a_batch_that_runs_out_of_memory_starts_again_at_half_the_size(monkeypatch):
    steerer = Steerer(small("gpt2"), tiny_tokenizer(), device="cuda", backend="torch")
    options, advance, sizes = {"length": 6, "num_samples": 5, "stop_at_eos": False}, Batch.advance, []
    expected, pieces, counts = steerer.generate(PROMPT, [WORDS], **options), [], []

    def advance_or_fail(batch, perturb):
        """The steps are those of the second kind, so tokens have been shown by now."""
        if not perturb:
            sizes.append(size := len(batch.finite))
            torch.empty(
                2 * torch.cuda.get_device_properties(0).total_memory * (size > 2), dtype=torch.uint8, device="cuda"
            )
        advance(batch, True)

    monkeypatch.setattr(Batch, "advance", advance_or_fail)
    found = steerer.generate(
        PROMPT, [WORDS], on_text=pieces.append, on_progress=counts.append, grad_length=4, **options
    )
    assert [sample.token_ids for sample in found] == [sample.token_ids for sample in expected]
    assert (list(dict.fromkeys(sizes)), sizes.count(5), sizes.count(3)) == ([5, 3, 2, 1], 1, 1)
    assert ("".join(pieces), sum(counts)) == (found[0].text, 5 * 6)


@pytest.mark.parametrize(
    ("family", "dtype", "layers", "most"),
    [
        ("gpt2", "fp32", 24, (280, 850, 1800)),
        ("gpt2", "bf16", 24, (280, 850, 1800)),
        *((family, "bf16", 32, (693, 2548, 6051)) for family in ("llama", "qwen3", "gemma3_text")),
    ],
)
def test_the_launches_of_a_token(pretend, monkeypatch, family, dtype, layers, most):
    """Every layer takes as many as the one before, so two depths give the count for any."""

    class Captured(Exception):
        pass

    def stop(graph):
        raise Captured(len(graph.steps))

    def launches(depth):
        model = tiny_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": depth})
        model(torch.tensor([[0]]), output_hidden_states=True)  # which leaves hooks behind
        steerer = Steerer(model, tiny_tokenizer(), device="cuda", dtype=dtype)
        for options in RULES.values():
            with pytest.raises(Captured) as captured:
                steerer.generate(PROMPT, num_samples=2, **BRIEFLY, **options)
            yield captured.value.args[0]

    monkeypatch.setattr(pretend, "run_kernels", False)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", stop)
    counts = [one + (layers - 1) * (two - one) for one, two in zip(list(launches(1)), launches(2), strict=True)]
    print(dict(zip(RULES, counts, strict=True)))
    assert all(layers < count <= limit for count, limit in zip(counts, most, strict=True)), counts
