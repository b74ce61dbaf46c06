"""`lingprobe steer`"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from lingprobe import defaults
from lingprobe.cli.machine_options import add_machine_options
from lingprobe.corpus.text_files import read_lines
from lingprobe.errors import InputError
from lingprobe.files import require_writable_file
from lingprobe.printable import printable
from lingprobe.steering.bags import TOPICS, SkippedWordsWarning, read_bags
from lingprobe.steering.settings import WINDOWS, Settings

SUMMARY = "generate text steered toward a topic or a class (PPLM)"
_VERBOSITIES = ("quiet", "regular", "verbose", "very_verbose")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--pretrained_model", "-M", "--model", default=defaults.STEERED_MODEL, metavar="M", help="default: %(default)s")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--cond_text", default="The lake", metavar="TEXT", help="the prompt (default: %(default)s)")
    source("--prompts", metavar="FILE", help="one prompt on each line")
    add("--uncond", action="store_true", help="start from no prompt")
    add("--bag_of_words", "-B", metavar="BAGS", help=f"files or topics, joined by ';'. Topics: {', '.join(TOPICS)}")
    add("--discrim", "-D", metavar="HEAD", help="an attribute head: its file, or generic with the next two options")
    add("--discrim_weights", metavar="FILE", help="a state dict with mlp.weight and mlp.bias")
    add("--discrim_meta", metavar="FILE", help="JSON with class_vocab and default_class")
    add("--class_label", metavar="CLASS", help="the head's class to steer toward, by name or number")
    for option in fields(Settings):
        if meaning := option.metadata.get("meaning"):
            described = f"{meaning} (default: %(default)s)"
            add(f"--{option.name}", type=type(option.default), default=option.default, metavar="N", help=described)
    add("--window", choices=WINDOWS, default=Settings.window, help="which entries it covers (default: %(default)s)")
    add("--decay", action="store_true", help="weigh the window's entries from 1/w up to 1")
    add("--sample", action="store_true", help="sample, as several samples imply; the default is greedy")
    add("--ignore_eos", dest="stop_at_eos", action="store_false", help="go on past the end token")
    add("--batch_size", type=int, metavar="N", help="samples at once (default: as many as fit)")
    add("--out", metavar="FILE", help="also write the samples as JSON Lines")
    add("--colorama", action="store_true", help="colour the words of the bags")
    add("--verbosity", choices=_VERBOSITIES, default="regular", help="quiet hides progress; verbose adds the losses")
    add("--no_cuda", dest="device", action="store_const", const="cpu", help="the same as --device cpu")
    add_machine_options(parser)


def run(**options: Any) -> None:
    shared = {option.name: options[option.name] for option in fields(Settings)}
    shared["sample"] |= shared["num_samples"] > 1
    # Whatever can be refused is refused before the model loads.
    settings, prompts, bags = Settings(**shared), _prompts(options), read_bags(options["bag_of_words"])
    if options["out"] is not None:
        require_writable_file(Path(options["out"]))

    from lingprobe.progress import hidden_progress, shown_progress
    from lingprobe.report.samples import SamplePrinter, save_samples
    from lingprobe.steering.heads import open_head
    from lingprobe.steering.samples import Sample
    from lingprobe.steering.steerer import Steerer

    head = open_head(options["discrim"], options["discrim_weights"], options["discrim_meta"])
    label = None if options["class_label"] == "-1" else options["class_label"]  # run_pplm.py's way to give none
    attributes = {"bag_of_words": options["bag_of_words"], "discrim": head, "class_label": label}
    steerer = Steerer(options["pretrained_model"], **{name: options[name] for name in ("device", "dtype", "backend")})
    generate = partial(steerer.generate, prompts, batch_size=options["batch_size"])
    verbosity = _VERBOSITIES.index(options["verbosity"])
    printer = SamplePrinter([word for bag in bags for word in bag.words] if options["colorama"] else [])

    def show(title: str, generate: Callable[..., list[Sample]], count: int) -> list[Sample]:
        if count == 1:
            printer.heading(title)
            printer.write(prompts[0])
            samples = generate(on_text=printer.write)
            printer.finish(samples[0], max(verbosity - 1, 0))
            return samples
        with (shown_progress if verbosity else hidden_progress)(f"{title}s", count * settings.length) as advance:
            samples = generate(on_progress=advance)
        for number, sample in enumerate(samples, start=1):
            printer.heading(f"{title} {number}")
            printer.write(sample.prompt + sample.text)
            printer.finish(sample, max(verbosity - 1, 0))
        return samples

    with _skipped_words_reported():
        steerer.check(prompts, **attributes, **shared)
    warnings.simplefilter("ignore", SkippedWordsWarning)
    steering = bool(bags or head)
    plain = shared | {"num_samples": 1} if steering else shared
    samples = show("Plain sample", partial(generate, **plain), len(prompts) * plain["num_samples"])
    if steering:
        samples += show(
            "Steered sample", partial(generate, **attributes, **shared), len(prompts) * settings.num_samples
        )
    if options["out"] is not None:
        save_samples(Path(options["out"]), samples)


def _prompts(options: dict[str, Any]) -> list[str]:
    if options["prompts"] is None:
        return ["" if options["uncond"] else options["cond_text"]]
    if options["uncond"]:
        raise InputError("--uncond and --prompts cannot go together")
    if not (prompts := read_lines(options["prompts"])):
        raise InputError(f"{options['prompts']} holds no prompts")
    return prompts


@contextmanager
def _skipped_words_reported() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SkippedWordsWarning)
        yield
    for warning in caught:
        print(f"lingprobe: note: {printable(str(warning.message))}", file=sys.stderr)
