"""The `lingprobe` command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn

from lingprobe import __version__
from lingprobe.cli import apply, evaluate, probe, steer, train_head
from lingprobe.errors import InputError
from lingprobe.launch import is_follower, is_one_of_several
from lingprobe.printable import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def command_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lingprobe", description="Probe and steer language models.")
    parser.add_argument("--version", action="version", version=f"lingprobe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {
        "probe": probe,
        "apply": apply,
        "steer": steer,
        "train-head": train_head,
        "evaluate": evaluate,
    }.items():
        command.configure(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(command_parser().parse_args(arguments))
        run = options.pop("run")
        if is_one_of_several() and run in (probe.run, steer.run, evaluate.run):
            _run_as_a_rank(run, options)
        else:
            run(**options)
    except InputError as error:
        print(f"lingprobe: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _run_as_a_rank(run: Callable[..., None], options: dict[str, Any]) -> None:
    from lingprobe.team import team_for

    team = team_for(distributed=True)  # first, so that no rank waits for one that has given up
    if not (options.get("no_cuda") or options.get("device_map")):
        options["device"] = team.own_device(options["device"])
    if not is_follower():
        return run(**options)
    with redirect_stdout(io.StringIO()):
        return run(**options | dict.fromkeys(options.keys() & {"out", "html"}))
