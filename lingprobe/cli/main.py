"""The `lingprobe` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NoReturn

from lingprobe import __version__
from lingprobe.cli import probe, steer
from lingprobe.utils.errors import InputError
from lingprobe.utils.terminal import discard_rest, is_follower, is_one_of_several, lenient, printable

_COMMANDS = {
    "probe": (probe.configure_probe, "fit linear probes on every layer and attention head"),
    "apply": (probe.configure_apply, "label new text with saved probes"),
    "direction": (probe.configure_direction, "save a probe's direction, to steer with or for llama.cpp"),
    "steer": (steer.configure_steer, "generate text steered toward a topic or a class (PPLM)"),
    "train-head": (steer.configure_train_head, "train an attribute head, for steering, on labelled texts"),
    "evaluate": (
        steer.configure_evaluate,
        "measure control and fluency of steered samples, beside matching plain ones",
    ),
}
_OUT_OF_GPU_MEMORY = "the GPU ran out of memory; free some, or use a 16-bit --dtype, a smaller model or --device cpu"
_OUT_OF_HOST_MEMORY = "the machine ran out of memory; free some, or use a 16-bit --dtype, a smaller model or less text"


def main(arguments: Sequence[str] | None = None) -> int:
    with redirect_stderr(lenient(sys.stderr)), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _say("warning", message)
        try:
            _run(vars(command_parser().parse_args(arguments)))
        except InputError as error:
            _say("error", error)
            return 2
        except BrokenPipeError:
            discard_rest(sys.stdout)
            return 1
        except (RuntimeError, MemoryError) as error:
            import torch

            if not isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise
            _say("error", _OUT_OF_HOST_MEMORY if isinstance(error, MemoryError) else _OUT_OF_GPU_MEMORY)
            return 1
    return 0


def command_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lingprobe", description="Probe and steer language models.")
    parser.add_argument("--version", action="version", version=f"lingprobe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (configure, summary) in _COMMANDS.items():
        configure(commands.add_parser(name, help=summary, description=summary))
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _say(kind: str, message: object) -> None:
    print(f"lingprobe: {kind}: {printable(str(message))}", file=sys.stderr)


def _run(options: dict[str, Any]) -> None:
    run = options.pop("run")
    # With no file to write, the work may as well end when its reader does.
    writes_files = run is probe.run_probe or options.get("out") or options.get("html")
    with redirect_stdout(lenient(sys.stdout) if writes_files or sys.stdout is None else sys.stdout):
        if is_one_of_several() and run in (probe.run_probe, steer.run_steer, steer.run_evaluate):
            _run_as_a_rank(run, options)
        else:
            run(**options)
        sys.stdout.flush()


def _run_as_a_rank(run: Callable[..., None], options: dict[str, Any]) -> None:
    from lingprobe.utils.distributed import process_group

    process_group(distributed=True)  # first, so that no rank waits for one that has given up
    if not is_follower():
        return run(**options)
    with redirect_stdout(io.StringIO()):
        return run(**options | dict.fromkeys(options.keys() & {"out", "html"}))
