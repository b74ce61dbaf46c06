"""Reading users' text files."""

import json
import re
from pathlib import Path
from typing import Any

from lingprobe.errors import InputError

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#+(?:[ \t].*)?$\n?")
_JSON_COMMENT = re.compile(r"(?m)^[ \t]*(?:#|//).*")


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
