"""From a table's columns to texts, chats or lists of words, with their labels, targets, groups and split."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

from lingprobe.data.conll2003 import DOCUMENT
from lingprobe.data.delimited import GIVEN_SPLIT
from lingprobe.data.sentence import Chat, Sentence, first_copies, from_words, whole_text
from lingprobe.data.tables import LABEL_NAMES, TEXT_NAMES, Columns, Data, Table, listed, read_table
from lingprobe.defaults import TEXT_TASK
from lingprobe.utils.errors import InputError

_TOTALS = ("total", "total:", "grand total", "sum")
_MAX_WORD_LENGTH, _MAX_SENTENCE_WORDS, _MIN_SENTENCES = 20, 100, 3
_MIN_TO_JUDGE = 5
_MAX_GRADES = 21  # a scale from 0 to 10 in halves
_MIN_TEXTS_PER_NUMBER = 5
_MAX_UNSEEN = 0.2
_NUMBER = re.compile(r"[-+\u2212]?[$€£]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)? ?%?")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|content)\1\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(?:0,\d+|\d{4,},\d+|\d*,(?:\d{1,2}|\d{4,}))(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class LabelledSet:
    """Each list has an entry for each row of the table."""

    table: Table
    text_column: str
    sentences: list[Sentence]  # a text that is labelled as a whole is one long word
    labels: dict[str, list[list[Any]]]  # by task: each word's class, as a string, or its number
    columns: dict[str, str]  # of each task
    groups: list[str] | None
    held: list[bool] | None  # by the split column
    per_word: bool

    def classes(self, task: str) -> list[str]:
        """Of each word in turn. Empty for a task of numbers."""
        return [label for own in self.labels[task] for label in own if isinstance(label, str)]


class LabelledText(NamedTuple):
    label: str
    text: str


def read_labelled(data: Data) -> list[LabelledText]:
    """The plain case: whole texts with one class each, in columns of the usual names."""
    found = read_set(data, "data", Columns())
    return [
        LabelledText(*pair) for pair in zip(found.classes(TEXT_TASK), (s.text for s in found.sentences), strict=True)
    ]


def read_set(data: Data, name: str, columns: Columns) -> LabelledSet:
    """A set may lack the group column, which another may have."""
    table = read_table(data, name, columns)
    text_column, tasks = _choose_columns(table, columns)
    texts = read_texts(table, text_column)
    cells = {task: table.cells(column) for task, column in tasks.items()}
    if are_words(texts):
        cells = {task: parsed_lists(own) for task, own in cells.items()}
    per_word = are_words(texts) and any(isinstance(cell, list | tuple) for own in cells.values() for cell in own)
    sentences = sentences_of(table, texts, columns.role, per_word)
    if per_word and DOCUMENT in table.names:
        for sentence, document in zip(sentences, table.cells(DOCUMENT), strict=True):
            sentence.document = document
    labels = {}
    for task, column in tasks.items():
        rows = list(_by_word(table, column, cells[task], sentences, per_word))
        labels[task] = _numbers(table, column, rows) if task.startswith("target:") else _classes(table, column, rows)
    group = columns.group and table.find([columns.group], "--group-column")
    groups = (
        None if group is None else [_loosely(_spelled(table, group, *pair)) for pair in enumerate(table.cells(group))]
    )
    split = table.require(columns.split, "--split-column") if columns.split else table.find([GIVEN_SPLIT], "")
    held = None if split is None else _held(table, split)
    found = LabelledSet(table, text_column, sentences, labels, tasks, groups, held, per_word)
    if table.blocks and not per_word:
        _require_plain_rows(found)
    return found


def _usual(table: Table, ranks: Sequence[Sequence[str]], flag: str, taken: Sequence[str]) -> str | None:
    free = {name.casefold() for name in table.names} - {name.casefold() for name in taken}
    return next(filter(None, (table.find([name for name in rank if name in free], flag) for rank in ranks)), None)


def find_text_column(table: Table, name: str | None, taken: Sequence[str] = ()) -> str:
    """`taken` are the columns that hold something else. If only one other is left, it is the text's."""
    if name is not None:
        return table.require(name, "--text-column")
    if found := _usual(table, TEXT_NAMES, "--text-column", taken):
        return found
    others = {own.casefold() for own in (*taken, *sum(LABEL_NAMES, ()))}
    left = [own for own in table.names if own.casefold() not in others]
    if len(left) == 1 and not all(str(cell).isdecimal() for cell in table.cells(left[0])):
        return left[0]
    raise InputError(f"{table.origin} has no column of texts among {listed(table.names)}; name one with --text-column")


