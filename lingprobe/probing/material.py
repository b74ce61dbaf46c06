"""The text of a study, wherever it comes from: files, the built-in sample, or a model's own shards."""

import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from lingprobe import defaults
from lingprobe.corpus.annotator import Annotator
from lingprobe.corpus.classes import require_classes, require_like_classes
from lingprobe.corpus.conllu import SAMPLE_CORPUS, is_withheld
from lingprobe.corpus.formats import is_labelled, is_raw_text, open_sentences
from lingprobe.corpus.sentence import first_copies
from lingprobe.errors import InputError
from lingprobe.models.encoding import EncodedText, RowSource, encode
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.shards import read_shards
from lingprobe.probing.splits import split, training_rows_of

_FEWEST_SEQUENCES = 2


@dataclass(frozen=True)
class Material:
    name: str
    text: EncodedText
    training_rows: int  # these come first, and the rest test
    pool: str
    notes: list[str]

    @property
    def train(self) -> list[RowSource]:
        return self.text.sources[: self.training_rows]

    @property
    def test(self) -> list[RowSource]:
        return self.text.sources[self.training_rows :]

    def training_text(self) -> EncodedText:
        return self.text.part(range(self.training_rows))

    def test_text(self) -> EncodedText:
        return self.text.part(range(self.training_rows, len(self.text.sources)))


class Files:
    """Opening them finds their errors, before any model loads."""

    def __init__(
        self, data: str | Path | None, test: str | Path | None, tasks: list[str], spacy_model: str | os.PathLike[str]
    ) -> None:
        labelled = "label" in tasks
        if labelled and (data is None or len(tasks) > 1):
            raise InputError("the label task runs alone, on a file of label<TAB>text: give data, and no other task")
        paths = [SAMPLE_CORPUS if data is None else data] + ([] if test is None else [test])
        for path in filter(is_labelled, () if labelled else paths):
            raise InputError(f"{path} holds labelled texts, which serve only the label task")
        annotator = cache(partial(Annotator, spacy_model))
        self._readers = [open_sentences(path, labelled, annotator) for path in paths]
        if labelled:
            train, *tests = ([(own.words[0].label or "", own.text) for own in read()] for read in self._readers)
            require_classes(paths[0], train)
            for path, own in zip(paths[1:], tests, strict=True):
                require_like_classes(path, [label for label, _ in own], [label for label, _ in train])
        self._data, self._labelled = data, labelled
        self._name = "the built-in sample (model-labelled)" if data is None else Path(data).name
        if not labelled and any(map(is_raw_text, paths)):
            self._name += _labelled_by(spacy_model)

    def material(self, model: LanguageModel, pool: str, seed: int) -> Material:
        if self._labelled and pool == "every":
            raise InputError("the label task has one row for each text: pool it by mean, last or first")
        files = [read() for read in self._readers]
        parts = [[own for own in part if own.markup or not is_withheld(own)] for part in files]
        withheld = sum(map(len, files)) - sum(map(len, parts))
        notes = [f"Sentences left out because every form is _: {withheld:,}"] if withheld else []
        if len(parts) == 1 and not any(first_copies(sentence.text for sentence in parts[0])):
            raise InputError(f"{self._data} has one sentence, too few to split; give more that differ, or a test file")
        train, test = parts if len(parts) > 1 else split(parts[0], seed)
        text = encode(train + test, model.tokenizer, model.anatomy, pool)
        return Material(self._name, text, sum(source.sentence < len(train) for source in text.sources), pool, notes)


class Sequences:
    """The first `count` of a slot-stack model's validation sequences."""

    def __init__(self, count: int | None, tasks: list[str], spacy_model: str | os.PathLike[str]) -> None:
        self._count = defaults.SEQUENCES if count is None else count
        if not isinstance(self._count, int) or self._count < _FEWEST_SEQUENCES:
            raise InputError(f"seqs must be at least {_FEWEST_SEQUENCES}, to train on and to test on, not {count!r}")
        if "label" in tasks:
            raise InputError("the label task needs a file of label<TAB>text: give data")
        self._annotator = Annotator(spacy_model)
        self._name = f"{self._count} validation sequences{_labelled_by(spacy_model)}"

    def material(self, model: LanguageModel, pool: str, seed: int) -> Material:
        text, row_counts, repeated = read_shards(model.network, model.tokenizer, self._count, self._annotator, pool)
        notes = [f"{repeated} sequences repeat earlier ones, and were left out"] if repeated else []
        return Material(self._name, text, training_rows_of(row_counts), pool, notes)


def _labelled_by(spacy_model: str | os.PathLike[str]) -> str:
    return f" (model-labelled by spaCy {Path(spacy_model).name})"
