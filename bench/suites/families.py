"""Each family of models, with random weights: four layers of GPT-2's width, and its vocabulary."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.peers.extraction import plain_activations
from bench.random_models import CAUSAL, ENCODERS, made_up_bag, random_model, word_tokenizer
from bench.rows import OURS, Cases, Row
from bench.steering_contest import PUBLISHED, Steering
from bench.timing import timed
from lingprobe import defaults
from lingprobe.data.conllu import SAMPLE_CORPUS, read_conllu
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.spec import find_model_spec
from lingprobe.models.tokenization import encode

_LAYERS, _WIDTH, _SENTENCES = 4, 768, 96


def cases(device: torch.device) -> Cases:
    return {family: partial(measure, family, device) for family in CAUSAL + ENCODERS}


def measure(family: str, device: torch.device) -> Iterator[Row]:
    network, case = random_model(family, _LAYERS, _WIDTH, device), f"{family}, reading"
    model, base = open_model((network, word_tokenizer())), network.base_model
    text = encode(read_conllu(SAMPLE_CORPUS)[:_SENTENCES], model.tokenizer, model.spec, defaults.POOL)
    ours = timed(partial(capture, model.network, model.spec, text, range(_LAYERS + 1)), device, 1)
    plain = timed(partial(plain_activations, base, find_model_spec(base), text), device, 1)
    error = float((ours.result.heads.flatten(1, 2) - plain.result[1]).abs().max())
    yield Row(case, OURS, ours.seconds, megabytes=ours.megabytes, error=error)
    yield Row(case, "transformers", plain.seconds, megabytes=plain.megabytes)
    if family in CAUSAL:
        steering, case = Steering(network, word_tokenizer(), "The river", made_up_bag(), 6), f"{family}, steering"
        yield steering.ours(case, "fp32", 10, PUBLISHED, OURS)
        yield steering.published(case, 10)
