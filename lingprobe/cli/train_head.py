"""`lingprobe train-head`"""

import argparse
from typing import Any

from lingprobe import defaults
from lingprobe.cli.shared_options import add_machine_options, penalty
from lingprobe.printable import printable

SUMMARY = "train an attribute head, for steering, on labelled texts"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--model", "-M", default=defaults.STEERED_MODEL, metavar="M", help="the model to steer (default: %(default)s)")
    add("--data", required=True, metavar="FILE", help="label<TAB>text lines, or the same two columns as CSV")
    add("--test", metavar="FILE", help="texts to measure the accuracy on (default: a fifth of --data)")
    add("--out", required=True, metavar="FILE", help="the head, as safetensors")
    add("--classes", type=lambda names: names.split(","), metavar="A,B", help="their order (default: alphabetical)")
    add("--default_class", "--default-class", metavar="CLASS", help="to steer toward when no class is given")
    add("--l2", type=penalty, default="auto", metavar="X", help="a penalty, or auto to choose it (default)")
    add_machine_options(parser)
    add("--seed", type=int, default=0, help="for the splits (default: 0)")


def run(**options: Any) -> None:
    from lingprobe.steering.head_training import train_head

    head = train_head(progress=True, **options)
    print(f"Classes: {printable(', '.join(head.classes))}")
    print(f"Held-out accuracy: {head.accuracy:.4f}")
    print(f"Wrote {printable(options['out'])}")
