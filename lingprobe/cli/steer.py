"""`lingprobe steer`"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lingprobe import __version__
from lingprobe.cli.generation import Generation, add_generation_options
from lingprobe.errors import InputError
from lingprobe.steering.samples import Sample, opening, save_samples

SUMMARY = "generate text steered toward a topic or a class (PPLM)"
_LOOPING_BELOW = 0.5  # of distinct trigrams
_ON_THE_PAGE = ("bag_of_words", "avoid", "discrim", "class_label", "steer_heads", "top_heads", "heads_task", "dtype")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_generation_options(parser)
    parser.add_argument("--out", metavar="FILE", help="also write the samples as JSON Lines")
    parser.add_argument("--html", metavar="FILE", help="also write a page with plain and steered text side by side")
    parser.add_argument("--colorama", action="store_true", help="colour the words of the bags")


def run(**options: Any) -> None:
    job = Generation(options)
    if options["strength"] and not job.is_steered:
        raise InputError("--strength needs something to steer by: -B, --avoid or -D")
    job.prepare()

    from lingprobe.progress import hidden_progress, shown_progress
    from lingprobe.report.samples import SamplePrinter

    settings = job.settings
    printer = SamplePrinter(job.words if options["colorama"] else [], loss_detail=max(job.verbosity - 1, 0))
    waiting: list[tuple[str, Sample]] = []

    def generate(title: str, source: Callable[..., list[Sample]], per_prompt: int) -> list[Sample]:
        if (count := len(job.prompts) * per_prompt) == 1:
            printer.start(title, opening(job.prompts[0], settings.chat))
            samples = source(on_text=printer.write)
            printer.finish(samples[0])
            return samples
        with (shown_progress if job.verbosity else hidden_progress)(f"{title}s", count * settings.length) as advance:
            samples = source(on_progress=advance)
        waiting.extend((f"{title} {number}", sample) for number, sample in enumerate(samples, start=1))
        return samples

    plain_count = 1 if job.is_steered else settings.num_samples
    samples = generate("Plain sample", partial(job.plain, plain_count), plain_count)
    if job.is_steered:
        samples += generate("Steered sample", job.steered, settings.num_samples * settings.best_of)
    # Before a batch is printed, so that a closed pipe cannot lose it.
    if options["out"] is not None:
        save_samples(Path(options["out"]), samples)
    if options["html"] is not None:
        _save_page(samples, job, options)
    for title, sample in waiting:
        printer.start(title, opening(sample.prompt, sample.chat) + sample.text)
        printer.finish(sample)
    if job.verbosity and not settings.sample and any(sample.distinct(3) < _LOOPING_BELOW for sample in samples):
        print("Greedy text tends to repeat itself; add --sample for more varied text.", file=sys.stderr)


def _save_page(samples: list[Sample], job: Generation, options: dict[str, Any]) -> None:
    from lingprobe.report.html.sample_page import SamplePage

    settings = {name: options[name] for name in _ON_THE_PAGE} | asdict(job.settings) | {"lingprobe": __version__}
    given = {name: value for name, value in settings.items() if value is not None}
    SamplePage(samples, options["bag_of_words"], options["avoid"], settings=given).save(options["html"])
