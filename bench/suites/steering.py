"""Steering GPT-2 toward the paper's military list or the sentiment head, 50 tokens at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean, stdev

import torch

from bench.rows import Cases, Row
from bench.steering_contest import PUBLISHED, STRENGTH, Steering
from bench.timing import shared_folder, timed_python
from lingprobe import defaults
from lingprobe.data.conllu import SAMPLE_CORPUS, read_conllu
from lingprobe.models.loading import load_pretrained
from lingprobe.steering.bags import entry_pattern, read_bags
from lingprobe.steering.classifier import built_in_heads

_PROMPT, _DTYPES = "The potato", ("fp32", "bf16")


def cases(device: torch.device) -> Cases:
    measures: dict[str, Callable[[str, torch.device], Iterator[Row]]] = {
        "10 samples": ten_samples,
        "1 sample": partial(samples, 1),
        "64 samples": partial(samples, 64),
        "10 samples, 900-token prompt": long_prompt,
        "10 samples, a head": with_head,
        "10 samples, a list of phrases": phrases,
        "40 samples, precision": precision,
        "10 samples, gpt2-medium": partial(ten_samples, name=defaults.STEERED_MODEL),
    }
    return {case: partial(measure, case, device) for case, measure in measures.items()}


def _word_list(topic: str) -> Path:
    return shared_folder() / f"data/pplm/wordlists/{topic}.txt"


@lru_cache(maxsize=1)
def _military(name: str, device: torch.device) -> Steering:
    model, tokenizer = load_pretrained(name, torch.float32, with_head=True)
    words = list(read_bags(_word_list("military"))[0])
    return Steering(model.to(device).requires_grad_(False), tokenizer, _PROMPT, words)


def ten_samples(case: str, device: torch.device, name: str = defaults.MODEL) -> Iterator[Row]:
    steering = _military(name, device)
    yield from (steering.ours(case, dtype, 10, rule) for rule in (PUBLISHED, STRENGTH) for dtype in _DTYPES)
    if name == defaults.MODEL:
        options = (f"--{option}={value}" for option, value in (PUBLISHED | {"length": 50, "num_samples": 10}).items())
        command = "steer", "-M", name, "-B", _word_list("military"), "--cond_text", _PROMPT, "--ignore_eos", *options
        seconds, megabytes, _ = timed_python("-m", "lingprobe", *command)
        yield Row(case, "lingprobe, fp32, the command from start to end", seconds, megabytes=megabytes)
        yield steering.unsteered(case, 10)
    yield steering.published(case, 10)
    yield steering.batched(case, 10)


def samples(count: int, case: str, device: torch.device) -> Iterator[Row]:
    steering = _military(defaults.MODEL, device)
    yield from (steering.ours(case, dtype, count, PUBLISHED) for dtype in _DTYPES)
    yield steering.published(case, count)
    yield steering.batched(case, count)


def long_prompt(case: str, device: torch.device) -> Iterator[Row]:
    short, text = _military(defaults.MODEL, device), " ".join(own.text for own in read_conllu(SAMPLE_CORPUS)[:100])
    prompt = short.tokenizer.decode(short.tokenizer.encode(text, verbose=False)[:900])
    steering = replace(short, prompt=prompt, timed_length=4)
    yield steering.ours(case, "fp32", 10, PUBLISHED)
    yield steering.published(case, 10)


def with_head(case: str, device: torch.device) -> Iterator[Row]:
    head = next(head for head in built_in_heads("sentiment") if head.model == defaults.MODEL)
    steering = replace(_military(defaults.MODEL, device), attribute=head)
    yield from (steering.ours(case, "fp32", 10, rule) for rule in (PUBLISHED, STRENGTH))
    yield steering.published(case, 10)


def phrases(case: str, device: torch.device) -> Iterator[Row]:
    """The published procedure drops phrases, so it takes as long as with any other list."""
    military = _military(defaults.MODEL, device)
    yield replace(military, attribute=list(read_bags(_word_list("kitchen"))[0])).ours(case, "fp32", 10, STRENGTH)
    yield military.published(case, 10)


def precision(case: str, device: torch.device) -> Iterator[Row]:
    """Does bf16 steer as fp32 does? The score is the share of samples with a word of the list."""
    steering, words = _military(defaults.MODEL, device), entry_pattern(read_bags(_word_list("military"))[0])
    for dtype in _DTYPES:
        found = steering.generate(dtype, 40, **PUBLISHED)
        losses = [fmean(loss for token in sample.loss for loss in token) for sample in found]
        note = f"mean loss {fmean(losses):.2f} ± {stdev(losses) / len(losses) ** 0.5:.2f}"
        yield Row(case, f"lingprobe, {dtype}", score=fmean(bool(words.search(own.text)) for own in found), note=note)
