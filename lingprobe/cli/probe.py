"""The commands for probing: `lingprobe probe`, `lingprobe apply` and `lingprobe direction`."""

import argparse
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lingprobe import defaults
from lingprobe.cli import ROLE_HELP, NamedSets, add_column_options, add_device_options, add_machine_options, penalty
from lingprobe.probing.registry import TASKS
from lingprobe.utils.files import new_folder, require_writable, require_writable_file
from lingprobe.utils.terminal import is_follower, printable

if TYPE_CHECKING:
    from lingprobe.report.report import Report

_DEFAULT_FOLDER = "lingprobe-results"
_PROBES = "a folder that `lingprobe probe` wrote, or its probes.safetensors"


def configure_probe(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_probe)
    _add_inputs(parser.add_argument_group("model and text"))
    add_column_options(parser.add_argument_group("columns of a table"), defaults.ROLE, several=True)
    _add_probes(parser.add_argument_group("probes"))
    _add_checks(parser.add_argument_group("controls and causal checks"))
    _add_resources(parser.add_argument_group("large jobs"))
    add = parser.add_argument
    add(
        "--out",
        metavar="DIR",
        help=f"for the report, its table and the probes (default: a new {_DEFAULT_FOLDER} folder)",
    )
    add("--full", action="store_true", help="print every layer and head (default: the best of each)")
    add_machine_options(parser)
    add("--seed", type=int, default=0, help="for splits, resamples and random controls (default: 0)")


def add_source_options(group: Any) -> None:
    add = group.add_argument
    add("--ckpt", metavar="FILE", help="a slot-stack model's checkpoint (default: random weights)")
    add("--spacy-model", default=defaults.SPACY_MODEL, metavar="NAME", help="annotates text (default: %(default)s)")


def _add_inputs(group: Any) -> None:
    add = group.add_argument
    add("--model", default=defaults.MODEL, metavar="M", help="hub name, folder or FILE.py (default: %(default)s)")
    sets = {"nargs": "+", "action": NamedSets, "metavar": "FILE"}
    add(
        "--data",
        help="CoNLL-U, plain text (.txt), CoNLL-2003, or tables (.csv, .tsv, .jsonl, .parquet), such as the built-in "
        f"{', '.join(defaults.SETS)} (default: a built-in, model-labelled sample, or a slot-stack model's own shards)",
        **sets,
    )
    add("--test", help="test text (default: a quarter of --data)", **sets)
    add("--transfer", help="other tables to score the probes on; NAME=FILE names one", **sets)
    add(
        "--seqs",
        type=int,
        metavar="N",
        help=f"sequences from a slot-stack model's shards (default: {defaults.SEQUENCES})",
    )
    add_source_options(group)
    add("--signature", metavar="TEXT", help="from a report's page: refuse any other weights than it was made with")


def _add_probes(group: Any) -> None:
    add = group.add_argument
    usual, others = ",".join(defaults.TASKS), ", ".join(name for name in TASKS if name not in defaults.TASKS)
    add("--tasks", metavar="A,B", help=f"default: {usual}, or {defaults.TEXT_TASK} for tables; also {others}")
    add("--struct", action="store_true", help="add the structure task: distance and depth probes")
    add(
        "--layers",
        nargs="+",
        type=_layers,
        metavar="K",
        help="such as 4,8 or 1-6 (default: all), and always any layer 0",
    )
    add("--site", default=defaults.SITE, metavar="S", help="what a layer is: residual (default), attention or mlp")
    add("--heads", action=argparse.BooleanOptionalAction, default=True, help="probe each head too (default: yes)")
    add("--l2", type=penalty, default="auto", metavar="X", help="a penalty, or auto to choose per cell (default)")
    add(
        "--epochs",
        type=int,
        default=defaults.MAX_ITER,
        metavar="N",
        help="most iterations of a fit (default: %(default)s)",
    )
    add("--pool", metavar="P", help="last (default for words), first, mean (for texts), or every token (for FILE.py)")
    add(
        "--ambig-min",
        type=float,
        default=defaults.AMBIG_MIN,
        metavar="SHARE",
        help="the share of a second tag that makes a word ambiguous (default: %(default)s)",
    )
    add("--valence", nargs=2, metavar=("POSITIVE", "NEGATIVE"), help="add the valence task, with these word lists")


