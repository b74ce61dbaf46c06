"""`RowTask`: a task that gives each row a class or a number. registry.py holds the rules that label the rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from lingprobe.data.labelled import listed
from lingprobe.linear.grid import Features, ProbeGrid, SolverSettings
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.registry import TEXT_TASK, Draws, Labels, Rows, TaskOptions, UnfitTask
from lingprobe.probing.statistics import Bootstrap
from lingprobe_kernels import HOST

_MIN_TRAINING_ROWS = 10
# Later positions and greater lengths are too rare to each have an entry.
_MAX_POSITION = 50

# A baseline is a table from one fact about a row to its label.
Key = Callable[[RowSource], Hashable]
_BASELINES: dict[str, Key] = {"majority": lambda source: None, "lookup": lambda source: source.type}
_WORD_BASELINES = _BASELINES | {"position": lambda source: min(source.position, _MAX_POSITION)}
_TEXT_BASELINES = _BASELINES | {"length": lambda source: min(len(source.word.form.split()), _MAX_POSITION)}


def build_row_task(name: str, rule: Labels, train: Rows, test: Rows, options: TaskOptions) -> RowTask:
    label_of = rule.labeller(train, options)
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

    parts = examples(train, train_labels), examples(test, test_labels)
    return RowTask(name, classes, *parts, rule.description, rule.has_control_task)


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
        keys = _TEXT_BASELINES if self.name == TEXT_TASK else _WORD_BASELINES
        return {name: self.measure(_predict_by_key(self, key)[:, None], bootstrap) for name, key in keys.items()}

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


def _predict_by_key(task: RowTask, key: Key) -> Tensor:
    """The commonest class, or the mean value, of the training rows with the same key; of all, for a new key."""
    slots: dict[Hashable, int] = {}
    train = torch.tensor([slots.setdefault(key(source), len(slots)) for source in task.train.sources], device=HOST)
    test = torch.tensor([slots.get(key(source), len(slots)) for source in task.test.sources], device=HOST)
    targets = task.train.targets
    if classes := len(task.classes):
        counts = (train * classes + targets).bincount(minlength=(len(slots) + 1) * classes)
        # Shares below 1 decide only ties and new keys.
        overall = targets.bincount().double() / (len(targets) + 1)
        return (counts.view(-1, classes) + overall).argmax(1)[test]
    means = train.bincount(targets[:, 0]) / train.bincount()
    return torch.cat([means, targets.mean(0)])[test, None]


def _best_answers(task: RowTask, kinds: Tensor) -> Tensor:
    """The commonest class, or the mean value, of the test rows of each row's kind."""
    truth = task.test.targets
    if not task.classes:
        return (kinds.bincount(truth[:, 0]) / kinds.bincount())[kinds, None]
    counts = Counter(zip(kinds.tolist(), truth.tolist(), strict=True))
    commonest = dict(sorted(counts, key=counts.__getitem__))
    return truth.new_tensor([commonest[kind] for kind in kinds.tolist()])
