"""What `lingprobe steer` and `lingprobe evaluate` share: their options, and the generation that those describe."""

import argparse
import os
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lingprobe import __version__, defaults
from lingprobe.cli.shared_options import add_machine_options
from lingprobe.corpus.text_files import read_lines
from lingprobe.errors import InputError
from lingprobe.files import require_writable_file
from lingprobe.launch import is_follower
from lingprobe.steering.bags import TOPICS, merged, read_bags
from lingprobe.steering.samples import Sample
from lingprobe.steering.settings import WINDOWS, WITH_STRENGTH, Settings

if TYPE_CHECKING:
    from lingprobe.steering.steerer import Steerer

_VERBOSITIES = ("quiet", "regular", "verbose", "very_verbose")
_FILES = ("prompts", "discrim", "discrim_weights", "discrim_meta", "samples")
_FILE_LISTS = ("bag_of_words", "avoid", "held_out")
_ATTRIBUTE_OPTIONS = ("bag_of_words", "avoid", "discrim", "discrim_weights", "discrim_meta", "top_heads", "heads_task")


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
    add("--uncond", action="store_true", help="start from no prompt")
    add("--chat", action="store_true", help="send the prompt as a user's turn, through the model's template")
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
    """Making one refuses whatever can be refused without the model."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._chosen = {option.name: options[option.name] for option in fields(Settings)}
        self._chosen["sample"] |= options["num_samples"] > 1 or options["best_of"] > 1
        self.words = merged(read_bags(options["bag_of_words"]))
        with_bags = bool(self.words or read_bags(options["avoid"]))
        self.settings, self.prompts = Settings.of(self._chosen, with_bags), _prompts(options)
        self.is_steered = with_bags or options["discrim"] is not None
        self.verbosity = 0 if is_follower() else _VERBOSITIES.index(options["verbosity"])
        if options["no_cuda"] and options["device"] not in (None, "cpu"):
            raise InputError(f"--no_cuda contradicts --device {options['device']}")
        self.machine = {"device": "cpu" if options["no_cuda"] else options["device"], "dtype": options["dtype"]}
        listed = [part.strip() for name in _FILE_LISTS for part in (options.get(name) or "").split(";")]
        inputs = [*listed, *map(options.get, _FILES), *(options["steer_heads"] or ())]
        outputs = [Path(options[name]) for name in ("out", "html") if options.get(name) is not None]
        for output in outputs:
            require_writable_file(output, inputs)
        if len(set(map(os.path.realpath, outputs))) < len(outputs):
            raise InputError("--out and --html name the same file")

    def prepare(self) -> None:
        """Load the model, and refuse what only it can show to be wrong."""
        attributes = self._attributes
        self._steerer.check(self.prompts, **attributes, **self._chosen)

    def plain(self, num_samples: int, **callbacks: Any) -> list[Sample]:
        counts: dict[str, Any] = {"num_samples": num_samples, "best_of": 1}
        return self._steerer.generate(self.prompts, **self._chosen | counts, **callbacks)

    def steered(self, **callbacks: Any) -> list[Sample]:
        return self._steerer.generate(self.prompts, **self._attributes, **self._chosen, **callbacks)

    def stand_in(self) -> Sample:
        """A sample in the model's tokens, for which nothing is generated."""
        text = "The lake was calm"
        return Sample("", text, self._steerer.tokenizer.encode(text, add_special_tokens=False), steered=False)

    def used_settings(self) -> dict[str, Any]:
        """All that shaped the samples, with each default and each automatic choice as it turned out."""
        from lingprobe.report.provenance import spelled
        from lingprobe.steering.heads import head_for

        options, decoder, attributes = self._options, self._steerer._decoder, self._attributes
        used = {"model": options["pretrained_model"]} | {name: options[name] for name in _ATTRIBUTE_OPTIONS}
        if attributes["discrim"] is not None:
            head = head_for(attributes["discrim"], decoder)
            index = head.class_index(options["class_label"])
            used["class_label"] = next((name for name, own in head.classes.items() if own == index), index)
        if heads := attributes["steer_heads"]:
            used["steer_heads"] = " ".join(own if isinstance(own, str) else "{},{}".format(*own) for own in heads)
        machine = {"device": decoder.device, "dtype": decoder.dtype, "backend": decoder.operations.name}
        used |= asdict(self.settings) | {name: spelled(value) for name, value in machine.items()}
        return {name: value for name, value in used.items() if value is not None} | {"lingprobe": __version__}

    @cached_property
    def _steerer(self) -> "Steerer":
        from lingprobe.steering.steerer import Steerer

        options = self._options
        return Steerer(options["pretrained_model"], **self.machine, backend=options["backend"], distributed=True)

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        from lingprobe.steering.chosen_heads import best_heads
        from lingprobe.steering.heads import open_head

        options = self._options
        heads, count, task = options["steer_heads"], options["top_heads"], options["heads_task"]
        if heads and len(heads) == 1 and os.path.exists(heads[0]):
            heads = best_heads(heads[0], defaults.TOP_HEADS if count is None else count, task)
        elif count is not None or task is not None:
            raise InputError("--top-heads and --heads-task need --steer-heads with the folder of a probe result")
        return {
            "bag_of_words": options["bag_of_words"],
            "avoid": options["avoid"],
            "discrim": open_head(options["discrim"], options["discrim_weights"], options["discrim_meta"]),
            "class_label": options["class_label"],
            "steer_heads": heads,
        }


def _prompts(options: dict[str, Any]) -> list[str]:
    if options["prompts"] is None:
        return ["" if options["uncond"] else options["cond_text"]]
    if options["uncond"]:
        raise InputError("--uncond and --prompts cannot go together")
    if not (prompts := read_lines(options["prompts"])):
        raise InputError(f"{options['prompts']} holds no prompts")
    return prompts
