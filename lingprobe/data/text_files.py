"""Users' text files: their lines, comments and entries. Any failure names the file and the line."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lingprobe.utils.errors import InputError

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#+(?:[ \t].*)?$\n?")
_JSON_COMMENT = re.compile(r"(?m)^[ \t]*(?:#|//).*")

_ENTRY_COMMENT = r"#+(\s|$)"  # a hashtag is an entry
# A list on one line, or a spreadsheet's row, would pass for one strange phrase.
_SEVERAL_CELLS = re.compile(r'".*"|.*[,;]|.*\D[,;] ?[\d.]+|(.*[^\d][,;]){2}.*')


def read_text(path: str | Path) -> str:
    try:
        # Files that were joined have a byte-order mark at the start of each.
        return Path(path).read_text(encoding="utf-8-sig").replace("\n\ufeff", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error


def read_lines(path: str | Path) -> list[str]:
    """The lines that are neither blank nor comments, without their padding."""
    return [line.strip() for line in without_comments(read_text(path)).split("\n") if line.strip()]


def without_comments(text: str) -> str:
    """A comment is a line that starts with "# ", so a hashtag is none. A backslash before the # keeps the line."""
    return re.sub(r"(?m)^([ \t]*)\\#", r"\1#", _COMMENT_LINE.sub("", text))


def read_json_text(path: str | Path) -> str:
    """With comment lines left blank, so that the others keep their numbers."""
    return _JSON_COMMENT.sub("", read_text(path))


def parse_json(text: str, path: str | Path, first_line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        found = repr(text[error.pos :].partition("\n")[0][:30]) if text[error.pos :] else "the end"
        raise InputError(f"{path}:{first_line + error.lineno - 1}: not JSON: {error.msg}, at {found}") from error


class Entry(NamedTuple):
    place: str  # the file and the line
    text: str
    rest: str  # whatever follows a tab


def read_entries(path: str | Path, comment: str = _ENTRY_COMMENT) -> Iterator[Entry]:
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
