"""`lingprobe probe`"""

import argparse
import itertools
import re
from pathlib import Path
from typing import Any

from lingprobe import defaults
from lingprobe.cli.machine_options import add_machine_options
from lingprobe.printable import printable

SUMMARY = "fit linear probes on every layer and attention head"
_DEFAULT_FOLDER = "lingprobe-results"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--model", default=defaults.MODEL, metavar="M", help="a hub name or a folder (default: %(default)s)")
    add("--data", metavar="FILE", help="CoNLL-U training text (default: a built-in, model-labelled sample)")
    add("--test", metavar="FILE", help="CoNLL-U test text (default: a quarter of --data)")
    add("--tasks", default=",".join(defaults.TASKS), metavar="A,B", help="default: %(default)s")
    add("--layers", nargs="+", type=_layers, metavar="K", help="such as 4,8 or 1-6 (default: all); 0 is always added")
    add("--heads", action=argparse.BooleanOptionalAction, default=True, help="probe each head too (default: yes)")
    add("--l2", type=_penalty, default="auto", metavar="X", help="a penalty, or auto to choose per cell (default)")
    add("--pool", default=defaults.POOL, metavar="P", help="a word's tokens: last (default), first, mean or every")
    add(
        "--ambig-min",
        type=float,
        default=defaults.AMBIG_MIN,
        metavar="SHARE",
        help="the share of a second tag that makes a word ambiguous (default: %(default)s)",
    )
    add("--out", metavar="DIR", help=f"for results.csv and the heatmaps (default: a new {_DEFAULT_FOLDER} folder)")
    add_machine_options(parser)
    add("--seed", type=int, default=0, help="for the splits (default: 0)")


def run(layers: list[list[int] | None] | None, out: str | None, **options: Any) -> None:
    from lingprobe.api import probe

    chosen = None if layers is None or None in layers else [layer for part in layers for layer in part or ()]
    folder = out or _unused_folder()
    probe(layers=chosen, out=folder, progress=True, **options).show()
    print(f"\nWrote results.csv and a heatmap for each task to {printable(str(folder))}")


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


def _penalty(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # "auto", or something that the solver's settings will refuse


def _unused_folder() -> Path:
    """So that a second run never overwrites the first."""
    names = itertools.chain([_DEFAULT_FOLDER], (f"{_DEFAULT_FOLDER}-{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())
