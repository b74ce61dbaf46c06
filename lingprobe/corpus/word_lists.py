"""Files with a word or a phrase on each line."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lingprobe.corpus.text_files import read_text
from lingprobe.errors import InputError

_COMMENT = r"#+(\s|$)"  # a hashtag is an entry
# A list on one line, or a spreadsheet's row, would pass for one strange phrase.
_SEVERAL_CELLS = re.compile(r'".*"|.*[,;]|.*\D[,;] ?[\d.]+|(.*[^\d][,;]){2}.*')


class Entry(NamedTuple):
    place: str  # the file and the line
    text: str
    rest: str  # whatever follows a tab


def read_entries(path: str | Path, comment: str = _COMMENT) -> Iterator[Entry]:
    """Without blank lines, and those that start with the pattern `comment`."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        text, _, rest = line.strip().partition("\t")
        if not text or re.match(comment, text):
            continue
        if _SEVERAL_CELLS.fullmatch(text) and re.search(r"\w", text):
            raise InputError(f"{path}:{number}: write one entry on each line, unquoted, and any weight after a tab")
        yield Entry(f"{path}:{number}", tidy(text), rest)


def tidy(entry: str) -> str:
    """With composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", entry).split())
