"""A progress bar for each stage, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextmanager
def shown_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    columns = TextColumn("{task.description:<22}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(stage, total=size)
        yield lambda count: bar.advance(task, count)


@contextmanager
def hidden_progress(stage: str, size: int) -> Iterator[Callable[[int], None]]:
    yield lambda count: None
