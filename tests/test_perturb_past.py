"""The drop-in `perturb_past`, used as run_pplm.py uses it."""

import copy

import pytest
import torch
from tiny_models import tiny_model
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, bag_ids, tiny_steerer, token_ids
from torch.testing import assert_close
from transformers import DynamicCache

from bench.peers.published_pplm import forward
from lingprobe import InputError, perturb_past

OPTIONS = {"stepsize": 0.05, "window_length": 3, "decay": True, "gamma": 1.2, "horizon_length": 2}
ONE_HOT = torch.nn.functional.one_hot(torch.tensor(bag_ids(WORDS)), 600).float()


def run(model, tokens, cache=None):
    return forward(model, cache or DynamicCache(), input_ids=torch.tensor([tokens]))


def entries(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.parametrize("loss_type", [1, 2, 3])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@torch.no_grad()
def test_a_users_loop_gives_the_steerers_sample(family, loss_type):
    model, tokens, norms, losses = tiny_model(family), [0, *token_ids(PROMPT)], None, []
    classifier = torch.nn.Linear(24, 3)
    classifier.load_state_dict({"weight": HEAD.weight, "bias": HEAD.bias})
    past = run(model, tokens[:-1]).cache
    for _ in range(5):
        plain = run(model, tokens)
        inputs = past, plain.cache
        before = copy.deepcopy([entries(cache) for cache in inputs])
        hidden, last = plain.hidden[:, :-1].sum(1), torch.tensor([tokens[-1:]])
        attributes = {"one_hot_bows_vectors": [ONE_HOT], "classifier": classifier, "class_label": 1}
        steered, _, norms, loss = perturb_past(
            past, model, last, inputs[1], plain.logits, hidden, norms, loss_type=loss_type, **attributes, **OPTIONS
        )
        output = run(model, tokens[-1:], steered)
        assert_close([entries(cache) for cache in inputs], before, rtol=0, atol=0)
        past = output.cache
        tokens.append(int((0.9 * output.logits[0, -1] + 0.1 * plain.logits[0, -1]).argmax()))
        losses.append([float(value) for value in loss])
    head = (HEAD, 1) if loss_type & 2 else ()
    (sample,) = tiny_steerer(family).generate(
        PROMPT, [WORDS] if loss_type & 1 else None, *head, length=5, **OPTIONS, **GREEDY
    )
    assert tokens[-5:] == sample.token_ids
    assert_close(torch.tensor(losses), torch.tensor(sample.loss), rtol=0, atol=2e-4)


def test_changed_weights_are_noticed():
    model = tiny_model("gpt2")
    past, last = run(model, [0, 5]).cache, torch.tensor([[7]])
    options = {"one_hot_bows_vectors": [ONE_HOT], "loss_type": 1, "kl_scale": 0}
    first = perturb_past(past, model, last, **options)[3]
    with torch.no_grad():
        model.transformer.h[0].mlp.c_fc.weight.mul_(2)
    assert (
        perturb_past(past, model, last, **options)[3]
        == perturb_past(past, copy.deepcopy(model), last, **options)[3]
        != first
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": 1}, "one_hot_bows_vectors"),
        ({"loss_type": 2}, "needs classifier"),
        ({"loss_type": 4}, "must be 1"),
    ],
)
def test_missing_arguments_are_named(options, message):
    model = tiny_model("gpt2")
    with pytest.raises(InputError, match=message):
        perturb_past(run(model, [0, 5]).cache, model, torch.tensor([[7]]), kl_scale=0, **options)
