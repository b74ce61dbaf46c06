"""`lingprobe apply`"""

import argparse
from pathlib import Path
from typing import Any

from lingprobe.cli.probe import add_source_options
from lingprobe.cli.shared_options import add_device_options
from lingprobe.files import require_writable_file
from lingprobe.printable import printable

SUMMARY = "label new text with saved probes"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("probes", metavar="PROBES", help="a folder that `lingprobe probe` wrote, or its probes.safetensors")
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", action="append", help="the text itself; may be repeated")
    source("--data", metavar="FILE", help="plain text (.txt) or CoNLL-U; for label probes, a text on each line")
    add("--layer", type=int, metavar="K", help="default: each task's best on held-out training rows")
    add("--head", type=int, metavar="H", help="a head of that layer (default: the whole layer)")
    add("--model", metavar="M", help="default: the hub name or folder that the probes were fitted on")
    add_source_options(parser)
    add("--out", type=Path, metavar="FILE", help="write CSV (default: print a table)")
    add_device_options(parser)


def run(probes: str, out: Path | None, **options: Any) -> None:
    if out is not None:
        require_writable_file(out, [probes, options["data"], options["model"], options["ckpt"]])
    from lingprobe.probing.probes import Probes
    from lingprobe.report.predictions import save_predictions, show_predictions

    table = Probes.load(probes).apply(**options)
    if out is None:
        show_predictions(table)
    else:
        save_predictions(table, out)
        print(f"Wrote {len(table):,} rows to {printable(str(out))}")
