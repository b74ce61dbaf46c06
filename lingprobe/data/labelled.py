"""Texts with one class each: `label<TAB>text` lines, or the same two columns as CSV."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lingprobe.data.sentence import first_copies
from lingprobe.data.text_files import read_text
from lingprobe.utils.errors import InputError

_LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "sentiment", "tag", "topic")
_TEXT_HEADINGS = ("text", "sentence", "content", "review", "headline", "document", "comment", "tweet")
_TOTALS = ("total", "total:", "grand total", "sum")
_CSV_DELIMITERS = ",;\t"
_SEPARATOR_LINE = re.compile(r'\A"?sep=.?"?$', re.MULTILINE)  # a hint that Excel reads
_MAX_WORD_LENGTH, _MAX_SENTENCE_WORDS, _MIN_SENTENCES = 20, 100, 3
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_CELLS = re.compile(r'"[^\t]*"(\t"[^\t]*")+')

_MAX_LISTED = 20
_MIN_TO_JUDGE = 5
_MAX_GRADES = 21  # a scale from 0 to 10 in halves
_MIN_TEXTS_PER_NUMBER = 5
_MAX_UNSEEN = 0.2
_NUMBER = re.compile(r"[-+\u2212]?[$€£]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)? ?%?")


class LabelledText(NamedTuple):
    label: str
    text: str


def read_labelled(path: str | Path) -> list[LabelledText]:
    """A *.csv follows CSV's quoting. In any other file, quotes are plain characters, unless every cell has them."""
    content = read_text(path)
    rows = (line.strip() for line in content.split("\n") if line.strip() and not _is_comment(line, "\t"))
    is_csv = Path(path).suffix.lower() == ".csv" or all(map(_QUOTED_CELLS.fullmatch, rows))
    lines = _without_empty_columns(list(_filled(_csv_records(path, content) if is_csv else _tab_records(content))))
    records = [record for record in lines if not record.is_comment]
    columns = _named_columns(records)
    # Files that were joined repeat their header, which would become a class.
    body = [record for record in records if not columns or _headings(record) != _headings(records[0])]
    if not body:
        raise InputError(f"{path} holds no labelled texts")
    if len(records[0].cells) == 1:
        raise InputError(f"{path}:{records[0].line}: {_one_column(records, is_csv)}")
    width = len(records[0].cells) if columns else 2
    # In label<TAB>text, a later tab belongs to the text, unless every line has one: that is a third column.
    tabs_are_text = not is_csv and width == 2 and any(len(record.cells) == 2 for record in records)
    label_column, text_column = columns or (0, 1)
    if text_column == 0:
        body = _with_texts_like_comments(body, lines, label_column)
    texts, spellings = [], dict[str, str]()
    for line, cells, _ in body:
        if tabs_are_text and text_column == 1:
            cells = [cells[0], "\t".join(cells[1:])]
        if len(cells) > width:
            fix = "quote a text that holds the delimiter, or " * is_csv + "head the columns label and text"
            raise InputError(f"{path}:{line}: expected {width} columns, found {len(cells)}; {fix}")
        label, text = (cells[column].strip() if column < len(cells) else "" for column in (label_column, text_column))
        if not (label and text):
            layout = "label,text" if is_csv else "label<TAB>text"
            raise InputError(f"{path}:{line}: expected {layout}, but the {'text' if label else 'label'} is missing")
        if "\n" in cells[text_column]:  # a rendered chat may end in a line break, which is then its last token
            text = cells[text_column]
        spelling = spellings.setdefault(loosely(label), label)
        if unicodedata.normalize("NFC", spelling) != unicodedata.normalize("NFC", label):
            raise InputError(f"{path}:{line}: the label {label!r} is written {spelling!r} on an earlier line")
        # Spreadsheets quote a text that holds a tab or quotes, and double those, also between tabs.
        if not is_csv and ('""' in text or "\t" in text) and _QUOTED_CELL.fullmatch(text):
            text = text[1:-1].replace('""', '"')
        texts.append(LabelledText(spelling, text))
    if _are_tagged_words(texts, body, lines):
        raise InputError(
            f"{path} seems to hold sentences with one tagged word on each line, and each word would be read without "
            "its sentence; convert it to CoNLL-U, or remove the blank lines if the words are texts of their own"
        )
    if doubt := _column_problem(texts, records[0].cells[text_column] if columns else None):
        raise InputError(f"{path} {doubt}")
    return texts