def _add_checks(group: Any) -> None:
    add = group.add_argument
    controls = ",".join(defaults.CONTROLS)
    add("--controls", nargs="?", const=True, default=False, metavar="A,B", help=f"default with no list: {controls}")
    add("--ablate", action="append", metavar="K,H", help="remove a head (repeat for several together), or all in turn")
    add("--ablate-mode", default="zero", metavar="MODE", help="what takes its place: zero (default) or its mean")
    add("--patch", action="append", metavar="K,H", help="swap in a head's output from a word with another tag")
    add("--resamples", type=int, default=defaults.RESAMPLES, metavar="N", help="for intervals (default: %(default)s)")


def _add_resources(group: Any) -> None:
    add = group.add_argument
    add(
        "--memory",
        metavar="SIZE",
        help="for all that grows with the text, such as 3GB; the rest goes to disk (default: 60%% of what is free)",
    )
    add("--cache", metavar="DIR", help="keep the activations there, for later runs and to resume a killed one")
    add(
        "--device-map",
        "--device_map",
        metavar="MAP",
        help="spread the model over the GPUs: auto, balanced or sequential",
    )


def run_probe(layers: list[list[int] | None] | None, out: str | None, full: bool, **options: Any) -> None:
    from lingprobe.activations.budget import keep_few_shapes
    from lingprobe.api import probe

    chosen = None if layers is None or None in layers else [layer for part in layers for layer in part or ()]
    if not out:
        require_writable(Path())
    if options["memory"] is not None:
        keep_few_shapes()
    report = probe(layers=chosen, out=out or None, progress=True, distributed=True, **options)
    if is_follower():
        return
    folder = out or _save_in_a_new_folder(report)
    print(f"Wrote report.html, results.csv, the probes and heatmaps to {printable(str(folder))}")
    report.show(full=full)


def _layers(text: str) -> list[int] | None:
    if text == "all":
        return None
    layers: list[int] = []
    for part in text.strip(", ").split(","):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(f"{part!r} is not a layer such as 6, a range such as 1-6, or all")
        layers += span
    return layers


def _save_in_a_new_folder(report: "Report") -> Path:
    """So that a second run never overwrites the first."""
    names = itertools.chain([_DEFAULT_FOLDER], (f"{_DEFAULT_FOLDER}-{number}" for number in itertools.count(2)))
    with new_folder(map(Path, names)) as folder:
        report.save(folder)
    return folder


def configure_apply(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_apply)
    add = parser.add_argument
    add("probes", metavar="PROBES", help=_PROBES)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", action="append", help="the text itself; may be repeated")
    source("--data", metavar="FILE", help="a table, CoNLL-U or plain text (.txt); for label probes, a text a line")
    add("--text-column", metavar="NAME", help="of a table (default: the one that was probed, or a usual name)")
    add("--role", metavar="R", help=f"{ROLE_HELP} (default: as they were probed)")
    add("--layer", type=int, metavar="K", help="default: each task's best on held-out training rows")
    add("--head", type=int, metavar="H", help="a head of that layer (default: the whole layer)")
    add("--model", metavar="M", help="default: the hub name or folder that the probes were fitted on")
    add_source_options(parser)
    add("--out", type=Path, metavar="FILE", help="write CSV (default: print a table)")
    add_device_options(parser)


def run_apply(probes: str, out: Path | None, **options: Any) -> None:
    if out is not None:
        require_writable_file(out, [probes, options["data"], options["model"], options["ckpt"]])
    from lingprobe.probing.probes import Probes
    from lingprobe.report.terminal import save_predictions, show_predictions

    table = Probes.load(probes).apply(**options)
    if out is None:
        show_predictions(table)
    else:
        save_predictions(table, out)
        print(f"Wrote {len(table):,} rows to {printable(str(out))}")


def configure_direction(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_direction)
    add = parser.add_argument
    add("probes", metavar="PROBES", help=_PROBES)
    add("--out", type=Path, required=True, metavar="FILE", help=".safetensors, or .gguf for llama.cpp")
    add("--layer", type=int, metavar="K", help="default: the best on held-out training rows")
    add("--heads", type=int, metavar="K", help="a direction over that many best heads, in place of a layer")
    add("--task", metavar="TASK", help="default: the only one with two classes or a target")
    add("--method", default="mean-difference", metavar="M", help="mean-difference (default), logistic or ridge")


def run_direction(probes: str, out: Path, **options: Any) -> None:
    require_writable_file(out, [probes])
    from lingprobe.probing.probes import Probes

    direction = Probes.load(probes).direction(**options)
    direction.save(out)
    print(printable(f"Wrote the {repr(direction).strip('<>').replace('Direction', 'direction', 1)} to {out}"))
