"""Texts with one label each: `label<TAB>text` lines, or the same two columns as CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lingprobe.corpus.text_files import read_text
from lingprobe.errors import InputError

_LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "sentiment", "tag", "topic")
_TEXT_HEADINGS = ("text", "sentence", "content", "review", "headline", "document", "comment", "tweet")
_CSV_DELIMITERS = ",;\t"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_CELLS = re.compile(r'"[^\t]*"(\t"[^\t]*")+')


class LabelledText(NamedTuple):
    label: str
    text: str


class _Record(NamedTuple):
    line: int
    cells: list[str]


def read_labelled(path: str | Path) -> list[LabelledText]:
    """A *.csv follows CSV's quoting. In any other file, quotes are plain characters, unless every cell has them."""
    content = read_text(path)
    is_csv = Path(path).suffix.lower() == ".csv" or all(map(_QUOTED_CELLS.fullmatch, content.strip().split("\n")))
    records = _without_empty_columns(
        list(_meaningful(_csv_records(path, content) if is_csv else _tab_records(content)))
    )
    columns = _named_columns(records)
    body = records[1:] if columns else records
    if not body:
        raise InputError(f"{path} holds no labelled texts")
    width = len(records[0].cells) if columns else 2
    # In label<TAB>text, a later tab belongs to the text, unless every line has one: that is a third column.
    tabs_are_text = not is_csv and width == 2 and any(len(record.cells) == 2 for record in records)
    label_column, text_column = columns or (0, 1)
    texts, spellings = [], dict[str, str]()
    for line, cells in body:
        if tabs_are_text and text_column == 1:
            cells = [cells[0], "\t".join(cells[1:])]
        if len(cells) > width:
            fix = "quote a text that holds the delimiter, or " * is_csv + "head the columns label and text"
            raise InputError(f"{path}:{line}: expected {width} columns, found {len(cells)}; {fix}")
        label, text = (cells[column].strip() if column < len(cells) else "" for column in (label_column, text_column))
        if not (label and text):
            layout = "label,text" if is_csv else "label<TAB>text"
            raise InputError(f"{path}:{line}: expected {layout}, but the {'text' if label else 'label'} is missing")
        if (spelling := spellings.setdefault(unicodedata.normalize("NFC", label).casefold(), label)) != label:
            raise InputError(f"{path}:{line}: the label {label!r} is written {spelling!r} on an earlier line")
        # Spreadsheets quote a text that holds quotes, and double those, also between tabs.
        if not is_csv and '""' in text and _QUOTED_CELL.fullmatch(text):
            text = text[1:-1].replace('""', '"')
        texts.append(LabelledText(label, text))
    if not columns and len({own.label for own in texts}) > 2 * len({own.text for own in texts}):
        raise InputError(
            f"{path} seems to have the text first; put the label first, or head the columns text and label"
        )
    return texts


def _tab_records(content: str) -> Iterator[_Record]:
    return (_Record(number, line.split("\t")) for number, line in enumerate(content.split("\n"), start=1))


def _csv_records(path: str | Path, content: str) -> Iterator[_Record]:
    first = next((line for line in content.split("\n") if line.strip() and not line.startswith("#")), "")
    # The first column is a label or a heading, so the first delimiter to appear is the file's.
    delimiter = next((character for character in first if character in _CSV_DELIMITERS), ",")
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield _Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error}); a quote inside a text is written twice") from None


def _meaningful(records: Iterator[_Record]) -> Iterator[_Record]:
    """Without blank lines, comments, and the empty cells that spreadsheets leave at the end of a row."""
    for record in records:
        cells = record.cells
        while cells and not cells[-1].strip():
            cells.pop()
        if cells and not (cells[0].startswith("# ") or (len(cells) == 1 and cells[0].startswith("#"))):
            yield record


def _without_empty_columns(records: list[_Record]) -> list[_Record]:
    used = sorted({column for record in records for column, cell in enumerate(record.cells) if cell.strip()})
    return [_Record(line, [cells[column] for column in used if column < len(cells)]) for line, cells in records]


def _named_columns(records: list[_Record]) -> tuple[int, int] | None:
    """Where the label and the text are, if the first record is a header."""
    names = [cell.strip(' "').lower() for cell in records[0].cells] if records else []
    label, text = (
        next((names.index(name) for name in headings if name in names), None)
        for headings in (_LABEL_HEADINGS, _TEXT_HEADINGS)
    )
    if label is not None and text is not None:
        return label, text
    known = label if text is None else text
    if known is None or len(names) != 2:
        return None
    # One familiar word is a heading only if it is not also a value, as in a class named "review".
    if any(record.cells[known : known + 1] == [records[0].cells[known]] for record in records[1:]):
        return None
    return (known, 1 - known) if text is None else (1 - known, known)
