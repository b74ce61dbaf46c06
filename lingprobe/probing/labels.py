"""Which rows each task takes, and what it calls them. A task is defined from the training rows alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lingprobe.corpus.word_lists import read_entries, tidy
from lingprobe.errors import InputError, require_choice
from lingprobe.models.encoding import RowSource

_DEEPEST = 15
_IDENTITY_TYPES = 60
_AMBIGUOUS_COUNT = 8
_POLES = ("positive", "negative")
_LEXICON_COMMENT = "[#;]"
_FEATURE_TASK = re.compile(r"feat:[A-Za-z0-9]+(\[[a-z0-9]+\])?")

# A row's label: a string for a class, a number for a regression target, or None to leave the row out.
Labeller = Callable[[RowSource], str | float | None]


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
    return lambda source: None if source.word.depth is None else min(source.word.depth, _DEEPEST)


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


def labeller(task: str, train: Sequence[RowSource], options: TaskOptions) -> Labeller:
    return _LABELLERS[task](train, options) if task in _LABELLERS else _feature(task.removeprefix("feat:"))


def require_tasks(names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"no task given; choose from {', '.join(_TASKS)}")
    for name in names:
        if not _FEATURE_TASK.fullmatch(str(name)):
            require_choice("task", name, _TASKS)
