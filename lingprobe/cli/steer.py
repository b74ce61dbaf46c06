"""The commands for steering: `lingprobe steer`, `lingprobe evaluate` and `lingprobe train-head`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lingprobe import __version__, defaults
from lingprobe.cli import add_column_options, add_machine_options, penalty
from lingprobe.data.text_files import parse_json, read_json_text, read_lines
from lingprobe.steering.bags import TOPICS, merged, read_bags, read_topics
from lingprobe.steering.methods import BASELINES, METHODS
from lingprobe.steering.prompts import read_prompts, transcript
from lingprobe.steering.samples import FORMAT_VERSION, Sample, load_samples, opening, save_samples
from lingprobe.steering.settings import WINDOWS, WITH_STRENGTH, Settings, usual_method
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import require_writable_file, write_whole
from lingprobe.utils.terminal import hidden_progress, is_follower, is_one_of_several, printable, shown_progress

if TYPE_CHECKING:
    from pandas import DataFrame

    from lingprobe.steering.steerer import Steerer

_LOOPING_BELOW = 0.5  # of distinct trigrams

_SENTIMENT_POLES = {"0": "positive", "1": "negative", "2": "positive", "3": "negative"}
# The options of `steer` that also say what to measure, or where.
_FOR_SCORING = {"topic", "bag_of_words", "avoid", "discrim", "class_label", "device", "dtype", "no_cuda", "verbosity"}

_VERBOSITIES = ("quiet", "regular", "verbose", "very_verbose")
_FILES = ("prompts", "messages", "discrim", "discrim_weights", "discrim_meta", "samples")
_FILE_LISTS = ("bag_of_words", "avoid", "held_out")
_ATTRIBUTE_OPTIONS = (
    *("topic", "bag_of_words", "avoid", "direction"),
    *("discrim", "discrim_weights", "discrim_meta", "top_heads", "heads_task"),
)
_STEER_BY = "--topic, -B, --avoid, --direction or -D"


def configure_steer(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_steer)
    add_generation_options(parser)
    parser.add_argument("--out", metavar="FILE", help="also write the samples as JSON Lines")
    parser.add_argument("--html", metavar="FILE", help="also write a page with plain and steered text side by side")
    parser.add_argument("--colorama", action="store_true", help="colour the words of the bags")


def run_steer(**options: Any) -> None:
    # The files hold the push, and only rank 0 knows whether it writes any.
    job = Generation(options, push=options["out"] is not None or options["html"] is not None or is_one_of_several())
    if options["strength"] and not job.is_steered:
        raise InputError(f"--strength needs something to steer by: {_STEER_BY}")
    job.prepare()

    from lingprobe.report import machine_line
    from lingprobe.report.samples import SamplePage, SamplePrinter

    settings, used = job.settings, job.used_settings()
    printer = SamplePrinter(job.words if options["colorama"] else [], loss_detail=max(job.verbosity - 1, 0))
    waiting: list[tuple[str, Sample]] = []

    def generate(title: str, source: Callable[..., list[Sample]], per_prompt: int) -> list[Sample]:
        if (count := len(job.prompts) * per_prompt) == 1:
            printer.start(
                title, opening(transcript(job.prompts[0]), settings.chat or not isinstance(job.prompts[0], str))
            )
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
        SamplePage(samples, options["bag_of_words"], options["avoid"], settings=used).save(options["html"])
    for title, sample in waiting:
        printer.start(title, opening(sample.prompt, sample.chat) + sample.text)
        printer.finish(sample)
    if job.verbosity:
        print(machine_line(used["backend"], used["device"], used["dtype"]), f"and the {used['decoder']} decoder")
    if job.verbosity and not settings.sample and any(sample.distinct(3) < _LOOPING_BELOW for sample in samples):
        print("Greedy text tends to repeat itself; add --sample for more varied text.", file=sys.stderr)


def configure_evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--samples", metavar="FILE", help="score this file from `steer --out`, and generate nothing")
    add("--held_out", "--held-out", action=Joined, metavar="BAGS", help="related words that are not in the bags")
    add("--judge", metavar="M", help=f"gives the perplexity (default: {' or else '.join(defaults.JUDGES)})")
    add("--classifier", metavar="M", help=f"a text classifier (for -D sentiment: {defaults.SENTIMENT_CLASSIFIER})")
    add("--label", metavar="CLASS", help="the classifier's class that counts as a hit (default: --class_label)")
    add("--embedder", metavar="M", help=f"measures the similarity to --topic (default: {defaults.EMBEDDER})")
    add("--out", metavar="FILE", help="also write the table as CSV")
    add("--plot", metavar="FILE", help="also draw control against fluency, as PNG")
    for_scoring = _FOR_SCORING | set(vars(parser.parse_args([])))
    add("--strengths", type=float, nargs="+", metavar="N", help="a row for each, in place of --strength")
    add("--no-baselines", dest="baselines", action="store_false", help="leave out the prompt and the logit bias")
    add_generation_options(parser)
    parser.set_defaults(num_samples=20)
    for_generating = {name: value for name, value in vars(parser.parse_args([])).items() if name not in for_scoring}
    parser.set_defaults(run=run_evaluate, generation_defaults=for_generating)


def run_evaluate(generation_defaults: dict[str, Any], **options: Any) -> None:
    job = Generation(options, push=False)
    read_bags(options["held_out"])
    samples = None if options["samples"] is None else load_samples(options["samples"])
    if samples is None and not job.is_steered:
        raise InputError(f"give something to steer by ({_STEER_BY}), or --samples")
    if samples and (unused := [name for name, usual in generation_defaults.items() if options[name] != usual]):
        print(f"lingprobe: --samples generates nothing, so these have no effect: {', '.join(unused)}", file=sys.stderr)
    if is_follower():  # rank 0 does the scoring
        if samples is None:
            _generate(job, _conditions(job, options))
        return

    from lingprobe.models.loading import device_for
    from lingprobe.steering.evaluation import Evaluator
    from lingprobe.utils.distributed import process_group

    classifier, label = _classifier(options)
    device = device_for(options["pretrained_model"], job.machine["device"], process_group(distributed=True))
    evaluator = Evaluator(
        options["judge"], classifier, embedder=options["embedder"], device=device, dtype=options["dtype"]
    )
    lists = {name: options[name] for name in ("bag_of_words", "avoid", "held_out", "topic")}
    targets = evaluator.check(**lists, label=label)
    if options["plot"] is not None and not (targets.topics or targets.patterns or classifier):
        raise InputError("--plot needs a measure of control: give --topic, -B, --avoid or --classifier")
    if samples is None:
        conditions = _conditions(job, options)
        evaluator.judge_for([job.stand_in()])  # one that cannot be loaded is refused before the work
    table = evaluator.evaluate(samples or _generate(job, conditions), **lists, label=label)
    if options["out"] is not None:
        intervals = table.filter(regex="_(low|high)$")  # last, so that the other columns keep their places
        stored = table.drop(columns=intervals.columns).assign(format_version=FORMAT_VERSION).join(intervals)
        write_whole(Path(options["out"]), stored.to_csv().encode())
    if options["plot"] is not None:
        from lingprobe.report.control_plot import plot_control, png_of

        write_whole(Path(options["plot"]), png_of(plot_control(table)))
    print(_with_intervals(table))
    print(f"In brackets are 95% intervals. The perplexity is under {printable(table.attrs['judge'])}.")
    if (options["discrim"] is not None or options["direction"]) and classifier is None:
        print("To measure the head's or the direction's attribute too, give --classifier and --label.")
    if options["bag_of_words"] is not None and not targets.topics:
        print("A word of the bag does not put a text on its topic. To measure that too, give --topic.")


def _with_intervals(table: DataFrame) -> str:
    shown = table[["samples"]].astype(object)
    for name in (name.removesuffix("_low") for name in table.columns if name.endswith("_low")):
        form = "{:.1f} [{:.1f}, {:.1f}]" if name == "perplexity" else "{:.3f} [{:.2f}, {:.2f}]"
        cells = table[[name, f"{name}_low", f"{name}_high"]].itertuples(index=False)
        shown[name] = [form.format(*cell).removesuffix(" [nan, nan]") for cell in cells]
    return str(shown.rename_axis(None).T.to_string())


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


def _conditions(job: Generation, options: dict[str, Any]) -> list[dict[str, Any]]:
    """For each row but the plain one, how its options differ. All are checked here, before the work."""
    if (strengths := options["strengths"]) and (options["strength"], options["stepsize"]) != (None, None):
        raise InputError("give one of --strengths, --strength and --stepsize")
    conditions = steered = [{"strength": strength} for strength in dict.fromkeys(strengths or [options["strength"]])]
    with_words = any(options[name] for name in ("topic", "bag_of_words", "avoid"))
    if options["baselines"] and with_words and options["method"] not in BASELINES:
        # They share the sampling settings, and stand in for the words alone.
        alone: dict[str, Any] = dict.fromkeys(["discrim", "class_label", "steer_heads", "direction", "stepsize"])
        alone |= {"best_of": 1, "horizon_length": 1}
        sign = -1 if (steered[-1]["strength"] or 0) < 0 else 1
        rivals: list[dict[str, Any]] = [
            {"method": "prompted", "strength": sign},
            *(own | {"method": "logit-bias"} for own in steered),
        ]
        if options["direction"]:  # which is then what a negative strength reverses
            rivals = [own | {"strength": own["strength"] and abs(own["strength"])} for own in rivals]
        conditions = [*(alone | own for own in rivals), *steered]
    for changes in conditions:
        job.prepare(**changes)
    return conditions


def _generate(job: Generation, conditions: list[dict[str, Any]]) -> list[Sample]:
    settings, progress = job.settings, shown_progress if job.verbosity else hidden_progress
    tokens = len(job.prompts) * settings.num_samples * settings.length
    with progress("Plain samples", tokens) as advance:
        samples = job.plain(settings.num_samples, on_progress=advance)
    for changes in conditions:
        title = f"{changes.get('method', 'steered').capitalize()} samples"
        with progress(title, tokens * changes.get("best_of", settings.best_of)) as advance:
            samples += job.steered(**changes, on_progress=advance)
    return samples


def configure_train_head(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_train_head)
    add = parser.add_argument
    add("--model", "-M", default=defaults.STEERED_MODEL, metavar="M", help="the model to steer (default: %(default)s)")
    add("--data", required=True, metavar="FILE", help="labelled texts or chats: .csv, .tsv, .jsonl or .parquet")
    add("--test", metavar="FILE", help="texts to measure the accuracy on (default: a fifth of --data)")
    add_column_options(parser, role="all")
    add("--out", required=True, metavar="FILE", help="the head, as safetensors")
    add("--classes", type=lambda names: names.split(","), metavar="A,B", help="their order (default: alphabetical)")
    add("--default_class", "--default-class", metavar="CLASS", help="to steer toward when no class is given")
    add("--l2", type=penalty, default="auto", metavar="X", help="a penalty, or auto to choose it (default)")
    add_machine_options(parser)
    add("--seed", type=int, default=0, help="for the splits (default: 0)")


def run_train_head(**options: Any) -> None:
    from lingprobe.steering.classifier import train_head

    head = train_head(progress=True, **options)
    print(f"Classes: {printable(', '.join(head.classes))}")
    print(f"Held-out accuracy: {head.accuracy:.4f}")
    print(f"Wrote {printable(options['out'])}")


class Joined(argparse.Action):
    """A repeated option adds to its list."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is None else f"{earlier};{values}")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pretrained_model", "-M", "--model", default=defaults.STEERED_MODEL, metavar="M", help="default: %(default)s")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--cond_text", default="The lake", metavar="TEXT", help="the prompt (default: %(default)s)")
    source("--prompts", metavar="FILE", help="one prompt on each line")
    source("--messages", metavar="FILE", help='JSON: a chat, as a list of {"role", "content"}, or a list of chats')
    add("--uncond", action="store_true", help="start from no prompt")
    add("--chat", action="store_true", help="send the prompt as a user's turn, through the model's template")
    add("--topic", action="append", metavar="TEXT", help='in free text, such as "life in the ocean"; may be repeated')
    add("--direction", action="append", metavar="FILE", help="a probe's direction, as .safetensors; may be repeated")
    add(
        "--bag_of_words",
        "-B",
        action=Joined,
        metavar="BAGS",
        help=f"files or topics, joined by ';'. Topics: {', '.join(TOPICS)}",
    )
    add("--avoid", action=Joined, metavar="BAGS", help="files or topics to steer away from")
    heads = ", ".join(defaults.HEADS)
    add(
        "--discrim", "-D", metavar="HEAD", help=f"{heads}, a file from train-head, or generic with the next two options"
    )
    add("--discrim_weights", metavar="FILE", help="a state dict with mlp.weight and mlp.bias")
    add("--discrim_meta", metavar="FILE", help="JSON with class_vocab and default_class")
    add("--class_label", metavar="CLASS", help="the head's class to steer toward, by name or number")
    for option in fields(Settings):
        if facts := option.metadata:
            flags = ["--best-of", "--best_of"] if option.name == "best_of" else [f"--{option.name}"]
            default, stated = option.default, "" if option.default is None else " (default: %(default)s)"
            if option.name in WITH_STRENGTH:
                default, stated = None, f" (default: {WITH_STRENGTH[option.name]:g}; with stepsize, {default})"
            add(
                *flags,
                type=int if facts["whole"] else float,
                default=default,
                metavar="N",
                help=facts["meaning"] + stated,
            )
    add("--method", choices=METHODS, help="what is done at each token (default: by what there is to steer by)")
    add("--window", choices=WINDOWS, default=Settings.window, help="which entries it covers (default: %(default)s)")
    add("--decay", action="store_true", help="weigh the window's entries from 1/w up to 1")
    add(
        "--steer-heads",
        "--steer_heads",
        action="extend",
        nargs="+",
        metavar="K,H",
        help="only these heads, or a probe result's best",
    )
    add("--top-heads", type=int, metavar="N", help=f"how many of the result's heads (default: {defaults.TOP_HEADS})")
    add("--heads-task", metavar="TASK", help="the task that ranks them, if the result has several")
    add("--sample", action="store_true", help="sample, as several samples imply; the default is greedy")
    add("--ignore_eos", dest="stop_at_eos", action="store_false", help="go on past the end token")
    add("--verbosity", choices=_VERBOSITIES, default="regular", help="quiet hides progress; verbose adds the losses")
    add_machine_options(parser)
    add("--no_cuda", action="store_true", help="the same as --device cpu")


