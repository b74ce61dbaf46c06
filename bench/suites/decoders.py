"""Ten samples of 30 tokens through each decoder, on GPT-2, and on a BLOOM of its size with random weights."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch

from bench.random_models import made_up_bag, random_model, word_tokenizer
from bench.rows import OURS, Cases, Row
from bench.steering_contest import PUBLISHED, Steering
from lingprobe import defaults
from lingprobe.models.loading import load_pretrained

_SAMPLES, _LENGTH = 10, 30
_WORDS = ["army", "war", "soldier", "battle", "weapon", "enemy"]


def cases(device: torch.device) -> Cases:
    return {case: partial(measure, case, device) for case, measure in (("gpt2", gpt2), ("bloom", bloom))}


def gpt2(case: str, device: torch.device) -> Iterator[Row]:
    def steering() -> Steering:
        model, tokenizer = load_pretrained(defaults.MODEL, torch.float32, with_head=True)
        return Steering(model.to(device).requires_grad_(False), tokenizer, "The potato", _WORDS, _LENGTH)

    yield steering().ours(case, "fp32", _SAMPLES, PUBLISHED, f"{OURS}, fused decoder")
    with patch("lingprobe.decoding.model.fused_fit", return_value=None):  # as if it had failed the trial
        yield (general := steering()).ours(case, "fp32", _SAMPLES, PUBLISHED, f"{OURS}, general decoder")
    yield general.published(case, _SAMPLES)


def bloom(case: str, device: torch.device) -> Iterator[Row]:
    """Its attention has a bias by distance, so it takes the general decoder by itself."""
    steering = Steering(random_model(case, 12, 768, device), word_tokenizer(), "The river", made_up_bag(), _LENGTH)
    yield steering.ours(case, "fp32", _SAMPLES, PUBLISHED, f"{OURS}, general decoder")
    yield steering.published(case, _SAMPLES)
