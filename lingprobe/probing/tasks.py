"""Each task's rows and labels. A task is defined from the training rows alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.errors import InputError, require_choice
from lingprobe.models.encoding import RowSource

_DEEPEST = 15
_IDENTITY_TYPES = 60
_AMBIGUOUS_COUNT = 8
_FEWEST_TRAINING_ROWS = 10

# A row's label: a string for a class, a number for a regression target, or None to leave the row out.
Labeller = Callable[[RowSource], str | float | None]


@dataclass(frozen=True)
class TaskOptions:
    ambig_min: float

    def __post_init__(self) -> None:
        if not 0 < self.ambig_min <= 0.5:
            raise InputError(f"ambig_min is a second tag's share: above 0 and at most 0.5, not {self.ambig_min}")


@dataclass(frozen=True)
class Examples:
    rows: Tensor
    targets: Tensor  # [rows] class numbers, -1 for a class unseen in training; or [rows, 1] values
    sources: list[RowSource]


@dataclass(frozen=True)
class Task:
    name: str
    classes: int  # 0 for a regression
    train: Examples
    test: Examples


class UnfitTask(Exception):
    """The corpus cannot support the task. The message says why."""


def _pos(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    return lambda source: source.word.upos


def _ambiguous_pos(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    tags: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for source in train:
        if source.word.upos is not None:
            tags[source.type][source.word.upos] += 1
    ambiguous = {
        word_type
        for word_type, counts in tags.items()
        if len(counts) > 1
        and counts.total() >= _AMBIGUOUS_COUNT
        and counts.most_common(2)[1][1] / counts.total() >= options.ambig_min
    }
    return lambda source: source.word.upos if source.type in ambiguous else None


def _depth(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    return lambda source: None if source.word.depth is None else min(source.word.depth, _DEEPEST)


def _identity(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    frequent = dict(Counter(source.type for source in train).most_common(_IDENTITY_TYPES))
    return lambda source: source.type if source.type in frequent else None


TASKS = {"pos": _pos, "pos-ambiguous": _ambiguous_pos, "depth": _depth, "identity": _identity}


def task_names(tasks: str | Sequence[str]) -> list[str]:
    names = [name.strip() for name in tasks.split(",") if name.strip()] if isinstance(tasks, str) else list(tasks)
    if not names:
        raise InputError(f"no task given; choose from {', '.join(TASKS)}")
    for name in names:
        require_choice("task", name, TASKS)
    return list(dict.fromkeys(names))


def build_task(name: str, sources: Sequence[RowSource], training_rows: int, options: TaskOptions) -> Task:
    """The first `training_rows` of `sources` train, and the rest test."""
    labeller = TASKS[name](sources[:training_rows], options)
    labels = {row: label for row, source in enumerate(sources) if (label := labeller(source)) is not None}
    train, test = [row for row in labels if row < training_rows], [row for row in labels if row >= training_rows]
    if len(train) < _FEWEST_TRAINING_ROWS or not test:
        raise UnfitTask(f"too few labelled rows: {len(train)} to train on and {len(test)} to test on")
    if sources[train[0]].sentence == sources[train[-1]].sentence:
        raise UnfitTask("all its training rows come from one sentence")
    seen = sorted({labels[row] for row in train})
    if len(seen) < 2:
        raise UnfitTask(f"its training rows have only one class or value, {seen[0]!r}")
    numbers = {label: number for number, label in enumerate(seen) if isinstance(label, str)}

    def examples(rows: list[int]) -> Examples:
        if numbers:
            targets = torch.tensor([numbers.get(str(labels[row]), -1) for row in rows])
        else:
            targets = torch.tensor([labels[row] for row in rows], dtype=torch.float64)[:, None]
        return Examples(torch.tensor(rows), targets, [sources[row] for row in rows])

    return Task(name, len(numbers), examples(train), examples(test))
