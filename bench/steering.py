"""Steering against the published procedure and plain generation: `python -m bench.steering [MODEL ...]`."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch

from bench.published_pplm import Head, published_sample
from bench.timing import machine, shared_folder, timed
from lingprobe import Sample, Steerer
from lingprobe.models.loading import load_pretrained, resolve_device
from lingprobe.steering.bags import entry_pattern, read_bags
from lingprobe.steering.heads import built_in_heads
from lingprobe.steering.settings import Settings

PROMPT, SAMPLES = "The potato", 10
COMMAND: dict[str, Any] = {"length": 50, "num_iterations": 3, "window_length": 5, "stop_at_eos": False}
PUBLISHED: dict[str, Any] = COMMAND | {"stepsize": 0.02}


LONG: dict[str, Any] = {"stepsize": 0.02, "length": 500}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "openai-community/gpt2-medium"])
    parser.add_argument("--precision", action="store_true", help="compare the text of bf16 and fp32, and time nothing")
    parser.add_argument("--brief", action="store_true", help="only ten samples steered by a bag")
    options, device = parser.parse_args(), resolve_device(None)
    print(machine(device))
    for name in options.models:
        model, tokenizer = load_pretrained(name, torch.float32, with_head=True)
        model.to(device).requires_grad_(False)
        steerers = {dtype: Steerer(model, tokenizer, dtype=dtype) for dtype in ("fp32", "bf16")}
        print(f"\n{name}")
        if options.precision:
            compare_precision(steerers)
        else:
            compare_speed(name, model, tokenizer, steerers, options.brief)


def compare_speed(name: str, model: Any, tokenizer: Any, steerers: dict[str, Steerer], brief: bool) -> None:
    military, kitchen = (shared_folder() / f"data/pplm/wordlists/{topic}.txt" for topic in ("military", "kitchen"))
    context = [tokenizer.eos_token_id, *tokenizer.encode(PROMPT)]
    bag = [tokenizer.encode(f" {word}")[0] for word in read_bags(military)[0]]
    head = next(head for head in built_in_heads("sentiment") if head.model == name)
    published = partial(published_sample, model, context, settings=Settings(**PUBLISHED))
    with_head = Head(head.weight.to(model.device), head.bias.to(model.device), 2)

    def ours(*attribute: Any, dtype: str = "fp32", samples: int = SAMPLES, **options: Any) -> float:
        generate = partial(steerers[dtype].generate, PROMPT, *attribute, num_samples=samples, **options)
        generate(length=2)  # loads the compiled code, and spells the bag
        return timed(generate)[0]

    def report(case: str, seconds: float, baseline: float) -> None:
        print(f"| {case} | {seconds:.2f} | {baseline / seconds:.1f}× |", flush=True)

    print("| Case | Seconds | Times faster than published |\n|---|---|---|")
    # The procedure shares nothing between samples, so ten take ten times as long as one.
    published([bag], None, settings=Settings(stepsize=0.02, length=2))
    baseline = SAMPLES * timed(partial(published, [bag], None))[0]
    report("Bag: the published procedure", baseline, baseline)
    for dtype in steerers:
        report(f"Bag, `--stepsize 0.02`, {dtype}", ours(military, dtype=dtype, **PUBLISHED), baseline)
    for dtype in steerers:
        report(f"Bag, `--strength 1`, {dtype}", ours(military, dtype=dtype, length=50, stop_at_eos=False), baseline)
    report("No steering: transformers' `generate`", timed(plain_generate(model, context))[0], baseline)
    if brief:
        return
    report("Bag of phrases, `--strength 1`, fp32", ours(kitchen, length=50, stop_at_eos=False), baseline)
    report("Bag of phrases, `--strength 1`, fp32, 3 iterations", ours(kitchen, **COMMAND), baseline)
    short = ours(military, samples=1, **PUBLISHED)
    report("Bag, one sample", short, baseline / SAMPLES)
    baseline = SAMPLES * timed(partial(published, [], with_head))[0]
    report("Head: the published procedure", baseline, baseline)
    report("Head, `--stepsize 0.02`, fp32", ours(None, head, 2, **PUBLISHED), baseline)
    report("Head, `--strength 1`, fp32", ours(None, head, 2, length=50, stop_at_eos=False), baseline)
    long = ours(military, samples=1, **COMMAND | LONG)
    print(f"One sample: a token takes {long / 500 / (short / 50):.2f}× as long in 500 as in 50")


def plain_generate(model: Any, context: list[int]) -> Callable[[], object]:
    inputs = torch.tensor([context] * SAMPLES, device=model.device)
    lengths = {"min_new_tokens": 50, "max_new_tokens": 50, "pad_token_id": context[0]}
    return partial(model.generate, inputs, attention_mask=torch.ones_like(inputs), do_sample=True, top_k=10, **lengths)


def compare_precision(steerers: dict[str, Steerer]) -> None:
    military = shared_folder() / "data/pplm/wordlists/military.txt"
    words = entry_pattern(read_bags(military)[0])
    measures: dict[str, Callable[[Sample], float]] = {
        "bag-word rate": lambda sample: bool(words.search(sample.text)),
        "mean loss": lambda sample: fmean(loss for token in sample.loss for loss in token),
    }
    for dtype, steerer in steerers.items():
        samples = steerer.generate(PROMPT, military, num_samples=40, **PUBLISHED)
        for name, measure in measures.items():
            values = [float(measure(sample)) for sample in samples]
            print(f"{dtype} {name}: {fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