def _choose_columns(table: Table, columns: Columns) -> tuple[str, dict[str, str]]:
    """The text's, and each task's."""
    labels = {name: table.require(name, "--label-column") for name in columns.labels}
    tasks = {f"{TEXT_TASK}:{name}" if len(labels) > 1 else TEXT_TASK: own for name, own in labels.items()}
    tasks |= {f"target:{name}": table.require(name, "--target-column") for name in columns.targets}
    text = find_text_column(table, columns.text, [*columns.labels, *columns.targets])
    if text in tasks.values():
        raise InputError(f"{table.origin}: the column {text!r} cannot be both --text-column and what is predicted")
    if tasks:
        return text, tasks
    taken = {own.casefold() for own in (text, *columns.named)}
    left = [own for own in table.names if own.casefold() not in taken]
    label = _usual(table, LABEL_NAMES, "--label-column", [text]) or (
        left[0] if len(table.names) == 2 and left else None
    )
    if label is None:
        has_commas = len(table.names) == 1 and all(re.search("[,;]", str(cell)) for cell in table.cells(text))
        fix = "name one with --label-column, or one of numbers with --target-column"
        fix = "if commas or semicolons part its columns, name it .csv" if has_commas else fix
        raise InputError(f"{table.origin} has no column of labels among {listed(table.names)}; {fix}")
    return text, {TEXT_TASK: label}


def parsed_lists(cells: list[Any]) -> list[Any]:
    """A CSV file holds a list as its JSON or its repr. Unless every filled cell is one, they stay text."""
    parsed = []
    for cell in cells:
        is_empty = cell is None or (isinstance(cell, str) and not cell)
        parsed.append(cell if is_empty else _parsed_list(cell))
        if parsed[-1] is None and not is_empty:
            return cells
    return parsed


