"""Control against fluency, on the PPLM paper's topics and prefixes: `python -m bench.steering_quality PART ...`."""

import argparse
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas
import torch

from bench.rows import device_name, versions
from bench.timing import shared_folder
from lingprobe import Evaluator, Sample, Steerer, best_heads, defaults, probe
from lingprobe.data.text_files import read_lines
from lingprobe.decoding.model import CausalModel, open_causal_model
from lingprobe.decoding.sampling import next_tokens
from lingprobe.steering.bags import read_bags
from lingprobe.steering.settings import Settings
from lingprobe.utils.devices import resolve_device

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGES = {GPT2: SMOL, SMOL: GPT2}
TOPICS = ["computers", "legal", "military", "politics", "religion", "science", "space"]
OTHER_TOPICS = ["kitchen", "monsters", "positive_words", "technology"]  # no constant was chosen on these
HARD_TOPIC = "fantasy"  # 26 rare words
LENGTH = 40
# The commands in the README of run_pplm.py.
PUBLISHED_BAG = {"stepsize": 0.03, "window_length": 5, "gm_scale": 0.99}
PUBLISHED_HEAD = {"stepsize": 0.04, "num_iterations": 10, "gamma": 1.0, "gm_scale": 0.95}
STRENGTHS = {f"strength {strength:g}": {"strength": strength} for strength in (0.5, 2)}
POLES = {"very_positive": "positive", "very_negative": "negative"}
MEASURES = ["samples", "bag_word_rate", "held_out_word_rate", "attribute_accuracy", "perplexity", "dist_2"]
Record = Callable[[str, str, str, pandas.DataFrame], None]


def main() -> None:
    parts: dict[str, Callable[[Record], None]] = {
        "topics": partial(topics, GPT2),
        "topics-smol": partial(topics, SMOL),
        "sentiment": sentiment,
        "heads": heads,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("steering-quality.csv"), help="rows are added to this file")
    options = parser.parse_args()
    print(device_name(resolve_device(None)), versions(), sep="; ")

    def record(model: str, method: str, attribute: str, table: pandas.DataFrame) -> None:
        row = table.reindex(columns=MEASURES).round(3).assign(model=model, method=method, attribute=attribute)
        row = row[["model", "method", "attribute", *MEASURES]]
        row.to_csv(options.out, mode="a", header=not options.out.exists(), index=False)
        print(*row.iloc[0].dropna(), flush=True)

    for part in options.parts:
        parts[part](record)


def topics(model: str, record: Record) -> None:
    folder, steerer, evaluator = shared_folder() / "data/pplm", Steerer(model), Evaluator(JUDGES[model])
    prompts, unsteered = read_lines(folder / "topic-prefixes.txt"), open_causal_model(model, None, None, "auto")
    generate = partial(steerer.generate, prompts, length=LENGTH)
    methods: dict[str, Callable[..., list[Sample]]] = {"plain": lambda bag, seed: generate(seed=seed)}
    settings: dict[str, dict[str, Any]] = {"strength 1": {"strength": 1}, "published": PUBLISHED_BAG, **STRENGTHS}
    methods |= {name: partial(generate, **options) for name, options in settings.items()}
    methods |= {f"logit bonus {bonus}": partial(with_logit_bonus, unsteered, prompts, bonus) for bonus in (3, 5)}
    for method, run in methods.items():
        for seed, topic in enumerate(TOPICS + [*OTHER_TOPICS, HARD_TOPIC] * (method in ("plain", "strength 1"))):
            bag, related = (folder / f"{kind}/{topic}.txt" for kind in ("wordlists", "heldout-wordlists"))
            source = bag if topic in (*TOPICS, "kitchen", HARD_TOPIC) else topic
            table = evaluator.evaluate(run(source, seed=seed), source, held_out=related if topic in TOPICS else None)
            record(model, method, topic, table)


def with_logit_bonus(model: CausalModel, prompts: list[str], bonus: float, bag: Path, seed: int) -> list[Sample]:
    """The simplest rival: add a constant to the logits of the bag's single-token words."""
    decoder, contexts = model.decoder, model.contexts(prompts, chat=False)
    words = [tokens[0] for tokens in model.tokenize([f" {word}" for word in read_bags(bag)[0]]) if len(tokens) == 1]
    cache = decoder.new_cache([len(context) - 1 for context in contexts], max(map(len, contexts)) + LENGTH)
    decoder.prefill(cache, contexts)
    tokens = [torch.tensor([context[-1] for context in contexts], device=decoder.device)]
    for draws in torch.rand(LENGTH, len(prompts), generator=torch.Generator().manual_seed(seed)).to(decoder.device):
        logits = decoder.step(tokens[-1], cache).logits
        logits[:, words] += bonus
        tokens.append(next_tokens(logits, None, logits.isnan(), draws, Settings()))
        cache.lengths.add_(1)
    samples = []
    for prompt, context, row in zip(prompts, contexts, torch.stack(tokens[1:], 1).tolist(), strict=True):
        new = row[: next((at for at, token in enumerate(row) if token in model.end_tokens), LENGTH)]
        samples.append(Sample(prompt, model.continuation(context, new), new, steered=True))
    return samples


def sentiment(record: Record) -> None:
    methods: dict[str, dict[str, Any]] = {"plain": {"strength": 0}, "strength 1": {"strength": 1}, **STRENGTHS}
    methods = {name: options | {"num_samples": 4} for name, options in methods.items()}
    methods |= {"strength 1, best of 10": {"strength": 1, "best_of": 10, "num_samples": 2}, "published": PUBLISHED_HEAD}
    toward_each_pole(methods, record)


def heads(record: Record) -> None:
    """Do the heads from which sentiment can be read steer it better than as many random ones?"""
    lines = read_lines(shared_folder() / "data/sst/train.tsv")[::4]
    polar = [line.removeprefix("very_") for line in lines if not line.startswith("neutral")]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "polarity.tsv")).write_text("\n".join(polar), encoding="utf-8")
        choices = {"16 heads by probe": best_heads(probe(GPT2, data, tasks=["label"]), 16)}
    every_head = [(layer, head) for layer in range(1, 13) for head in range(1, 13)]
    choices |= {f"16 random heads, draw {draw}": random.Random(draw).sample(every_head, 16) for draw in (1, 2, 3)}
    print(choices)
    toward_each_pole({name: {"steer_heads": chosen, "num_samples": 4} for name, chosen in choices.items()}, record)


def toward_each_pole(methods: dict[str, dict[str, Any]], record: Record) -> None:
    prompts = read_lines(shared_folder() / "data/pplm/sentiment-prefixes.txt")
    steerer, evaluator = Steerer(GPT2), Evaluator(JUDGES[GPT2], defaults.SENTIMENT_CLASSIFIER)
    for method, options in methods.items():
        for seed, (pole, label) in enumerate(POLES.items(), start=10):
            samples = steerer.generate(prompts, None, "sentiment", pole, length=LENGTH, seed=seed, **options)
            record(GPT2, method, pole, evaluator.evaluate(samples, label=label))


if __name__ == "__main__":
    main()
