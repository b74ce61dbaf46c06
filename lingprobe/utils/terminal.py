"""What a process shows: progress bars and users' text, from one rank only, on streams whose reader may have gone."""

import io
import os
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TextIO, cast

# Opens a stage of the work, given its name and size, and yields a function to call with each advance.
Stages = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@contextmanager
def shown_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    """A bar for one stage of the work, on standard error."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description:<22}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(file=lenient(sys.stderr))
    # Left to itself, rich replaces the whole process's streams, and sends what is printed to the bar's.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(stage, total=size)
        yield lambda count: bar.advance(task, count)


@contextmanager
def hidden_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    yield lambda count: None


def printable(text: str, keep: str = "") -> str:
    """Control characters are spelled out, so that none can start an escape sequence; all but those in `keep`."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs") and character not in keep
        else character
        for character in text
    )


def lenient(stream: TextIO | None) -> TextIO:
    """The stream, except that it discards what it is given once its reader has gone. None is a closed one."""
    return cast(TextIO, _Lenient(stream or io.StringIO()))


def discard_rest(stream: TextIO) -> None:
    """Or Python would meet the broken pipe again when it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Lenient:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except BrokenPipeError:
            with suppress(io.UnsupportedOperation):  # a stream with no file behind it
                discard_rest(self._stream)


def is_one_of_several() -> bool:
    return all(name in os.environ for name in ("RANK", "MASTER_ADDR")) and os.environ.get("WORLD_SIZE", "1") != "1"


def is_follower() -> bool:
    """One of the ranks that work, but neither print nor write."""
    return is_one_of_several() and os.environ["RANK"] != "0"