def require_classes(path: str | Path, labelled: Sequence[tuple[str, str]]) -> None:
    """Refuses training labels, given with their texts, that are row numbers, ids or measurements."""
    pairs = set(zip((label for label, _ in labelled), first_copies(text for _, text in labelled), strict=True))
    sizes = Counter(label for label, _ in pairs)
    numbers = [label for label in sizes if _NUMBER.fullmatch(label)]
    are_numbers = len(numbers) > 0.9 * len(sizes)  # a few may be marks for a missing value
    is_alone = len(pairs) >= _MIN_TO_JUDGE and 2 * list(sizes.values()).count(1) > len(pairs)
    # Many classes are often numbered, but from 0 or 1, and each then has several texts.
    are_codes = all(label.isdecimal() and float(label) < 2 * len(sizes) for label in numbers)
    are_filled = len(pairs) >= _MIN_TEXTS_PER_NUMBER * len(sizes)
    if is_alone or (are_numbers and len(sizes) > _MAX_GRADES and not (are_codes and are_filled)):
        kind = "row numbers or measurements" if are_numbers else "ids or texts"
        fix = "group measurements into a few named classes" if are_numbers else "put the label first"
        raise InputError(
            f"{path} has {len(sizes):,} different labels for {len(pairs):,} texts ({listed(sizes, 3)}), which look "
            f"like {kind} and not like classes; head the column of classes label, or {fix}"
        )


def require_like_classes(path: str | Path, test: Sequence[str], train: Sequence[str]) -> None:
    """Refuses test labels that name training's classes in another way. A few new classes are merely missed."""
    known, spellings = set(train), set(map(loosely, set(train)))
    unseen = [label for label in test if label not in known]
    are_renamed = len(unseen) > _MAX_UNSEEN * len(test) and not known <= set(test)
    if are_renamed or any(loosely(label) in spellings for label in set(unseen)):
        raise InputError(
            f"{path} has the labels {listed(sorted(set(test)))}, but training has {listed(sorted(known))}; "
            "write each class the same way in both files"
        )


def listed(labels: Iterable[object], most: int = _MAX_LISTED) -> str:
    names = [str(label)[:40] for label in labels]
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


