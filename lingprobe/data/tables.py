"""Tables of texts from files, DataFrames, `datasets` and lists, and the columns of them that a user names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lingprobe import defaults
from lingprobe.data.conll2003 import is_conll2003, read_conll2003
from lingprobe.data.delimited import read_delimited
from lingprobe.data.sentence import ROLES
from lingprobe.data.text_files import parse_json, read_json_text, read_text
from lingprobe.utils.errors import InputError, require_choice

if TYPE_CHECKING:
    from pandas import DataFrame

# A path, a DataFrame, a `datasets.Dataset`, a list of dicts or a dict of columns; or a list or a dict of those.
Data = Any

_BUILT_IN_FOLDER = Path(__file__).with_name("sets")
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
# A name of the second rank counts only where there is none of the first.
TEXT_NAMES = (
    ("text", "statement", "sentence", "prompt", "messages", "tokens"),
    ("content", "review", "headline", "document", "comment", "tweet"),
)
LABEL_NAMES = ("label",), ("labels", "class", "category", "target", "sentiment", "tag", "topic", "ner_tags")
_MAX_LISTED = 20


@dataclass(frozen=True)
class Columns:
    """What the user named, as in `probe`."""

    text: str | None = None
    labels: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    group: str | None = None
    split: str | None = None
    role: str = defaults.ROLE
    likely: str | None = None  # the text's column, if the user named none and the table has it

    @classmethod
    def of(
        cls,
        text: str | None = None,
        label: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        group: str | None = None,
        split: str | None = None,
        role: str = defaults.ROLE,
    ) -> Columns:
        require_choice("role", role, ROLES)

        def several(given: Any) -> tuple[str, ...]:
            names = () if given is None else [given] if isinstance(given, str | int) else given
            return tuple(dict.fromkeys(map(str, names)))

        def one(kind: str, given: Any) -> str | None:
            if len(names := several(given)) > 1:
                raise InputError(f"--{kind}-column names one column, not {listed(names)}")
            return names[0] if names else None

        return cls(one("text", text), several(label), several(target), one("group", group), one("split", split), role)

    @property
    def named(self) -> list[str]:
        names = self.text, *self.labels, *self.targets, self.group, self.split
        return [name for name in names if name is not None]


@dataclass(frozen=True)
class Table:
    origin: str  # the file, or what the set is called
    frame: DataFrame
    has_lines: bool = False  # whether the index holds the lines of a file
    blocks: Sequence[int] = ()  # of a delimited file: for each row, a number that changes after a blank line

    @property
    def names(self) -> list[str]:
        return list(map(str, self.frame.columns))

    def place(self, row: int) -> str:
        return f"{self.origin}{':' if self.has_lines else ', row '}{self.frame.index[row]}"

    def cells(self, name: str) -> list[Any]:
        """Plain Python values, with None for a missing one."""
        column = self.frame.iloc[:, self.names.index(name)]
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if missing else cell.tolist() if hasattr(cell, "tolist") else cell for cell, missing in pairs]

    def find(self, names: Iterable[str], flag: str) -> str | None:
        """The one column with any of these names. Case counts only if it must."""
        wanted = {name.strip().casefold() for name in names}
        found = [name for name in self.names if name.strip().casefold() in wanted]
        found = [name for name in found if name in names] or found if len(wanted) == 1 else found
        if len(found) > 1:
            fix = f"choose one with {flag}" if len(set(found)) > 1 else f"rename one, and name it with {flag}"
            raise InputError(f"{self.origin} has the columns {' and '.join(map(repr, found))}; {fix}")
        return found[0] if found else None

    def require(self, name: str, flag: str) -> str:
        if (found := self.find([name], flag)) is None:
            raise InputError(f"{self.origin} has no column {name!r} for {flag}; its columns are {listed(self.names)}")
        return found


def listed(labels: Iterable[object], most: int = _MAX_LISTED) -> str:
    names = [str(label)[:40] for label in labels]
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def is_built_in(data: Data) -> bool:
    """A file of the same name comes first."""
    return isinstance(data, str) and data in defaults.SETS and not os.path.isfile(data)


def is_table(data: Data, look_inside: bool = True) -> bool:
    """As opposed to a treebank, plain text or nothing. A pipe can be read only once, and is not looked into."""
    if not is_path(data):
        return data is not None
    if is_built_in(data) or (suffix := Path(data).suffix.lower()) in _SUFFIXES + _WORKBOOKS:
        return True
    return look_inside and suffix != ".conllu" and os.path.isfile(data) and is_conll2003(read_text(data))


def named_sets(data: Data, kind: str) -> dict[str, Data]:
    """One set or several, each under its key, its file's stem or its number. `kind` is the argument's name."""
    if data is None or (isinstance(data, list | tuple | dict) and not data and kind == "transfer"):
        return {}
    if isinstance(data, Mapping) and data and all(_is_one_set(own) or _are_columns(own) for own in data.values()):
        return {str(name): own for name, own in data.items()}
    sets = list(data) if isinstance(data, list | tuple) and data and all(map(_is_one_set, data)) else [data]
    numbered = (f"{kind}{number}" if len(sets) > 1 else kind for number in range(1, len(sets) + 1))
    names = [Path(own).stem if is_path(own) else name for own, name in zip(sets, numbered, strict=True)]
    if repeated := [name for name in names if names.count(name) > 1]:
        fix = f"name them, as in --{kind} NAME=FILE or in a dict"
        raise InputError(f"two sets of {kind} are called {repeated[0]!r}; {fix}")
    return dict(zip(names, sets, strict=True))


def _is_one_set(data: Data) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping) and not is_chat(data)
    return is_path(data) or hasattr(data, "columns") or hasattr(data, "to_pandas")


def _are_columns(data: Data) -> bool:
    return isinstance(data, Mapping) and all(
        hasattr(own, "__len__") and not isinstance(own, str | Mapping) for own in data.values()
    )


def is_chat(value: Any) -> bool:
    """A message, unlike a row of a table, has a role and no label."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and {"role", "content"} <= first.keys() and "label" not in first


