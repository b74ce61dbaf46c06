"""What a task scores with no model at all. Each baseline is a table from one fact about a word to its label."""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from lingprobe.models.encoding import RowSource
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.structure import TreeTask, chain
from lingprobe.probing.tasks import Task

# Later positions and greater lengths are too rare to each have an entry.
_LAST_POSITION = 50

Key = Callable[[RowSource], Hashable]
_COMMON: dict[str, Key] = {"majority": lambda source: None, "lookup": lambda source: source.type}
_FOR_WORDS = _COMMON | {"position": lambda source: min(source.position, _LAST_POSITION)}
_FOR_TEXTS = _COMMON | {"length": lambda source: min(len(source.word.form.split()), _LAST_POSITION)}


def baseline_scores(task: Task | TreeTask, bootstrap: Bootstrap) -> Iterator[Score]:
    if isinstance(task, TreeTask):
        draws = {"chain": task.measure(chain, bootstrap)}
    else:
        keys = _FOR_TEXTS if task.name == "label" else _FOR_WORDS
        draws = {name: task.measure(_predict(task, key)[:, None], bootstrap) for name, key in keys.items()}
    for name, own in draws.items():
        yield from Outcome([Cell()], own).scores(task.name, name)


def _predict(task: Task, key: Key) -> Tensor:
    """The commonest class, or the mean value, of the training rows with the same key; of all, for a new key."""
    slots: dict[Hashable, int] = {}
    train = torch.tensor([slots.setdefault(key(source), len(slots)) for source in task.train.sources])
    test = torch.tensor([slots.get(key(source), len(slots)) for source in task.test.sources])
    targets = task.train.targets
    if classes := len(task.classes):
        counts = (train * classes + targets).bincount(minlength=(len(slots) + 1) * classes)
        # Shares below 1 decide only ties and new keys.
        overall = targets.bincount().double() / (len(targets) + 1)
        return (counts.view(-1, classes) + overall).argmax(1)[test]
    means = train.bincount(targets[:, 0]) / train.bincount()
    return torch.cat([means, targets.mean(0)])[test, None]
