"""The tokenized text of a study, split for training and test: files, the built-in sample, or a model's own shards."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.data import is_raw_text, open_sentences
from lingprobe.data.conllu import SAMPLE_CORPUS, is_withheld
from lingprobe.data.raw_text import Annotator
from lingprobe.data.sentence import Sentence, first_copies, linked
from lingprobe.linear.grid import hold_out
from lingprobe.models.loading import LanguageModel
from lingprobe.models.slot_stack import read_shards
from lingprobe.models.tokenization import EncodedText, RowSource, encode
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST

_MIN_SEQUENCES = 2

TEST_SHARE = 0.25
_SHARE_SLACK = 0.05
_ENOUGH_DOCUMENTS = 12


class TableFacts(NamedTuple):
    """How a table was read. Saved probes read new ones in the same way."""

    text_column: str
    role: str
    per_word: bool


class ColumnLabels(NamedTuple):
    """One task of a table. The ranges count the sentences of the whole text."""

    set: str
    column: str
    labels: list[list[Any]]  # for each word of each sentence
    train: range
    test: range
    transfer: dict[str, range]


@dataclass(frozen=True)
class TokenizedDataset:
    """The windows that a model reads, with a row for each word, token or text."""

    name: str
    text: EncodedText
    training_rows: int  # these come first, and the rest test
    pool: str
    notes: list[str]
    table: TableFacts | None = None
    columns: dict[str, ColumnLabels] = field(default_factory=dict)  # by task
    scored_groups: list[int] = field(default_factory=list)  # how many each test or transfer set of a table has
    transfer_rows: int = 0  # the last ones

    @property
    def train(self) -> list[RowSource]:
        return self.text.sources[: self.training_rows]

    @property
    def test(self) -> list[RowSource]:
        return self.text.sources[self.training_rows :]

    def training_text(self) -> EncodedText:
        return self.text.part(range(self.training_rows))

    def test_text(self) -> EncodedText:
        """Without the sets that serve only for transfer."""
        return self.text.part(range(self.training_rows, len(self.text.sources) - self.transfer_rows))


class Files:
    """Treebanks or plain text. Opening them finds their errors, before any model loads."""

    def __init__(self, data: str | Path | None, test: str | Path | None, spacy_model: str | os.PathLike[str]) -> None:
        paths = [SAMPLE_CORPUS if data is None else data] + ([] if test is None else [test])
        annotator = cache(partial(Annotator, spacy_model))
        self._readers, self._data = [open_sentences(path, annotator) for path in paths], data
        self._name = "the built-in sample (model-labelled)" if data is None else Path(data).name
        if any(map(is_raw_text, paths)):
            self._name += _labelled_by(spacy_model)

    def dataset(self, model: LanguageModel, pool: str, seed: int) -> TokenizedDataset:
        files = [read() for read in self._readers]
        parts = [[own for own in part if not is_withheld(own)] for part in files]
        withheld = sum(map(len, files)) - sum(map(len, parts))
        notes = [f"Sentences left out because every form is _: {withheld:,}"] if withheld else []
        if len(parts) == 1 and not any(first_copies(sentence.text for sentence in parts[0])):
            raise InputError(f"{self._data} has one sentence, too few to split; give more that differ, or a test file")
        train, test = parts if len(parts) > 1 else split(parts[0], seed)
        text = encode(train + test, model.tokenizer, model.spec, pool)
        training_rows = sum(source.sentence < len(train) for source in text.sources)
        return TokenizedDataset(self._name, text, training_rows, pool, notes)


class Sequences:
    """The first `count` of a slot-stack model's validation sequences."""

    def __init__(self, count: int | None, spacy_model: str | os.PathLike[str]) -> None:
        self._count = defaults.SEQUENCES if count is None else count
        if not isinstance(self._count, int) or self._count < _MIN_SEQUENCES:
            raise InputError(f"seqs must be at least {_MIN_SEQUENCES}, to train on and to test on, not {count!r}")
        self._annotator = Annotator(spacy_model)
        self._name = f"{self._count} validation sequences{_labelled_by(spacy_model)}"

    def dataset(self, model: LanguageModel, pool: str, seed: int) -> TokenizedDataset:
        text, row_counts, repeated = read_shards(model.network, model.tokenizer, self._count, self._annotator, pool)
        notes = [f"{repeated} sequences repeat earlier ones, and were left out"] if repeated else []
        return TokenizedDataset(self._name, text, training_rows_of(row_counts), pool, notes)


def _labelled_by(spacy_model: str | os.PathLike[str]) -> str:
    return f" (model-labelled by spaCy {Path(spacy_model).name})"


def split(sentences: list[Sentence], seed: int) -> tuple[list[Sentence], list[Sentence]]:
    """75/25 by words. Documents stay whole where there are enough to come near that, and sentences always do.

    Copies of a text always stay on one side.
    """
    columns = [len(own.words) for own in sentences], [own.document for own in sentences]
    lengths, documents = (torch.tensor(column, device=HOST) for column in columns)
    texts = torch.tensor(first_copies(sentence.text for sentence in sentences), device=HOST)

    def held_by(groups: Tensor) -> Tensor:
        of_word = groups.repeat_interleave(lengths)
        held = torch.isin(groups, of_word[hold_out(of_word, TEST_SHARE, seed)[1]])
        return held & ~torch.isin(texts, texts[~held])

    # Where stock phrases link most documents, those are kept whole but for the phrases, which then train.
    joined = documents.new_tensor(linked(documents.tolist(), texts.tolist()))
    choices = (held_by(own) for own in (joined, documents) if len(own.unique()) >= _ENOUGH_DOCUMENTS)
    near = (held for held in choices if abs(lengths[held].sum() / lengths.sum() - TEST_SHARE) <= _SHARE_SLACK)
    marked = list(zip(sentences, next(near, held_by(texts)).tolist(), strict=True))
    return [sentence for sentence, held in marked if not held], [sentence for sentence, held in marked if held]


def text_numbers(sources: Sequence[RowSource]) -> Tensor:
    """For each row, the number of its sentence among the distinct ones: what is held out and resampled as a whole."""
    numbers: dict[int, int] = {}
    return torch.tensor([numbers.setdefault(own.text_number, len(numbers)) for own in sources], device=HOST)


def training_rows_of(row_counts: list[int]) -> int:
    """For token sequences in order: all up to the one in which three quarters of the rows are reached, but the last."""
    ends = torch.tensor(row_counts, device=HOST).cumsum(0)
    last = torch.searchsorted(ends, ((ends[-1] - 1) * (1 - TEST_SHARE)).long(), right=True)
    return int(ends[last.clamp_max(len(ends) - 2)])
