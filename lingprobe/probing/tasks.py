"""Tasks that give each row a class or a number."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.corpus.classes import listed
from lingprobe.models.encoding import RowSource
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.labels import TaskOptions, labeller
from lingprobe.probing.splits import text_numbers
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.ridge import fit_ridge
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.softmax import fit_softmax
from lingprobe_kernels import HOST

_FEWEST_TRAINING_ROWS = 10


class UnfitTask(Exception):
    """The corpus cannot support the task. The message says why."""


@dataclass(frozen=True)
class Examples:
    """Rows and sentences count from the start of their own text, the training or the test one."""

    rows: Tensor
    sentences: Tensor  # copies of a sentence share its number
    targets: Tensor  # [rows] class numbers, negative for classes unseen in training; or [rows, 1] values
    sources: list[RowSource]

    def take(self, chosen: Tensor) -> "Examples":
        sources = [self.sources[index] for index in chosen.tolist()]
        return Examples(self.rows[chosen], self.sentences[chosen], self.targets[chosen], sources)

    def features(self, values: Tensor) -> Features:
        return Features(values, self.rows.to(values.device))


@dataclass(frozen=True)
class Task:
    name: str
    classes: list[str]  # none for a regression
    train: Examples
    test: Examples

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.train.rows), len(self.test.rows)

    def fit(self, values: Tensor, settings: Settings, penalties: Tensor | None = None) -> ProbeGrid:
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


def require_enough_rows(train: int, test: int, training_sentences: int) -> None:
    if train < _FEWEST_TRAINING_ROWS or not test:
        raise UnfitTask(f"too few labelled rows: {train} to train on and {test} to test on")
    if training_sentences < 2:
        raise UnfitTask("all its training rows come from one sentence, or from copies of it")