def read_table(data: Data, name: str, columns: Columns) -> Table:
    """Of one set, which is called `name` in errors unless it is a file."""
    from pandas import DataFrame

    if is_path(data):
        table = _read_file(_BUILT_IN_FOLDER / f"{data}.csv" if is_built_in(data) else data, columns)
    elif isinstance(data, DataFrame):
        table = Table(name, data)
    elif hasattr(data, "to_pandas"):
        table = Table(name, data.to_pandas())
    else:
        table = Table(name, _frame_of(data, name))
    if not len(table.frame):
        raise InputError(f"{table.origin} holds no rows")
    return table


def _frame_of(rows: Any, origin: str) -> DataFrame:
    """As objects, so that a missing value turns no whole number into a float."""
    from pandas import DataFrame

    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        return DataFrame(list(map(dict, rows)), dtype=object)
    if _are_columns(rows):
        if len({len(own) for own in rows.values()}) > 1:
            raise InputError(f"the columns of {origin} differ in length")
        return DataFrame({name: list(own) for name, own in rows.items()}, dtype=object)
    raise InputError(f"{origin} must be a file, a DataFrame, a datasets.Dataset or a list of dicts, one for each row")


def _read_file(path: str | Path, columns: Columns) -> Table:
    suffix, origin = Path(path).suffix.lower(), os.fspath(path)
    if suffix in _WORKBOOKS:
        raise InputError(f"{path} is a workbook; save it as CSV")
    if suffix == ".parquet":
        return Table(origin, _read_parquet(path))
    if suffix in (".jsonl", ".ndjson", ".json"):
        content = read_json_text(path)
        if suffix == ".json" and not content.lstrip().partition("\n")[0].rstrip().endswith("}"):
            return Table(origin, _frame_of(parse_json(content, path), origin))
        lines = enumerate(content.split("\n"), start=1)
        rows = {number: parse_json(line, path, number) for number, line in lines if line.strip()}
        for number in (number for number, row in rows.items() if not isinstance(row, dict)):
            raise InputError(f'{path}:{number}: expected a JSON object, such as {{"text": "...", "label": 1}}')
    elif is_conll2003(content := read_text(path)) and suffix != ".csv":
        rows = read_conll2003(path, content)
    else:
        named = [name.strip().casefold() for name in columns.named]
        texts = named[:1] if columns.text else [*sum(TEXT_NAMES, ()), (columns.likely or "text").casefold()]
        frame, blocks = read_delimited(path, content, texts, [*named, *sum(LABEL_NAMES, ())], named)
        return Table(origin, frame, True, blocks)
    return Table(origin, _frame_of(list(rows.values()), origin).set_axis(list(rows)), True)


def _read_parquet(path: str | Path) -> DataFrame:
    from pandas import read_parquet

    try:
        return read_parquet(Path(path).absolute())  # never taken for a URL
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"cannot read {path} as Parquet: {cause}") from error
