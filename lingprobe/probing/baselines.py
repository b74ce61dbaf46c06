"""What a task scores with no model at all. Each baseline is a table from one fact about a word to its label."""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from lingprobe.models.encoding import RowSource
from lingprobe.probing.scores import Score, measure
from lingprobe.probing.tasks import Task

# Later positions are too rare to each have an entry.
_LAST_POSITION = 50

BASELINES: dict[str, Callable[[RowSource], Hashable]] = {
    "majority": lambda source: None,
    "lookup": lambda source: source.type,
    "position": lambda source: min(source.position, _LAST_POSITION),
}


def baseline_scores(task: Task) -> Iterator[Score]:
    for name, key in BASELINES.items():
        for metric, values in measure(task, _predict(task, key)[:, None]).items():
            yield Score(task.name, name, None, None, metric, values[0])


def _predict(task: Task, key: Callable[[RowSource], Hashable]) -> Tensor:
    """The commonest class, or the mean value, of the training rows with the same key; of all, for a new key."""
    slots: dict[Hashable, int] = {}
    train = torch.tensor([slots.setdefault(key(source), len(slots)) for source in task.train.sources])
    test = torch.tensor([slots.get(key(source), len(slots)) for source in task.test.sources])
    targets = task.train.targets
    if task.classes:
        counts = (train * task.classes + targets).bincount(minlength=(len(slots) + 1) * task.classes)
        # Shares below 1 decide only ties and new keys.
        overall = targets.bincount().double() / (len(targets) + 1)
        return (counts.view(-1, task.classes) + overall).argmax(1)[test]
    means = train.bincount(targets[:, 0]) / train.bincount()
    return torch.cat([means, targets.mean(0)])[test, None]
