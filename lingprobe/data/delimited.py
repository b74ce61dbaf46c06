"""CSV and TSV files, as people and spreadsheets save them. pandas splits the cells, and each stays the text it was."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING

from lingprobe.utils.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_CSV_DELIMITERS = ",;\t"
_SEPARATOR_LINE = re.compile(r'\A"?sep=.?"?[,; ]*$', re.MULTILINE)  # a hint that Excel reads
_QUOTED = r'"(?:[^"]++|"")*+"'
_MAX_TITLE_LINES = 10
_MOSTLY = 0.9

GIVEN_SPLIT = "SentEval's split"  # a column that needs no naming
_SENTEVAL_SPLITS = {"tr": "train", "va": "train", "te": "test"}
_NAME_THEM = "head the columns, and name them with --text-column and --label-column"


def read_delimited(
    path: str | Path, content: str, texts: Collection[str], others: Collection[str], named: Collection[str]
) -> tuple[DataFrame, list[int]]:
    """The rows under their header, indexed by their lines; and for each, a number that changes after a blank line.

    A header is known by the names that a text's column and any other may have, all in lower case. `named` are those
    that the user gave. A file without one is `label, text`, or is laid out as CoLA or SentEval is.
    """
    content, known = _SEPARATOR_LINE.sub("", content), {*texts, *others}
    is_csv = Path(path).suffix.lower() == ".csv"
    delimiter, heading = _first_heading(content, _CSV_DELIMITERS if is_csv else "\t", known)
    content = _without_comments(content, delimiter, len(heading) if heading and heading[0] in texts else 0)
    rows = _cells(path, content, delimiter, quoted=is_csv or _is_quoted_tsv(content))
    if rows.empty:
        raise InputError(f"{path} holds no rows")
    widths = (rows != "").mul(list(range(1, rows.shape[1] + 1))).max(axis=1)
    place = _header_place(rows, known)
    if named and all(map(str.isdecimal, named)) and not set(named) <= set(rows.iloc[0]):
        return rows.set_axis([str(number + 1) for number in range(rows.shape[1])], axis=1), []
    if place is None and not named and (names := _headless_names(path, rows, widths.tolist(), is_csv)):
        body = rows.replace({rows.columns[0]: _SENTEVAL_SPLITS}) if names[0] == GIVEN_SPLIT else rows
    else:
        header, body = rows.iloc[place or 0], rows.iloc[(place or 0) + 1 :]
        names = header.tolist()[: widths.iloc[place or 0]]
        # Files that were joined repeat their header, which would become a class.
        body = body[(body.map(str.casefold) != header.map(str.casefold)).any(axis=1)]
    if len(long := body.index[widths[body.index] > len(names)]):
        if is_csv or len(names) != 2 or names[1].casefold() not in texts or widths[body.index].min() > 2:
            fix = "quote a text that holds the delimiter, or " * is_csv + _NAME_THEM
            raise InputError(f"{path}:{long[0]}: expected {len(names)} columns, found {widths[long[0]]}; {fix}")
        body = body.copy()  # in label<TAB>text, a later tab belongs to the text
        body.iloc[:, 1] = [_unquoted("\t".join(cells).strip()) for cells in body.iloc[:, 1:].to_numpy()]
    blocks = [line - place for place, line in enumerate(rows.index) if line in body.index]
    return body.iloc[:, : len(names)].set_axis(names, axis=1), blocks


def _first_heading(content: str, delimiters: str, known: Collection[str]) -> tuple[str, list[str]]:
    """The delimiter, and the cells of the first line that has a known name, if any has."""
    filled = (line for line in io.StringIO(content) if line.strip(_CSV_DELIMITERS + ' "\n'))
    lines = list(islice((line for line in filled if not re.match(r"\s*#+\s", line)), _MAX_TITLE_LINES))
    for line in lines:
        for delimiter in delimiters:
            cells = [cell.strip(' "\n').casefold() for cell in line.split(delimiter)]
            if len(cells) > 1 and any(cell in known for cell in cells):
                return delimiter, list(filter(None, cells))
    # The first column is then a label or a heading, so the first delimiter to appear is the file's.
    start = re.sub(_QUOTED, "", "".join(lines[:1]))
    return next((character for character in start if character in delimiters), delimiters[0]), []


def _quoted_cell(delimiter: str) -> str:
    return rf"(?:^|(?<={delimiter})) *({_QUOTED}) *(?={delimiter}|$)"


def _without_comments(content: str, delimiter: str, text_first_width: int) -> str:
    """They become blank lines. Where the text comes first, a line with all its cells is a row, however it starts."""

    def kept(match: re.Match[str]) -> str:
        line = match["comment"]
        if line is None:
            return match[0]
        cells = re.sub(_QUOTED, "x", line).strip().rstrip(delimiter + " ").split(delimiter)
        is_hashtag = len(cells) > 1 and not cells[0].startswith("# ")
        # Prose has a space after its commas.
        is_row = text_first_width > 1 and 1 < len(cells) <= text_first_width and not cells[1].startswith(" ")
        return line if is_hashtag or is_row else ""

    return re.sub(rf"(?m)(?P<comment>^[ \t]*#.*)|{_quoted_cell(delimiter)}", kept, content)


def _is_quoted_tsv(content: str) -> bool:
    """Quotes are plain characters between tabs, unless all of them stand as a spreadsheet or pandas puts them."""
    pattern = re.compile(_quoted_cell("\t"), re.MULTILINE)
    cells, rest = pattern.findall(content), pattern.sub("", content)
    lines = [line for line in content.split("\n") if line.strip()]
    if not cells or '"' in rest:
        return False
    if not pattern.sub("", lines[0]).strip():
        return True
    if any("\n" in cell for cell in cells) and len({line.count("\t") for line in lines}) == 1:
        return False  # a quote that opens one text, and another that closes a later one
    reasons = '["\t\n]' if "," in rest else '[,"\t\n]'
    return all(re.search(reasons, cell[1:-1]) for cell in cells)


def _cells(path: str | Path, content: str, delimiter: str, quoted: bool) -> DataFrame:
    """Without padding, and without empty rows and columns."""
    from pandas import DataFrame, read_csv

    if (nul := content.find("\0")) >= 0:  # pandas would end the cell there
        raise InputError(f"{path}:{content.count(chr(10), 0, nul) + 1}: not UTF-8 text; save the file as UTF-8")
    if not content.strip():
        return DataFrame()
    # pandas tells neither a row's line nor of a stray quote. With the quoted cells taken out, each row is one line.
    bare = re.sub(f"(?m){_quoted_cell(delimiter)}", lambda cell: "\r" * cell[0].count("\n"), content)
    records = (bare if quoted else content).removesuffix("\n").split("\n")
    lines = list(accumulate((1 + record.count("\r") for record in records), initial=1))
    for line, record in zip(lines, records if quoted else (), strict=False):
        if re.search(f'(?:^|{delimiter}) *"', record):
            raise InputError(f"{path}:{line}: not valid CSV; a quoted text needs a last quote, and any inside it twice")
    rows = read_csv(
        io.StringIO("\n" + content.removesuffix("\n") + "\n"),
        sep=delimiter,
        header=None,
        names=range(max(record.count(delimiter) for record in records) + 1),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=quoted,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    # A rendered chat may end in a line break, which is then its last token.
    rows = rows.iloc[1:].map(lambda cell: cell if "\n" in cell else cell.strip()).set_axis(lines[:-1])
    filled = rows != ""
    rows = rows.loc[filled.any(axis=1), filled.any(axis=0)]
    return rows if quoted else rows.map(_unquoted)


def _unquoted(cell: str) -> str:
    """A doubled quote or a tab shows that a spreadsheet added the outer ones."""
    is_wrapped = ('""' in cell or "\t" in cell) and re.fullmatch(_QUOTED, cell)
    return cell[1:-1].replace('""', '"') if is_wrapped else cell


def _header_place(rows: DataFrame, known: Collection[str]) -> int | None:
    """Under any title. A familiar word is a heading only if it is not also a value, as in a class named "review"."""
    most = 0
    for place, cells in enumerate(rows.head(_MAX_TITLE_LINES).to_numpy()):
        filled, others = sum(map(bool, cells)), rows[(rows != cells).any(axis=1)]
        names = [column for column, cell in enumerate(cells) if cell.casefold() in known]
        is_heading = len(names) > 1 or any(cells[column] not in others.iloc[:, column].tolist() for column in names)
        if is_heading and filled > most and (filled > 1 or rows.shape[1] == 1 or not cells[0]):
            return place
        if (most := max(most, filled)) == rows.shape[1]:
            break
    return None


def _headless_names(path: str | Path, rows: DataFrame, widths: list[int], is_csv: bool) -> list[str]:
    """Empty if the first row is taken for a header after all, whose names an error will list."""
    count, first = rows.shape[1], rows.iloc[0].tolist()
    if count == 1:
        if is_csv and first[0].isidentifier() and rows.iloc[1:, 0].str.contains(" ").mean() >= _MOSTLY:
            fix = "name it with --text-column, or if it is a text, put the header 'text' above it"
            raise InputError(f"{path} seems to start with a header, {first[0]!r}; {fix}")
        return ["text"]
    if widths[0] == 1:
        raise InputError(f"{path}:{rows.index[0]}: one column only; if it is a title, remove it or start it with '# '")
    if count > 2 and set(rows.iloc[:, 0]) <= set(_SENTEVAL_SPLITS):
        return [GIVEN_SPLIT, "label", *map(str, range(3, count)), "text"]
    if count == 4 and set(rows.iloc[:, 1]) <= {"0", "1"} and rows.iloc[:, 2].str.fullmatch(r"[*?#%!]*").all():
        return ["source", "label", "judgement", "text"]  # CoLA
    if widths[0] > 2 and (is_csv or 2 not in widths):
        return []
    counts = rows.iloc[:, 0].value_counts()
    is_alone = counts.pop(first[0]) == 1 and len(counts) and counts.min() > 1
    if is_alone and " " not in first[1] and rows.iloc[:, 1].str.contains(" ").any():
        raise InputError(
            f"{path} seems to start with a header, {first[0]!r} and {first[1]!r}; name its columns with "
            "--text-column and --label-column"
        )
    return ["label", "text"]
