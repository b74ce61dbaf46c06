"""`RowTask`: a task that gives each row a class or a number. registry.py holds the rules that label the rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lingprobe.data.tables import listed
from lingprobe.linear.grid import Features, ProbeGrid, SolverSettings
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.registry import Draws, Labels, Rows, TaskOptions, UnfitTask
from lingprobe.probing.statistics import Bootstrap
from lingprobe_kernels import HOST

_MIN_TRAINING_ROWS = 10
# Later positions and greater lengths are too rare to each have an entry.
_MAX_POSITION = 50

# A baseline is a table from one fact about a row to its label.
Key = Callable[[RowSource], Hashable]
_BASELINES: dict[str, Key] = {"majority": lambda source: None, "lookup": lambda source: source.type}
WORD_BASELINES = _BASELINES | {"position": lambda source: min(source.position, _MAX_POSITION)}
TEXT_BASELINES = _BASELINES | {"length": lambda source: min(len(source.word.form.split()), _MAX_POSITION)}


def build_row_task(name: str, rule: Labels, train: Rows, test: Rows, options: TaskOptions) -> RowTask:
    label_of = rule.labeller(train, options)
    train_labels, test_labels = (
        {row: label for row, source in enumerate(part) if (label := label_of(source)) is not None}
        for part in (train, test)
    )
    task = rows_task(name, train, train_labels, test, test_labels)
    return replace(task, description=rule.description, has_control_task=rule.has_control_task)


def rows_task(
    name: str,
    train: Rows,
    train_labels: Mapping[int, Any],
    test: Rows,
    test_labels: Mapping[int, Any],
    in_order: Callable[[list[str]], list[str]] = sorted,
) -> RowTask:
    """From the labels of some rows: strings for classes, or numbers."""
    require_enough_rows(len(train_labels), len(test_labels), len({train[row].text_number for row in train_labels}))
    seen, tested = set(train_labels.values()), set(test_labels.values())
    if len(seen) < 2:
        raise UnfitTask(f"its training rows have only one class or value, {seen.pop()!r}")
    classes = in_order([label for label in seen if isinstance(label, str)])
    if classes and not seen & tested:
        unseen = listed(sorted(tested))
        raise UnfitTask(f"no test label occurs in training, which has {listed(classes)}; the test has {unseen}")
    parts = examples_of(train, train_labels, classes), examples_of(test, test_labels, classes)
    return RowTask(name, classes, *parts, "", False)


def examples_of(part: Rows, labels: Mapping[int, Any], classes: list[str]) -> Examples:
    if classes:
        unseen = sorted(set(labels.values()) - set(classes))
        numbers = {label: number for number, label in enumerate(unseen + classes, start=-len(unseen))}
        targets = torch.tensor([numbers[label] for label in labels.values()], device=HOST)
    else:
        targets = torch.tensor(list(labels.values()), dtype=torch.float64, device=HOST)[:, None]
    rows = torch.tensor(list(labels), dtype=torch.long, device=HOST)
    return Examples(rows, text_numbers(part)[rows], targets, [part[row] for row in labels])


def require_enough_rows(train: int, test: int, training_sentences: int) -> None:
    if train < _MIN_TRAINING_ROWS or not test:
        raise UnfitTask(f"too few labelled rows: {train} to train on and {test} to test on")
    if training_sentences < 2:
        raise UnfitTask("all its training rows come from one sentence, or from copies of it")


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


@dataclass(frozen=True)
class RowTask:
    """A `Task`, probed by softmax regression if it has classes and by ridge regression if not."""

    name: str
    classes: list[str]
    train: Examples
    test: Examples
    description: str
    has_control_task: bool

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.train.rows), len(self.test.rows)

    @property
    def test_rows(self) -> Tensor:
        return self.test.rows

    def fit(self, values: Tensor, settings: SolverSettings, penalties: Tensor | None = None) -> ProbeGrid:
        """With `penalties`, [cells], no penalty is searched for."""
        features = self.train.features(values)
        targets, sentences = self.train.targets.to(values.device), self.train.sentences  # splits are made on the host
        if self.classes:
            return fit_softmax(features, targets, len(self.classes), sentences, settings, penalties)
        return fit_ridge(features, targets, sentences, settings, penalties)

    def evaluate(self, probes: ProbeGrid, values: Tensor, bootstrap: Bootstrap, backend: str = "auto") -> Draws:
        return self.measure(self.predict(probes, values, backend).cpu(), bootstrap)

    def predict(self, probes: ProbeGrid, values: Tensor, backend: str = "auto") -> Tensor:
        """What `measure` takes, on the device. `values` holds the test text's activations."""
        return (probes.top_classes if self.classes else probes.outputs)(self.test.features(values), backend)

    def measure(self, predicted: Tensor, bootstrap: Bootstrap) -> Draws:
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

    def baselines(self, bootstrap: Bootstrap) -> dict[str, Draws]:
        answers = {name: self._answers(self.by_key(key)) for name, key in WORD_BASELINES.items()}
        return {name: self.measure(own[:, None], bootstrap) for name, own in answers.items()}

    def by_key(self, key: Key) -> Tensor:
        """Each class's share, or the mean value, of the training rows with a test row's key; of all, for a new key."""
        slots: dict[Hashable, int] = {}
        train = torch.tensor([slots.setdefault(key(source), len(slots)) for source in self.train.sources], device=HOST)
        test = torch.tensor([slots.get(key(source), len(slots)) for source in self.test.sources], device=HOST)
        targets = self.train.targets
        if classes := len(self.classes):
            counts = (train * classes + targets).bincount(minlength=(len(slots) + 1) * classes)
            # Shares below 1 decide only ties and new keys.
            counts = counts.view(-1, classes) + targets.bincount().double() / (len(targets) + 1)
            return (counts / counts.sum(1, keepdim=True))[test]
        means = train.bincount(targets[:, 0]) / train.bincount()
        return torch.cat([means, targets.mean(0)])[test, None]

    def _answers(self, shares: Tensor) -> Tensor:
        return shares.argmax(1) if self.classes else shares

    def ceiling(self, kinds: Tensor, bootstrap: Bootstrap) -> Draws:
        """The best answers for the main metric need not be the best for the others, which are left out."""
        return dict(islice(self.measure(_best_answers(self, kinds[self.test.rows])[:, None], bootstrap).items(), 1))

    def control_task(self, random: torch.Generator) -> RowTask | None:
        """Each word type gets one label, drawn from those of the training rows."""
        if not self.has_control_task:
            return None
        types = dict.fromkeys(source.type for source in self.train.sources + self.test.sources)
        drawn = torch.randint(len(self.train.rows), (len(types),), generator=random, device=HOST)
        label_rows = dict(zip(types, drawn.tolist(), strict=True))

        def relabelled(examples: Examples) -> Examples:
            return replace(examples, targets=self.train.targets[[label_rows[own.type] for own in examples.sources]])

        return replace(self, train=relabelled(self.train), test=relabelled(self.test))


def _best_answers(task: RowTask, kinds: Tensor) -> Tensor:
    """The commonest class, or the mean value, of the test rows of each row's kind."""
    truth = task.test.targets
    if not task.classes:
        return (kinds.bincount(truth[:, 0]) / kinds.bincount())[kinds, None]
    counts = Counter(zip(kinds.tolist(), truth.tolist(), strict=True))
    commonest = dict(sorted(counts, key=counts.__getitem__))
    return truth.new_tensor([commonest[kind] for kind in kinds.tolist()])
