"""Labelled tables as one study's text: the training rows of every set, then their test rows, then the transfer sets.

So the model reads each row once, however many tasks use it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from lingprobe import defaults
from lingprobe.data.labelled import LabelledSet, read_set, require_classes, require_like_classes, spelled_like
from lingprobe.data.sentence import POOLERS, Sentence, first_copies, group_numbers, plain_text
from lingprobe.data.tables import Columns, Data, is_built_in, is_path, listed, named_sets
from lingprobe.defaults import TEXT_TASK
from lingprobe.linear.grid import hold_out
from lingprobe.models.loading import LanguageModel
from lingprobe.models.tokenization import encode
from lingprobe.probing.dataset import TEST_SHARE, ColumnLabels, TableFacts, TokenizedDataset, split
from lingprobe.probing.registry import is_column_task
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST

_MAX_DRAWS, _SEED_STEP = 20, 1_000_003


class _Part(NamedTuple):
    """Some rows of a set."""

    source: LabelledSet
    groups: list[int]  # of all its rows
    rows: list[int]

    @property
    def sentences(self) -> list[Sentence]:
        return [self.source.sentences[row] for row in self.rows]


class Sets:
    """Opening them finds their errors, before any model loads."""

    def __init__(self, data: Data, test: Data, transfer: Data, columns: Columns, tasks: Sequence[str]) -> None:
        if data is None:
            raise InputError("the label task needs a table, or a file of label<TAB>text: give data")
        if test is not None and columns.split:
            raise InputError("--test and --split-column both say which rows test; give one")
        if any(not is_column_task(name) for name in tasks):
            origin = data if is_path(data) else "data"
            raise InputError(f"{origin} holds labelled texts, which serve only the label task, and that runs alone")
        sources, self._columns, whole = named_sets(data, "data"), columns, replace(columns, split=None)
        self._data = {name: read_set(own, name, columns) for name, own in sources.items()}
        self._tests = {name: read_set(own, "test", whole) for name, own in _paired(sources, test).items()}
        self._transfer = {name: read_set(own, name, whole) for name, own in named_sets(transfer, "transfer").items()}
        self._first = next(iter(self._data.values()))
        for sets in (self._data, self._tests, self._transfer):
            sets |= {name: spelled_like(own, self._first) for name, own in sets.items()}
        self._require_alike()
        every = [(key, name) for name in self._data for key in self._first.labels]
        named = {key + f"@{name}" * (len(self._data) > 1): (key, name) for key, name in every}
        self.tasks = {task: own for task, own in named.items() if {TEXT_TASK, task, own[0]} & set(tasks)}
        if unknown := set(tasks) - {TEXT_TASK, *named, *self._first.labels}:
            raise InputError(f"unknown task {min(unknown)!r}; these columns give {listed(named)}")
        self.pool = defaults.POOL if self._first.per_word else defaults.TEXT_POOL
        titles = (Path(own).name if is_path(own) else name for name, own in sources.items())
        self._name = listed(titles) + " (built in, model-labelled)" * all(map(is_built_in, sources.values()))

    def _require_alike(self) -> None:
        first, columns, sets = self._first, self._columns, [*self._data.values(), *self._transfer.values()]
        if columns.group and all(own.groups is None for own in self._data.values()):
            first.table.require(columns.group, "--group-column")
        if columns.role != defaults.ROLE and not any(text.chat for own in sets for text in own.sentences):
            raise InputError(f"--role is for lists of messages, which {first.table.origin} does not have")
        if len(self._data) > 1 and (both := self._data.keys() & self._transfer):
            raise InputError(f"{min(both)!r} is in data, and so a transfer set already; remove it from --transfer")
        for own in (own for own in [*sets, *self._tests.values()] if own.per_word != first.per_word):
            origins = f"{first.table.origin} and {own.table.origin}"
            raise InputError(f"only one of {origins} has a label for each word; check --label-column")
        for name, train in self._data.items():
            forms = [word.form for own in train.sentences for word in own.words]
            for task in filter(train.classes, train.labels):
                pairs = list(zip(train.classes(task), forms, strict=True))
                require_classes(train.table.origin, pairs, train.columns[task])
                for other in sets:
                    require_like_classes(other, train, task, strictly=not first.per_word)
                if name in self._tests:
                    require_like_classes(self._tests[name], train, task, strictly=False)

    def dataset(self, model: LanguageModel, pool: str, seed: int) -> TokenizedDataset:
        if POOLERS[pool].per_token and not self._first.per_word:
            raise InputError("the label task has one row for each text: pool it by mean, last or first")
        held: dict[str, bool] = {}  # by group, for all sets
        trained, tested = zip(*(self._sides(name, held, seed) for name in self._data), strict=True)
        parts, count = [*trained, *tested, *map(_whole, self._transfer.values())], len(self._data)
        ranges = [range(*ends) for ends in pairwise(accumulate((len(part.rows) for part in parts), initial=0))]
        firsts: dict[tuple[int, int], int] = {}
        keys = ((number, part.groups[row]) for number, part in enumerate(parts) for row in part.rows)
        groups = [firsts.setdefault(key, place) for place, key in enumerate(keys)]
        text = encode([own for part in parts for own in part.sentences], model.tokenizer, model.spec, pool, groups)
        trains, tests = (dict(zip(self._data, own, strict=False)) for own in (ranges, ranges[count:]))
        wholes = dict(zip(self._transfer, ranges[2 * count :], strict=True))
        labels = {key: [p.source.labels[key][row] for p in parts for row in p.rows] for key in self._first.labels}
        tasks = {}
        for task, (key, name) in self.tasks.items():
            others = {other: own for other, own in tests.items() if other != name} | wholes
            tasks[task] = ColumnLabels(
                name, self._data[name].columns[key], labels[key], trains[name], tests[name], others
            )
        training_rows, transfer_start = (
            sum(source.sentence < ranges[end - 1].stop for source in text.sources) for end in (count, 2 * count)
        )
        facts = TableFacts(self._first.text_column, self._columns.role, self._first.per_word)
        scored = [
            len({groups[own.sentence] for own in text.sources if own.sentence in part}) for part in ranges[count:]
        ]
        notes = self._notes(trained, parts[count:])
        return TokenizedDataset(
            self._name, text, training_rows, pool, notes, facts, tasks, scored, len(text.sources) - transfer_start
        )

    def _sides(self, name: str, held_groups: dict[str, bool], seed: int) -> tuple[_Part, _Part]:
        """A set's training and test rows. Groups and texts that an earlier set has keep their side."""
        whole = _whole(own := self._data[name])
        if name in self._tests:
            return whole, _whole(self._tests[name])
        keys = [[f"text {plain_text(text.text)}"] for text in own.sentences]
        for both, group in zip(keys, own.groups or (), strict=False):
            both.append(f"group {group}")
        if (held := own.held) is None:
            pairs = zip(whole.groups, keys, strict=True)
            known = {group: held_groups[key] for group, both in pairs for key in both if key in held_groups}
            held = _drawn(whole, known, seed)
        held_groups |= {key: side for both, side in zip(keys, held, strict=True) for key in both}
        if all(held) or not any(held):
            fix = "check --split-column" if own.held else "give more that differ, another --group-column, or --test"
            problem = f"no {'train' if all(held) else 'test'} rows" if own.held else "too few to split"
            raise InputError(f"{own.table.origin} has {len(set(whole.groups)):,} groups of texts, and {problem}; {fix}")
        sides = [not side for side in held], held
        train, test = (whole._replace(rows=list(compress(whole.rows, side))) for side in sides)
        return train, test

    def _notes(self, trained: Sequence[_Part], scored: Sequence[_Part]) -> list[str]:
        notes, training = [], [own.text for part in trained for own in part.sentences]
        names = ["test"] if len(self._data) == 1 else [f"{name} test" for name in self._data]
        for name, part in zip([*names, *self._transfer], scored, strict=True):
            copies = first_copies(training + [own.text for own in part.sentences])[len(training) :]
            if repeats := sum(first < len(training) for first in copies):
                counted = f"{repeats:,} of {len(copies):,} {name} texts"
                notes.append(f"{counted} also occur in training, which can raise the scores")
        seen = {part.source.groups[row] for part in trained if part.source.groups for row in part.rows}
        tested = {part.source.groups[row] for part in scored[: len(trained)] if part.source.groups for row in part.rows}
        if both := seen & tested:
            notes.append(f"The given split has {len(both):,} groups on both sides, which can distort the scores")
        if self._columns.group and (lacking := [name for name, own in self._data.items() if own.groups is None]):
            notes.append(f"Only equal texts were kept together in {listed(lacking)}, for lack of the group column")
        return notes