class _Record(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool = False  # by how its line starts


def _one_column(records: list[_Record], is_csv: bool) -> str:
    expected = f"expected {'label,text' if is_csv else 'label<TAB>text'}, but"
    if any(len(record.cells) > 1 for record in records):
        return f"{expected} the first line has one column; if it is a title, remove it or start it with '# '"
    has_commas = not is_csv and all(re.search("[,;]", record.cells[0]) for record in records)
    fix = "; if commas or semicolons part its columns, name it .csv" if has_commas else ""
    return f"{expected} the file has one column{fix}"


def _with_texts_like_comments(body: list[_Record], lines: list[_Record], label_column: int) -> list[_Record]:
    """Where the text comes first, it may start with "# ". Such a row is told from a comment by its label."""
    labels = {cell.strip() for record in body for cell in record.cells[label_column : label_column + 1]}
    comments = (record for record in lines if record.is_comment and len(record.cells) > label_column)
    return sorted([*body, *(record for record in comments if record.cells[label_column].strip() in labels)])


def _are_tagged_words(texts: list[LabelledText], body: list[_Record], lines: list[_Record]) -> bool:
    """Whether single words come in blocks between blank lines, with several labels in a block."""
    words = [len(own.text) <= _MAX_WORD_LENGTH and " " not in own.text for own in texts]
    if sum(words) < 0.9 * len(texts):
        return False
    # Within a block, the count of blank lines so far stays the same.
    blanks_before = {record.line: record.line - place for place, record in enumerate(lines)}
    blocks: dict[int, set[str]] = {}
    for record, own in zip(body, texts, strict=True):
        blocks.setdefault(blanks_before[record.line], set()).add(own.label)
    mixed = sum(len(labels) > 1 for labels in blocks.values())
    return mixed >= max(_MIN_SENTENCES, len(blocks) / 10) and len(texts) <= _MAX_SENTENCE_WORDS * len(blocks)


def _column_problem(texts: list[LabelledText], text_heading: str | None) -> str | None:
    """Why the columns may not be what they were taken for."""
    counts, (first, *others) = Counter(own.label for own in texts), texts
    if text_heading is None and len(counts) > 2 * len({own.text for own in texts}):
        return "seems to have the text first; put the label first, or head the columns text and label"
    if others and others[-1].text.casefold() in _TOTALS and counts[others[-1].label] == 1:
        return f"seems to end with a spreadsheet's sum, {others[-1].text!r} and {others[-1].label!r}; remove that row"
    if _heading(text_heading or "") not in _TEXT_HEADINGS and all(own.text.isdecimal() for own in texts):
        return "has only numbers where the texts should be; head the columns label and text"
    is_alone = counts.pop(first.label) == 1 and min(counts.values(), default=0) > 1
    if text_heading is None and is_alone and " " not in first.text and any(" " in own.text for own in others):
        return f"seems to start with a header, {first.label!r} and {first.text!r}; head the columns label and text"
    return None


def _heading(cell: str) -> str:
    return cell.strip(' "').lower()


def _headings(record: _Record) -> list[str]:
    return list(map(_heading, record.cells))


def _tab_records(content: str) -> Iterator[_Record]:
    lines = enumerate(content.split("\n"), start=1)
    return (_Record(number, line.split("\t"), _is_comment(line, "\t")) for number, line in lines)


def _is_comment(line: str, delimiter: str) -> bool:
    """A hashtag with a cell after it is none."""
    start = line.strip(" \n").rstrip(delimiter + " ")
    return start.startswith("# ") or (start.startswith("#") and delimiter not in start)


def _csv_records(path: str | Path, content: str) -> Iterator[_Record]:
    content = _SEPARATOR_LINE.sub("", content)
    first = next((line for line in content.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    # The first column is a label or a heading, so the first delimiter to appear is the file's.
    delimiter = next((character for character in first if character in _CSV_DELIMITERS), ",")
    lines = enumerate(io.StringIO(content), start=1)
    for number, line in lines:
        if _is_comment(line, delimiter):  # a quote in a comment opens no cell that runs on
            yield _Record(number, line.strip().split(delimiter), is_comment=True)
            continue
        rest = (later for _, later in lines)  # for a cell that runs over several lines
        unpadded = line if line.count('"') % 2 else line.rstrip()
        reader = csv.reader(chain([unpadded], rest), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield _Record(number, next(reader))
        except csv.Error as error:
            fix = "a quote inside a text is written twice"
            raise InputError(f"{path}:{number}: not valid CSV ({error}); {fix}") from None


def _filled(records: Iterator[_Record]) -> Iterator[_Record]:
    """Without blank lines, and the empty cells that spreadsheets leave at the end of a row."""
    for record in records:
        while record.cells and not record.cells[-1].strip():
            record.cells.pop()
        if record.cells:
            yield record


def _without_empty_columns(records: list[_Record]) -> list[_Record]:
    rows = (record.cells for record in records if not record.is_comment)
    used = sorted({column for cells in rows for column, cell in enumerate(cells) if cell.strip()})
    return [own._replace(cells=[own.cells[column] for column in used if column < len(own.cells)]) for own in records]


def _named_columns(records: list[_Record]) -> tuple[int, int] | None:
    """Where the label and the text are, if the first record is a header."""
    names = _headings(records[0]) if records else []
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
    rows = (record.cells for record in records[1:] if record.cells != records[0].cells)
    if any(cells[known : known + 1] == [records[0].cells[known]] for cells in rows):
        return None
    return (known, 1 - known) if text is None else (1 - known, known)


def loosely(label: str) -> str:
    """The same for labels that are surely meant as one class, such as Good and good, or 1 and 1.0."""
    return re.sub(r"(?<=\w)\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
