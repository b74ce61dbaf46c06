"""The input of `apply` and `extract`: a table as `probe` takes it, though it needs no labels, or just the texts."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lingprobe.data import is_raw_text
from lingprobe.data.conllu import read_conllu
from lingprobe.data.labelled import are_words, find_text_column, parsed_lists, read_texts, sentences_of
from lingprobe.data.raw_text import has_tab_columns
from lingprobe.data.sentence import Sentence, from_words
from lingprobe.data.tables import Columns, Data, Table, is_chat, is_path, is_table, named_sets, read_table
from lingprobe.data.text_files import read_lines
from lingprobe.utils.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_WORD = re.compile(r"\w+(?:[-'.\u2019]\w+)*|\S")
_PLAIN_NUMBER = r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?"


class Texts(NamedTuple):
    table: Table
    column: str
    sentences: list[Sentence]
    per_word: bool

    def rows(self) -> DataFrame:
        """The table. Where a file's other columns hold nothing but plain numbers, they become numbers."""
        from pandas import to_numeric

        frame = self.table.frame.reset_index(drop=True).infer_objects()
        for place, name in enumerate(self.table.names if self.table.has_lines else ()):
            cells = frame.iloc[:, place]
            if name != self.column and all(isinstance(own, str) and re.fullmatch(_PLAIN_NUMBER, own) for own in cells):
                frame.isetitem(place, to_numeric(cells))
        return frame


def described_rows(
    sets: Mapping[str, Texts], places: list[tuple[int, int]], per_word: bool, per_token: bool
) -> DataFrame:
    """The input's row for each (sentence, word). Of a list with an entry for each word, just that word's."""
    from pandas import concat

    frame = concat([own.rows().assign(**{"set": name} if len(sets) > 1 else {}) for name, own in sets.items()])
    tables, read = [(own.table, row) for own in sets.values() for row in range(len(own.sentences))], dict(places)
    for table, row in (own for number, own in enumerate(tables) if number not in read):
        raise InputError(f"{table.place(row)}: the tokenizer turns the text into no tokens; remove the row")
    rows = frame.iloc[[sentence for sentence, _ in places]].reset_index(drop=True)
    lengths = [len(sentence.words) for own in sets.values() for sentence in own.sentences]
    for column in range(frame.shape[1] if per_word else 0):
        cells = parsed_lists(frame.iloc[:, column].tolist()) if frame.dtypes.iloc[column].kind == "O" else []
        sizes = [len(cell) if hasattr(cell, "__len__") and not isinstance(cell, str) else None for cell in cells]
        if sizes == lengths:
            rows.isetitem(column, [cells[sentence][word] for sentence, word in places])
    return rows.assign(row=[sentence for sentence, _ in places]) if per_word or per_token else rows


def as_table(texts: Any) -> Data:
    """One text or chat, or a list of texts, of chats or of lists of words, as a column. A table stays as it is."""
    if isinstance(texts, str) or is_chat(texts):
        return {"text": [texts]}
    if isinstance(texts, Mapping | os.PathLike) or hasattr(texts, "columns") or hasattr(texts, "to_pandas"):
        return texts
    try:
        listed = list(texts)
    except TypeError:
        raise InputError(f"expected texts, chats or a table, not {type(texts).__name__}") from None
    return listed if listed and isinstance(listed[0], Mapping) else {"text": listed}


def split_into_words(text: str) -> Sentence:
    return from_words(_WORD.findall(text))


def _treebank(path: str | Path) -> Texts:
    sentences, fields = read_conllu(path), {"tokens": "form", "upos": "upos", "deprel": "deprel", "depth": "depth"}
    cells = {name: [[getattr(word, own) for word in s.words] for s in sentences] for name, own in fields.items()}
    return Texts(read_table(cells, Path(path).name, Columns()), "tokens", sentences, per_word=True)


def read_unlabelled(data: Data, columns: Columns, per_word: bool | None = None) -> dict[str, Texts]:
    """Of each set. With `per_word` None, lists of words are read word by word, and all else as a whole."""
    found, likely = {}, columns.likely
    for name, own in named_sets(data, "data").items():
        if is_path(own) and Path(own).suffix.lower() == ".conllu" and per_word is not False:
            found[name] = _treebank(own)
            continue
        # A label must not be read as the start of its text, whatever the file's name.
        if is_path(own) and is_raw_text(own) and not is_table(own) and not has_tab_columns(lines := read_lines(own)):
            table = read_table({"text": lines}, Path(own).name, columns)
        else:
            table = read_table(own, name, columns)
        column = find_text_column(table, columns.text or (likely and table.find([likely], "--text-column")))
        texts = read_texts(table, column)
        if per_word:
            texts = [_WORD.findall(text) if isinstance(text, str) else text for text in texts]
            if not are_words(texts):
                raise InputError(f"{table.origin} holds chats, but these probes take words")
        by_word = are_words(texts) if per_word is None else per_word
        found[name] = Texts(table, column, sentences_of(table, texts, columns.role, by_word), by_word)
    return found
