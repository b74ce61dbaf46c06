"""The process that `lingprobe` and `python -m lingprobe` start. Ctrl-C ends it tidily, wherever it strikes."""

import _thread
import atexit
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_INTERRUPTED = 130
_SECONDS_BETWEEN_TRIES = 0.25
_PARTIAL_COLLECTIONS_PER_FULL_ONE = 1000


def run() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may lack a sample's characters
    # Importing torch and transformers makes a million lasting objects. Full collections would spend a second on them.
    gc.set_threshold(*gc.get_threshold()[:2], _PARTIAL_COLLECTIONS_PER_FULL_ONE)
    status = None
    atexit.register(lambda: _skip_teardown() if status == 0 and _is_the_program() else None)  # first in, so last to run
    status = exit_status(_command)
    return status


def _is_the_program() -> bool:
    """Not where another program calls `run`, and has an exit status of its own."""
    return Path(sys.orig_argv[-len(sys.argv) :][0]).stem == "lingprobe"


def _skip_teardown() -> None:
    """Every file is written and closed, and freeing those objects one by one would take another second."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def _command() -> int:
    from lingprobe.cli.main import main  # only now, so that Ctrl-C is handled during the import too

    return main()


def exit_status(work: Callable[[], int]) -> int:
    """For a whole process, whose handlers it takes over.

    A library that is being imported, or a compiler's callback, may swallow KeyboardInterrupt, print it, or turn
    it into another error. So it is raised until the work has ended, and whatever comes of it is not shown.
    """
    pressed = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        if not pressed:
            pressed = True
            sys.excepthook, sys.unraisablehook = (lambda *_: None), (lambda _: None)
            threading.Thread(target=_insist, daemon=True).start()
        if not _is_cleaning_up():
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a shell's background job
        signal.signal(signal.SIGINT, interrupt)
    try:
        try:
            return work()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except BaseException:
        if pressed:
            return _INTERRUPTED
        raise


def _insist() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_TRIES)
        _thread.interrupt_main()


def _is_cleaning_up() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


if __name__ == "__main__":
    raise SystemExit(run())