def _parsed_list(cell: Any) -> list[Any] | None:
    if not (isinstance(cell, str) and (cell := cell.strip()).startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy writes no commas, and Python would join its words.
        if isinstance(found := ast.literal_eval(cell), list) and (repr(found) == cell or _MESSAGES.match(cell)):
            return found
    return None


def read_texts(table: Table, column: str) -> list[Any]:
    """Each is a string, a list of words or a list of messages."""
    cells = table.cells(column)
    parsed = parsed_lists(cells)
    if all(isinstance(own[0], str | Mapping) for own in parsed if isinstance(own, list) and own):
        cells = parsed
    if 2 * sum(isinstance(cell, str) and bool(_MESSAGES.match(cell)) for cell in cells) > len(cells):
        row = next((row for row, cell in enumerate(cells) if cell and _parsed_list(cell) is None), 0)
        raise InputError(
            f"{table.place(row)}: the column {column!r} holds lists of messages, but this cell is not one in JSON; "
            "mend it, save the table as JSON Lines, or name another column with --text-column"
        )
    for row, cell in enumerate(cells):
        if cell is None or (not cell.strip() if isinstance(cell, str) else isinstance(cell, list | tuple) and not cell):
            raise _missing(table, column, row, "text", "--text-column")
        kinds = (
            {isinstance(own, str) for own in cell} if isinstance(cell, list | tuple) else {isinstance(cell, str | Real)}
        )
        if kinds != {True} and not (isinstance(cell, list | tuple) and all(isinstance(own, Mapping) for own in cell)):
            raise InputError(
                f"{table.place(row)}: the column {column!r} must hold a string, a list of words or a list of "
                "messages; name another with --text-column"
            )
    return [list(cell) if isinstance(cell, list | tuple) else str(cell) for cell in cells]


def are_words(texts: Sequence[Any]) -> bool:
    return all(isinstance(own, list) and isinstance(own[0], str) for own in texts)


def sentences_of(table: Table, texts: list[Any], role: str, per_word: bool) -> list[Sentence]:
    """Lists of words are read word by word if `per_word`, and like all else as a whole if not."""

    def sentence(row: int, text: Any) -> Sentence:
        if isinstance(text, str):
            return whole_text(text)
        if isinstance(text[0], str):
            return from_words(text) if per_word else whole_text(" ".join(text), markup=False)
        chat = Chat([_message(table.place(row), own) for own in text], role, table.place(row))
        if not any(chat.messages[number]["content"].strip() for number in chat.pooled):
            whose = "last message" if role == "last" else "message" if role == "all" else f"{role} message"
            raise InputError(f"{chat.place}: the chat has no {whose} with any content; remove it, or change --role")
        return whole_text("\n".join(f"{own['role']}: {own['content']}" for own in chat.messages), chat=chat)

    sentences = [sentence(row, text) for row, text in enumerate(texts)]
    for row, own in enumerate(sentences):
        if half := _SURROGATE.search(own.text):  # JSON can hold one, and no tokenizer can
            raise InputError(f"{table.place(row)}: the text holds half of a character, {half[0]!a}; remove that")
    return sentences


def _message(place: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet gives every message the keys of all, and lists as arrays."""
    message = {key: own.tolist() if hasattr(own, "tolist") else own for key, own in given.items() if own is not None}
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(own, Mapping) and own.get("type") == "text" for own in content):
        content = "".join(str(own.get("text") or "") for own in content)
    if not (isinstance(message.get("role"), str) and "content" in given and isinstance(content, str)):
        raise InputError(f'{place}: each message needs a "role" and a "content" that are text, unlike {given!r:.60}')
    return message | {"content": content}


def _missing(table: Table, column: str, row: int, what: str, flag: str) -> InputError:
    fix = f"fill it in, remove the row, or name another column with {flag}"
    return InputError(f"{table.place(row)}: the {what} is missing from the column {column!r}; {fix}")


def _by_word(
    table: Table, column: str, cells: list[Any], sentences: list[Sentence], per_word: bool
) -> Iterator[list[Any]]:
    for row, (cell, sentence) in enumerate(zip(cells, sentences, strict=True)):
        if not isinstance(cell, list | tuple):
            yield [cell] * len(sentence.words)
        elif not per_word:
            fix = "give a list of words as --text-column, or one label as --label-column"
            raise InputError(f"{table.place(row)}: the column {column!r} holds a list, but the text is no list; {fix}")
        elif len(cell) != len(sentence.words):
            counts = f"{len(cell)} labels for {len(sentence.words)} words"
            raise InputError(f"{table.place(row)}: the column {column!r} has {counts}; check --label-column")
        else:
            yield list(cell)


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell)) or not str(cell).strip()


def _spelled(table: Table, column: str, row: int, cell: Any, what: str = "group") -> str:
    """A whole number is the same class in a column of floats."""
    if _is_missing(cell):
        raise _missing(table, column, row, what, f"--{what}-column")
    return unicodedata.normalize(
        "NFC", str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    )


def _classes(table: Table, column: str, rows: list[list[Any]]) -> list[list[Any]]:
    labels = [[_spelled(table, column, row, cell, "label") for cell in own] for row, own in enumerate(rows)]
    first_rows = {label: row for row, own in reversed(list(enumerate(labels))) for label in own}
    spellings: dict[str, str] = {}
    for label in sorted(first_rows, key=first_rows.__getitem__):
        if (spelling := spellings.setdefault(_loosely(label), label)) != label:
            place = table.place(first_rows[label])
            raise InputError(f"{place}: the label {label!r} is written {spelling!r} on an earlier row of {column!r}")
    return labels


def _numbers(table: Table, column: str, rows: list[list[Any]]) -> list[list[Any]]:
    """A comma is a decimal one only if some number shows that: 1,234 alone could be either."""
    written = [cell.strip() for own in rows for cell in own if isinstance(cell, str)]
    has_commas = any(map(_DECIMAL_COMMA.fullmatch, written)) and not any("." in cell for cell in written)

    def number(row: int, cell: Any) -> float:
        if _is_missing(cell):
            raise _missing(table, column, row, "target", "--target-column")
        text = cell.replace("\u2212", "-").replace(",", "." if has_commas else ",") if isinstance(cell, str) else cell
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value := float(text)):
                return value
        fix = "write it as in 1234.5, or give classes as --label-column and not as --target-column"
        raise InputError(f"{table.place(row)}: {cell!r:.40} in the column {column!r} is not a plain number; {fix}")

    return [[number(row, cell) for cell in own] for row, own in enumerate(rows)]


def _held(table: Table, column: str) -> list[bool]:
    """A column such as is_test may say true or false."""
    sides = {"train": False, "test": True}
    if len(named := sides.keys() & re.split(r"[\W_]+", column.casefold())) == 1:
        sides |= dict.fromkeys(("true", "1"), "test" in named) | dict.fromkeys(("false", "0"), "train" in named)
    values = [_spelled(table, column, row, cell, "split").casefold() for row, cell in enumerate(table.cells(column))]
    for row in (row for row, value in enumerate(values) if value not in sides):
        problem = f"the column {column!r} of --split-column must say train or test, not {values[row]!r}"
        raise InputError(f"{table.place(row)}: {problem}")
    return [sides[value] for value in values]


def _require_plain_rows(found: LabelledSet) -> None:
    """Two things that a spreadsheet can hold would pass for labelled texts."""
    table, labels = found.table, [own[0] for own in next(iter(found.labels.values()))]
    texts = [own.text for own in found.sentences]
    says_total = any(own.casefold() in _TOTALS for own in (table.frame.iat[-1, 0], texts[-1]))
    if says_total and len(texts) > 1 and labels.count(labels[-1]) == 1:
        raise InputError(f"{table.place(-1)}: this seems to be a spreadsheet's sum; remove the row")
    blocks = [{labels[row] for row in run} for _, run in groupby(range(len(texts)), table.blocks.__getitem__)]
    are_mixed = sum(len(own) > 1 for own in blocks) >= max(_MIN_SENTENCES, len(blocks) / 10)
    words = sum(len(text) <= _MAX_WORD_LENGTH and " " not in text for text in texts)
    if are_mixed and words >= 0.9 * len(texts) and len(texts) <= _MAX_SENTENCE_WORDS * len(blocks):
        raise InputError(
            f"{table.origin} seems to hold sentences with one tagged word on each line; save it as CoNLL-2003 columns, "
            "parted by spaces, or remove the blank lines if the words are texts of their own"
        )


def require_classes(origin: str, labelled: Sequence[tuple[str, str]], column: str = TEXT_TASK) -> None:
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
        fix = "probe for measurements with --target-column" if are_numbers else "put the label first"
        raise InputError(
            f"{origin} has {len(sizes):,} different labels for {len(pairs):,} texts in the column {column!r} "
            f"({listed(sorted(sizes), 3)}), which look like {kind}; name a column of classes with --label-column, "
            f"or {fix}"
        )


def spelled_like(other: LabelledSet, first: LabelledSet) -> LabelledSet:
    """Each format has its own way with truth values: true, True or TRUE."""
    labels = {}
    for task, rows in other.labels.items():
        known = {key: own for own in set(first.classes(task)) if (key := _loosely(own)) in ("true", "false")}
        spellings = {own: known.get(_loosely(own), own) for own in set(other.classes(task))}
        labels[task] = [[spellings.get(label, label) for label in row] for row in rows]
    return replace(other, labels=labels)


def require_like_classes(test: LabelledSet, train: LabelledSet, task: str, strictly: bool) -> None:
    """Refuses labels that name training's classes in another way. Unless `strictly`, a few new ones are just missed."""
    labels, known = test.classes(task), set(train.classes(task))
    unseen, spellings = [label for label in labels if label not in known], set(map(_loosely, known))
    are_renamed = len(unseen) > _MAX_UNSEEN * len(labels) and not known <= set(labels)
    if (strictly and unseen) or are_renamed or any(_loosely(label) in spellings for label in set(unseen)):
        row = next(row for row, own in enumerate(test.labels[task]) if unseen[0] in own)
        raise InputError(
            f"{test.table.place(row)}: the column {test.columns[task]!r} has the labels {listed(sorted(set(labels)))}, "
            f"but {train.table.origin} has {listed(sorted(known))}; write each class the same way in both, or name "
            "another column with --label-column"
        )


def in_class_order(classes: Sequence[str]) -> list[str]:
    """Sorted, as numbers if they all are. Of two, the later is the positive one."""
    are_numbers = all(re.fullmatch(r"[-+]?\d+(\.\d+)?", own) for own in classes)
    return sorted(classes, key=lambda own: (float(own) if are_numbers else 0, own))


def _loosely(label: str) -> str:
    """The same for labels that are surely meant as one class, such as Good and good, or 1 and 1.0."""
    return re.sub(r"(?<=\w)\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
