"""The `Task` protocol, and `TASKS`, the registry of everything that can be probed for.

`--help` reads the registry, so torch is imported only once a task is built.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lingprobe.data.text_files import read_entries, tidy
from lingprobe.defaults import TEXT_TASK
from lingprobe.utils.errors import InputError, require_choice

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from lingprobe.linear.grid import SolverSettings
    from lingprobe.models.tokenization import RowSource
    from lingprobe.probing.statistics import Bootstrap

_FEATURE_TASK = re.compile(r"feat:[A-Za-z0-9]+(\[[a-z0-9]+\])?")

_MAX_DEPTH = 15
_IDENTITY_TYPES = 60
_AMBIGUOUS_COUNT = 8
_POLES = ("positive", "negative")
_LEXICON_COMMENT = "[#;]"

Rows = Sequence["RowSource"]
# For each metric, the main one first: [1 + resamples, cells], as in statistics.py.
Draws = dict[str, "Tensor"]
# A row's label: a string for a class, a number for a regression target, or None to leave the row out.
Labeller = Callable[["RowSource"], str | float | None]


class Task(Protocol):
    """Some rows of a text, their labels, and how a probe of them is fitted and scored.

    `RowTask` gives each row a class or a number, and `TreeTask` gives each sentence its tree.
    """

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """One sentence, for the report."""

    @property
    def classes(self) -> list[str]:
        """Empty unless the labels are classes."""

    @property
    def sizes(self) -> tuple[int, int]:
        """How many rows train, and how many test."""

    @property
    def test_rows(self) -> Tensor:
        """The rows of the test text that are scored, [rows]."""

    def fit(self, values: Tensor, settings: SolverSettings) -> Any:
        """Each cell's probe, as a `ProbeGrid` or `TreeProbes`, from the training text's [rows, cells, width]."""

    def evaluate(self, probes: Any, values: Tensor, bootstrap: Bootstrap, backend: str = "auto") -> Draws:
        """The probes' metrics, from the test text's [rows, cells, width]."""

    def baselines(self, bootstrap: Bootstrap) -> dict[str, Draws]:
        """By name, the metrics of answers that use no activations."""

    def chance(self, bootstrap: Bootstrap) -> Tensor:
        """The main metric's draws for the answer that p-values are measured against."""

    def ceiling(self, kinds: Tensor, bootstrap: Bootstrap) -> Draws:
        """The best main metric, if rows that share a number in `kinds`, [test text's rows], get one answer."""

    def control_task(self, random: Generator) -> Task | None:
        """The same rows with labels that can only be memorised, where that means something."""


class UnfitTask(Exception):
    """The corpus cannot support the task. The message says why."""


@dataclass(frozen=True)
class TaskOptions:
    ambig_min: float
    valence: Sequence[str | Path] | None = None  # files of positive and of negative words; None for the built-in ones

    def __post_init__(self) -> None:
        if not 0 < self.ambig_min <= 0.5:
            raise InputError(f"ambig_min is a second tag's share: above 0 and at most 0.5, not {self.ambig_min}")
        if self.valence is not None:
            _poles(self.valence)


@dataclass(frozen=True)
class Labels:
    """Builds the task of predicting a class or a number for each row.

    `labeller` takes the training rows, so that no test row can shape the labels, and returns a `Labeller`.
    """

    description: str
    labeller: Callable[[Rows, TaskOptions], Labeller]
    has_control_task: bool = True

    def __call__(self, name: str, train: Rows, test: Rows, options: TaskOptions, seed: int) -> Task:
        from lingprobe.probing.tasks import build_row_task

        return build_row_task(name, self, train, test, options)


def _structure(name: str, train: Rows, test: Rows, options: TaskOptions, seed: int) -> Task:
    from lingprobe.probing.structure import build_tree_task

    return build_tree_task(train, test, seed)


def _ambiguous_pos(train: Rows, options: TaskOptions) -> Labeller:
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


def _depth(train: Rows, options: TaskOptions) -> Labeller:
    return lambda source: None if source.word.depth is None else min(source.word.depth, _MAX_DEPTH)


def _identity(train: Rows, options: TaskOptions) -> Labeller:
    frequent = dict(Counter(source.type for source in train).most_common(_IDENTITY_TYPES))
    return lambda source: source.type if source.type in frequent else None


def _valence(train: Rows, options: TaskOptions) -> Labeller:
    poles = _poles(options.valence or [Path(__file__).with_name("valence") / f"{pole}.txt" for pole in _POLES])
    return lambda source: poles.get(tidy(source.word.form).casefold())


def _poles(files: Sequence[str | Path]) -> dict[str, str]:
    if isinstance(files, str | Path) or len(files) != len(_POLES):
        raise InputError("valence takes two files: one of positive words, then one of negative words")
    poles: dict[str, str] = {}
    for pole, path in zip(_POLES, files, strict=True):
        if not (words := [entry.text.casefold() for entry in read_entries(path, _LEXICON_COMMENT)]):
            raise InputError(f"{path} holds no words")
        for word in words:
            if poles.setdefault(word, pole) != pole:
                raise InputError(f"{word!r} is in both {files[0]} and {files[1]}; remove it from one")
    return poles


def _column(name: str) -> Callable[[Rows, TaskOptions], Labeller]:
    return lambda train, options: lambda source: getattr(source.word, name)


def _feature(name: str, train: Rows, test: Rows, options: TaskOptions, seed: int) -> Task:
    feature = name.removeprefix("feat:")
    pattern = re.compile(rf"(?:^|\|){re.escape(feature)}=([^|]+)")

    def value_of(source: RowSource) -> str | None:
        return found[1] if (found := pattern.search(source.word.feats or "")) else None

    labels = Labels(f"The feature {feature} of the words that have it.", lambda train, options: value_of)
    return labels(name, train, test, options, seed)


# Each entry is called as `build_task` is.
TASKS: dict[str, Callable[[str, Rows, Rows, TaskOptions, int], Task]] = {
    "pos": Labels("Each word's part of speech.", _column("upos")),
    "pos-ambiguous": Labels(
        "The part of speech of words that have several, which takes their context.", _ambiguous_pos
    ),
    "depth": Labels("How many edges lie between a word and its sentence's root.", _depth),
    "identity": Labels(
        "Which of the commonest words this is: how much of the word itself is kept.",
        _identity,
        has_control_task=False,  # it is one already
    ),
    "valence": Labels("Whether a listed word is positive or negative.", _valence),
    "deprel": Labels("Each word's relation to its head.", _column("deprel")),
    "xpos": Labels("Each word's language-specific tag.", _column("xpos")),
    "structure": _structure,
    "feat:NAME": _feature,
}


def build_task(name: str, train: Rows, test: Rows, options: TaskOptions, seed: int = 0) -> Task:
    """The task of that name on these training and test rows. Raises `UnfitTask` if they cannot support it."""
    return TASKS[_entry(name)](name, train, test, options, seed)


def require_tasks(names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"no task given; choose from {', '.join(TASKS)}")
    for name in names:
        require_choice("task", TEXT_TASK if is_column_task(name) else _entry(name), [*TASKS, TEXT_TASK])


def is_column_task(name: str) -> bool:
    """One of a user's table, which columns.py builds."""
    return name == TEXT_TASK or str(name).startswith(("label:", "label@", "target:"))


def _entry(name: str) -> str:
    return "feat:NAME" if _FEATURE_TASK.fullmatch(str(name)) else name
