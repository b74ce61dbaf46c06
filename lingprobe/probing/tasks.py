"""Tasks that give each row a class or a number. A task's labels are defined from the training rows alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lingprobe.data.labelled import listed
from lingprobe.linear.grid import Features, ProbeGrid, SolverSettings
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.statistics import Bootstrap
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.files import read_entries, tidy
from lingprobe_kernels import HOST

_MIN_TRAINING_ROWS = 10

_MAX_DEPTH = 15
_IDENTITY_TYPES = 60
_AMBIGUOUS_COUNT = 8
_POLES = ("positive", "negative")
_LEXICON_COMMENT = "[#;]"
_FEATURE_TASK = re.compile(r"feat:[A-Za-z0-9]+(\[[a-z0-9]+\])?")

# A row's label: a string for a class, a number for a regression target, or None to leave the row out.
Labeller = Callable[[RowSource], str | float | None]


def build_task(name: str, train: Sequence[RowSource], test: Sequence[RowSource], options: TaskOptions) -> Task:
    label_of = labeller(name, train, options)
    train_labels, test_labels = (
        {row: label for row, source in enumerate(part) if (label := label_of(source)) is not None}
        for part in (train, test)
    )
    require_enough_rows(len(train_labels), len(test_labels), len({train[row].text_number for row in train_labels}))
    seen = sorted(set(train_labels.values()))
    if len(seen) < 2:
        raise UnfitTask(f"its training rows have only one class or value, {seen[0]!r}")
    classes = [label for label in seen if isinstance(label, str)]
    unseen = sorted(set(test_labels.values()) - set(seen))
    if classes and len(unseen) == len(set(test_labels.values())):
        raise UnfitTask(f"no test label occurs in training, which has {listed(classes)}; the test has {listed(unseen)}")
    numbers = {label: number for number, label in enumerate(unseen + seen, start=-len(unseen))}

    def examples(part: Sequence[RowSource], labels: dict[int, str | float]) -> Examples:
        if classes:
            targets = torch.tensor([numbers[label] for label in labels.values()], device=HOST)
        else:
            targets = torch.tensor(list(labels.values()), dtype=torch.float64, device=HOST)[:, None]
        rows = torch.tensor(list(labels), device=HOST)
        return Examples(rows, text_numbers(part)[rows], targets, [part[row] for row in labels])

    return Task(name, classes, examples(train, train_labels), examples(test, test_labels))


@dataclass(frozen=True)
class Task:
    name: str
    classes: list[str]  # none for a regression
    train: Examples
    test: Examples

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.train.rows), len(self.test.rows)

    def fit(self, values: Tensor, settings: SolverSettings, penalties: Tensor | None = None) -> ProbeGrid:
        """`values` holds the training text's activations, [rows, cells, width]."""
        features = self.train.features(values)
        targets, sentences = self.train.targets.to(values.device), self.train.sentences  # splits are made on the host
        if self.classes:
            return fit_softmax(features, targets, len(self.classes), sentences, settings, penalties)
        return fit_ridge(features, targets, sentences, settings, penalties)

    def evaluate(
        self, probes: ProbeGrid, values: Tensor, bootstrap: Bootstrap, backend: str = "auto"
    ) -> dict[str, Tensor]:
        """`values` holds the test text's activations."""
        return self.measure(self.predict(probes, values, backend).cpu(), bootstrap)

    def predict(self, probes: ProbeGrid, values: Tensor, backend: str = "auto") -> Tensor:
        """What `measure` takes, on the device. `values` holds the test text's activations."""
        return (probes.top_classes if self.classes else probes.outputs)(self.test.features(values), backend)

    def measure(self, predicted: Tensor, bootstrap: Bootstrap) -> dict[str, Tensor]:
        """The draws of each metric, the main one first, for predictions [rows, cells] or [rows, cells, 1]."""
        truth, sentences = self.test.targets, self.test.sentences
        if not self.classes:
            arguments = predicted[..., 0], truth, sentences
            return {"r2": bootstrap.r2(*arguments), "spearman": bootstrap.spearman(*arguments)}
        right = (predicted == truth[:, None]).contiguous()
        return {
            "accuracy": bootstrap.mean(right, sentences),
            "balanced_accuracy": bootstrap.balanced_mean(right, sentences, truth),
        }

    def chance(self, bootstrap: Bootstrap) -> Tensor:
        """The main metric's draws for the best constant answer, which is never below the majority baseline.

        Against the training majority, guessing would win whenever another class is commoner in the test rows.
        """
        truth = self.test.targets
        constant = truth.mode().values if self.classes else truth.mean(0)
        return next(iter(self.measure(constant.expand_as(truth)[:, None], bootstrap).values()))


