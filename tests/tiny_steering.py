"""What the steering tests share: tiny steerers, and attributes that suit them."""

from functools import cache

import torch
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import AttributeHead, Steerer

WORDS = ["of", "and", "to", "in", "is"]  # one token each
OTHER_WORDS = ["it", "was", "that"]
PROMPT = "The river was high"
HEAD = AttributeHead(torch.randn(3, 24, generator=torch.Generator().manual_seed(0)), torch.zeros(3), ["a", "b", "c"])
GREEDY = {"sample": False, "stop_at_eos": False}


@cache
def tiny_steerer(family="gpt2", backend="auto", device="cpu"):
    return Steerer(tiny_model(family), tiny_tokenizer(), backend=backend, device=device)


def trained_looking(family, **overrides):
    """Its norms and biases differ from each other, as those of a new model do not."""
    model = tiny_model(family, **overrides)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def token_ids(text):
    return tiny_tokenizer().encode(text)


def bag_ids(words):
    ids = [token_ids(f" {word}") for word in words]
    assert all(len(tokens) == 1 for tokens in ids)
    return [tokens[0] for tokens in ids]
