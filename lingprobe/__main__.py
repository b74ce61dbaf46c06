"""The process that `lingprobe` and `python -m lingprobe` start."""

import io
import sys

from lingprobe.cli.interruption import exit_status


def run() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack a sample's characters
    return exit_status(_command)


def _command() -> int:
    from lingprobe.cli.main import main  # only now, so that Ctrl-C is handled during the import too

    return main()


if __name__ == "__main__":
    raise SystemExit(run())
