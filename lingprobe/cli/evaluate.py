"""`lingprobe evaluate`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from lingprobe import defaults
from lingprobe.cli.generation import Generation, Joined, add_generation_options
from lingprobe.errors import InputError
from lingprobe.files import write_whole
from lingprobe.launch import is_follower
from lingprobe.printable import printable
from lingprobe.steering.bags import read_bags
from lingprobe.steering.samples import FORMAT_VERSION, Sample, load_samples

SUMMARY = "measure control and fluency of steered samples, beside matching plain ones"
_SENTIMENT_POLES = {"0": "positive", "1": "negative", "2": "positive", "3": "negative"}
# The options of `steer` that also say what to measure, or where.
_FOR_SCORING = {"bag_of_words", "avoid", "discrim", "class_label", "device", "dtype", "no_cuda", "verbosity"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--samples", metavar="FILE", help="score this file from `steer --out`, and generate nothing")
    add("--held_out", "--held-out", action=Joined, metavar="BAGS", help="related words that are not in the bags")
    add("--judge", metavar="M", help=f"gives the perplexity (default: {' or else '.join(defaults.JUDGES)})")
    add("--classifier", metavar="M", help=f"a text classifier (for -D sentiment: {defaults.SENTIMENT_CLASSIFIER})")
    add("--label", metavar="CLASS", help="the classifier's class that counts as a hit (default: --class_label)")
    add("--out", metavar="FILE", help="also write the table as CSV")
    for_scoring = _FOR_SCORING | set(vars(parser.parse_args([])))
    add_generation_options(parser)
    parser.set_defaults(num_samples=20)
    for_generating = {name: value for name, value in vars(parser.parse_args([])).items() if name not in for_scoring}
    parser.set_defaults(run=run, generation_defaults=for_generating)


def run(generation_defaults: dict[str, Any], **options: Any) -> None:
    job = Generation(options)
    read_bags(options["held_out"])
    samples = None if options["samples"] is None else load_samples(options["samples"])
    if samples is None and not job.is_steered:
        raise InputError("give something to steer by (-B, --avoid or -D), or --samples")
    if samples and (unused := [name for name, usual in generation_defaults.items() if options[name] != usual]):
        print(f"lingprobe: --samples generates nothing, so these have no effect: {', '.join(unused)}", file=sys.stderr)
    if is_follower():  # rank 0 does the scoring
        if samples is None:
            job.prepare()
            _generate(job)
        return

    from lingprobe.steering.evaluation import Evaluator

    classifier, label = _classifier(options)
    evaluator = Evaluator(options["judge"], classifier, **job.machine)
    lists = {name: options[name] for name in ("bag_of_words", "avoid", "held_out")}
    evaluator.check(**lists, label=label)
    if samples is None:
        job.prepare()
        evaluator.judge_for([job.stand_in()])  # one that cannot be loaded is refused before the work
    table = evaluator.evaluate(samples or _generate(job), **lists, label=label)
    if options["out"] is not None:
        write_whole(Path(options["out"]), table.assign(format_version=FORMAT_VERSION).to_csv().encode())
    print(table.round(3).astype(object).rename_axis(None).T.to_string())
    print(f"The perplexity is under {printable(table.attrs['judge'])}.")
    if options["discrim"] is not None and classifier is None:
        print("To measure the head's attribute too, give --classifier and --label.")


def _classifier(options: dict[str, Any]) -> tuple[str | None, str | None]:
    classifier, label, steered_to = options["classifier"], options["label"], options["class_label"]
    if options["discrim"] == "sentiment" and steered_to is not None:
        # The built-in head has five classes, and most classifiers of sentiment have two.
        steered_to = _SENTIMENT_POLES.get(steered_to, steered_to.removeprefix("very_"))
        if steered_to in _SENTIMENT_POLES.values():
            classifier = classifier or defaults.SENTIMENT_CLASSIFIER
    if classifier and label is None and steered_to is not None and steered_to.lstrip("-").isdecimal():
        raise InputError("the head's class numbers need not be the classifier's: give --label")
    return classifier, steered_to if label is None and classifier else label


def _generate(job: Generation) -> list[Sample]:
    from lingprobe.progress import hidden_progress, shown_progress

    settings, progress = job.settings, shown_progress if job.verbosity else hidden_progress
    tokens = len(job.prompts) * settings.num_samples * settings.length
    with progress("Plain samples", tokens) as advance:
        plain = job.plain(settings.num_samples, on_progress=advance)
    with progress("Steered samples", tokens * settings.best_of) as advance:
        return plain + job.steered(on_progress=advance)
