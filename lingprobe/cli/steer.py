"""`lingprobe steer`"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lingprobe.cli.generation import Generation, add_generation_options
from lingprobe.errors import InputError
from lingprobe.steering.samples import Sample, opening, save_samples

SUMMARY = "generate text steered toward a topic or a class (PPLM)"
_LOOPING_BELOW = 0.5  # of distinct trigrams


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
    from lingprobe.report.provenance import machine_line
    from lingprobe.report.samples import SamplePrinter

    settings, used = job.settings, job.used_settings()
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
    if options["out"] is not None:
        save_samples(Path(options["out"]), samples, used)
    if options["html"] is not None:
        from lingprobe.report.html.sample_page import SamplePage

        SamplePage(samples, options["bag_of_words"], options["avoid"], settings=used).save(options["html"])
    for title, sample in waiting:
        printer.start(title, opening(sample.prompt, sample.chat) + sample.text)
        printer.finish(sample)
    if job.verbosity:
        print(machine_line(used["backend"], used["device"], used["dtype"]))
    if job.verbosity and not settings.sample and any(sample.distinct(3) < _LOOPING_BELOW for sample in samples):
        print("Greedy text tends to repeat itself; add --sample for more varied text.", file=sys.stderr)