class Generation:
    """The options of `steer` or `evaluate`, as calls of a `Steerer`. What needs no model is checked at once."""

    def __init__(self, options: dict[str, Any], push: bool) -> None:
        """`push` says whether anything will read `Sample.push`."""
        self._options = options = options | {"push": push}
        self._chosen = {option.name: options[option.name] for option in fields(Settings)}
        self._chosen["sample"] |= options["num_samples"] > 1 or options["best_of"] > 1
        self.words = merged(read_bags(options["bag_of_words"]))
        sought, avoids = bool(read_topics(options["topic"]) or self.words), bool(read_bags(options["avoid"]))
        by_gradient, with_direction = avoids or options["discrim"] is not None, bool(options["direction"])
        method = usual_method(self._chosen, sought, by_gradient, with_direction)
        self.settings, self.prompts = Settings.of(self._chosen, method, sought or avoids), _prompts(options)
        self.is_steered = sought or by_gradient or with_direction
        self.verbosity = 0 if is_follower() else _VERBOSITIES.index(options["verbosity"])
        if options["no_cuda"] and options["device"] not in (None, "cpu"):
            raise InputError(f"--no_cuda contradicts --device {options['device']}")
        self.machine = {"device": "cpu" if options["no_cuda"] else options["device"], "dtype": options["dtype"]}
        listed = [part.strip() for name in _FILE_LISTS for part in (options.get(name) or "").split(";")]
        inputs = [*listed, *map(options.get, _FILES), *(options["steer_heads"] or ()), *(options["direction"] or ())]
        outputs = [Path(options[name]) for name in ("out", "html", "plot") if options.get(name) is not None]
        for output in outputs:
            require_writable_file(output, inputs)
        if len(set(map(os.path.realpath, outputs))) < len(outputs):
            raise InputError(f"--out and --{'html' if 'html' in options else 'plot'} name the same file")

    def prepare(self, **changes: Any) -> None:
        """Load the model, and refuse what only it can show to be wrong."""
        attributes = self._attributes
        self._steerer.check(self.prompts, **attributes | self._chosen | changes)

    def plain(self, num_samples: int, **callbacks: Any) -> list[Sample]:
        counts: dict[str, Any] = {"num_samples": num_samples, "best_of": 1, "strength": None, "method": None}
        return self._steerer.generate(self.prompts, **self._chosen | counts, **callbacks)

    def steered(self, **changes: Any) -> list[Sample]:
        return self._steerer.generate(self.prompts, **self._attributes | self._chosen | changes)

    def stand_in(self) -> Sample:
        """A sample in the model's tokens, for which nothing is generated."""
        text = "The lake was calm"
        return Sample("", text, self._steerer.tokenizer.encode(text, add_special_tokens=False), steered=False)

    def used_settings(self) -> dict[str, Any]:
        """All that shaped the samples, with each default and each automatic choice as it turned out."""
        from lingprobe.report import spelled
        from lingprobe.steering.classifier import head_for

        options, decoder, attributes = self._options, self._steerer._decoder, self._attributes
        used = {"model": options["pretrained_model"]} | {name: options[name] for name in _ATTRIBUTE_OPTIONS}
        if attributes["discrim"] is not None:
            head = head_for(attributes["discrim"], decoder)
            index = head.class_index(options["class_label"])
            used["class_label"] = next((name for name, own in head.classes.items() if own == index), index)
        if heads := attributes["steer_heads"]:
            used["steer_heads"] = " ".join(own if isinstance(own, str) else "{},{}".format(*own) for own in heads)
        machine = {"device": decoder.device, "dtype": decoder.dtype, "backend": decoder.operations.name}
        machine["decoder"] = self._steerer.decoder
        used |= {name: "; ".join(options[name]) for name in ("topic", "direction") if options[name]}
        used |= asdict(self.settings) | {name: spelled(value) for name, value in machine.items()}
        return {name: value for name, value in used.items() if value is not None} | {"lingprobe": __version__}

    @cached_property
    def _steerer(self) -> Steerer:
        from lingprobe.steering.steerer import Steerer

        options = self._options
        return Steerer(options["pretrained_model"], **self.machine, backend=options["backend"], distributed=True)

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        from lingprobe.steering.classifier import open_head
        from lingprobe.steering.directions import read_directions

        options = self._options
        heads, count, task = options["steer_heads"], options["top_heads"], options["heads_task"]
        if heads and len(heads) == 1 and os.path.exists(heads[0]):
            from lingprobe.probing.probes import best_heads

            heads = best_heads(heads[0], defaults.TOP_HEADS if count is None else count, task)
        elif count is not None or task is not None:
            raise InputError("--top-heads and --heads-task need --steer-heads with the folder of a probe result")
        return {
            "topic": options["topic"],
            "direction": read_directions(options["direction"]),
            "bag_of_words": options["bag_of_words"],
            "avoid": options["avoid"],
            "discrim": open_head(options["discrim"], options["discrim_weights"], options["discrim_meta"]),
            "class_label": options["class_label"],
            "steer_heads": heads,
        }


def _prompts(options: dict[str, Any]) -> list[Any]:
    if (flag := next((name for name in ("prompts", "messages") if options[name] is not None), None)) is None:
        return ["" if options["uncond"] else options["cond_text"]]
    if options["uncond"]:
        raise InputError(f"--uncond and --{flag} cannot go together")
    if flag == "messages":
        return read_prompts(parse_json(read_json_text(options[flag]), options[flag]), chat=True)
    if not (prompts := read_lines(options["prompts"])):
        raise InputError(f"{options['prompts']} holds no prompts")
    return prompts
