"""A progress bar for each stage, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from lingprobe.streams import lenient

# Opens a stage of the work, given its name and size, and yields a function to call with each advance.
Stages = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@contextmanager
def shown_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    columns = TextColumn("{task.description:<22}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(file=lenient(sys.stderr))
    # Left to itself, rich replaces the whole process's streams, and sends what is printed to the bar's.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(stage, total=size)
        yield lambda count: bar.advance(task, count)


@contextmanager
def hidden_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    yield lambda count: None