def _paired(data: Mapping[str, Data], test: Data) -> dict[str, Data]:
    """Each set's own test set, by name or else in order."""
    tests = named_sets(test, "test")
    if tests and len(tests) != len(data):
        raise InputError(f"--test needs one set for each of the {len(data)} in --data; give others as --transfer")
    return tests if not tests or tests.keys() == data.keys() else dict(zip(data, tests.values(), strict=True))


def _whole(source: LabelledSet) -> _Part:
    return _Part(source, group_numbers(source.sentences, source.groups), list(range(len(source.sentences))))


def _drawn(part: _Part, known: Mapping[int, bool], seed: int) -> list[bool]:
    """The first draw that has both classes of each binary task on both sides, without which there is no AUROC."""
    binary = [own for task, own in part.source.labels.items() if len(set(part.source.classes(task))) == 2]

    def is_scorable(held: list[bool]) -> bool:
        found = ({(side, label) for side, row in zip(held, own, strict=True) for label in row} for own in binary)
        return all(len(pairs) == 4 for pairs in found)

    draws = (_draw(part, known, (int(seed) + number * _SEED_STEP) % 2**64) for number in range(_MAX_DRAWS))
    return next(filter(is_scorable, draws), None) or _draw(part, known, seed)


def _draw(part: _Part, known: Mapping[int, bool], seed: int) -> list[bool]:
    """Which rows test: a seeded quarter of those whose groups are not `known` yet."""
    sentences, free = part.source.sentences, [row for row, group in enumerate(part.groups) if group not in known]
    held: set[int] = set()
    if len({part.groups[row] for row in free}) > 1:
        if part.source.groups is None:  # as a treebank is split, which keeps any documents whole
            chosen = {id(own) for own in split([sentences[row] for row in free], seed)[1]}
            held = {part.groups[row] for row in free if id(sentences[row]) in chosen}
        else:
            groups = torch.tensor([part.groups[row] for row in free], device=HOST)
            held = set(groups[hold_out(groups, TEST_SHARE, seed)[1]].tolist())
    return [known.get(group, group in held) for group in part.groups]
