"""What a task scores with no model at all, and the most that the tokenizer lets it score.

Each baseline is a table from one fact about a word to its label.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from lingprobe.models.encoding import EncodedText, RowSource
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.material import Material
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.structure import TreeTask, chain
from lingprobe.probing.tasks import Task
from lingprobe_kernels import HOST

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


def ceiling_scores(
    tasks: Sequence[Task | TreeTask], material: Material, bootstrap: Bootstrap, unknown_alike: bool = False
) -> Iterator[Score]:
    """The best possible score of each task that tests words that share a token or are unknown.

    Rows that are the same tokens of the same input have the same activations, so they get one answer.
    With `unknown_alike`, so do all rows that are nothing but the unknown token, as if their context told nothing.
    """
    text, training_rows = material.text, material.training_rows

    def in_test(rows: list[int]) -> Tensor:
        return torch.tensor([row - training_rows for row in rows if row >= training_rows], device=HOST).long()

    unknown = in_test(text.unknown_rows)
    obscured = unknown if unknown_alike else torch.cat([in_test(text.sharing_rows), unknown])
    if not len(obscured):
        return
    kinds = _kinds(text, training_rows)
    if unknown_alike:
        kinds[unknown] = kinds.max() + 1
    for task in tasks:
        if torch.isin(task.test_rows if isinstance(task, TreeTask) else task.test.rows, obscured).any():
            yield from Outcome([Cell()], _best(task, kinds, bootstrap)).scores(task.name, "ceiling")


def _best(task: Task | TreeTask, kinds: Tensor, bootstrap: Bootstrap) -> dict[str, Tensor]:
    """The main metric's draws. The best answers for it need not be the best for the others."""
    if isinstance(task, TreeTask):
        return {"uuas": task.ceiling(kinds, bootstrap)}
    return dict(islice(task.measure(_best_answers(task, kinds[task.test.rows])[:, None], bootstrap).items(), 1))


def _kinds(text: EncodedText, training_rows: int) -> Tensor:
    """For each test row, a number that only rows with the same activations share."""
    inputs: dict[tuple[int, ...], int] = {}
    places: list[tuple[int, ...]] = [()] * (len(text.sources) - training_rows)
    for token_ids, rows, spans in (window for window in text.windows if window.rows[0] >= training_rows):
        number = inputs.setdefault(tuple(token_ids), len(inputs))
        for row, span in zip(rows, spans, strict=True):
            places[row - training_rows] += (number, span.start, span.stop)
    numbers: dict[tuple[int, ...], int] = {}
    return torch.tensor([numbers.setdefault(own, len(numbers)) for own in places], device=HOST)


def _best_answers(task: Task, kinds: Tensor) -> Tensor:
    """The commonest class, or the mean value, of the test rows of each row's kind."""
    truth = task.test.targets
    if not task.classes:
        return (kinds.bincount(truth[:, 0]) / kinds.bincount())[kinds, None]
    counts = Counter(zip(kinds.tolist(), truth.tolist(), strict=True))
    commonest = dict(sorted(counts, key=counts.__getitem__))
    return truth.new_tensor([commonest[kind] for kind in kinds.tolist()])


def _predict(task: Task, key: Key) -> Tensor:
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