class UnfitTask(Exception):
    """The corpus cannot support the task. The message says why."""


@dataclass(frozen=True)
class Examples:
    """Rows and sentences count from the start of their own text, the training or the test one."""

    rows: Tensor
    sentences: Tensor  # copies of a sentence share its number
    targets: Tensor  # [rows] class numbers, negative for classes unseen in training; or [rows, 1] values
    sources: list[RowSource]

    def take(self, chosen: Tensor) -> Examples:
        sources = [self.sources[index] for index in chosen.tolist()]
        return Examples(self.rows[chosen], self.sentences[chosen], self.targets[chosen], sources)

    def features(self, values: Tensor) -> Features:
        return Features(values, self.rows.to(values.device))


def require_enough_rows(train: int, test: int, training_sentences: int) -> None:
    if train < _MIN_TRAINING_ROWS or not test:
        raise UnfitTask(f"too few labelled rows: {train} to train on and {test} to test on")
    if training_sentences < 2:
        raise UnfitTask("all its training rows come from one sentence, or from copies of it")


@dataclass(frozen=True)
class TaskOptions:
    ambig_min: float
    valence: Sequence[str | Path] | None = None  # files of positive and of negative words; None for the built-in ones

    def __post_init__(self) -> None:
        if not 0 < self.ambig_min <= 0.5:
            raise InputError(f"ambig_min is a second tag's share: above 0 and at most 0.5, not {self.ambig_min}")
        if self.valence is not None:
            _poles(self.valence)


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
    return lambda source: None if source.word.depth is None else min(source.word.depth, _MAX_DEPTH)


def _identity(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    frequent = dict(Counter(source.type for source in train).most_common(_IDENTITY_TYPES))
    return lambda source: source.type if source.type in frequent else None


def _valence(train: Sequence[RowSource], options: TaskOptions) -> Labeller:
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


def _column(name: str) -> Callable[[Sequence[RowSource], TaskOptions], Labeller]:
    return lambda train, options: lambda source: getattr(source.word, name)


def _feature(name: str) -> Labeller:
    pattern = re.compile(rf"(?:^|\|){re.escape(name)}=([^|]+)")
    return lambda source: found[1] if (found := pattern.search(source.word.feats or "")) else None


_LABELLERS = {
    "pos": _column("upos"),
    "pos-ambiguous": _ambiguous_pos,
    "depth": _depth,
    "identity": _identity,
    "valence": _valence,
    "deprel": _column("deprel"),
    "xpos": _column("xpos"),
    "label": _column("label"),
}
_TASKS = (*_LABELLERS, "structure", "feat:NAME")
_DESCRIPTIONS = {
    "pos": "Each word's part of speech.",
    "pos-ambiguous": "The part of speech of words that have several, which takes their context.",
    "identity": "Which of the commonest words this is: how much of the word itself is kept.",
    "depth": "How many edges lie between a word and its sentence's root.",
    "structure": "The share of dependency edges that the distances between words recover.",
    "deprel": "Each word's relation to its head.",
    "xpos": "Each word's language-specific tag.",
    "valence": "Whether a listed word is positive or negative.",
    "label": "Each text's label.",
    "lm-loss": "The model's own loss in predicting the test text's next token.",
}


def labeller(task: str, train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    return _LABELLERS[task](train, options) if task in _LABELLERS else _feature(task.removeprefix("feat:"))


def describe_task(task: str) -> str:
    return _DESCRIPTIONS.get(task, f"The feature {task.removeprefix('feat:')} of the words that have it.")


def require_tasks(names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"no task given; choose from {', '.join(_TASKS)}")
    for name in names:
        if not _FEATURE_TASK.fullmatch(str(name)):
            require_choice("task", name, _TASKS)
